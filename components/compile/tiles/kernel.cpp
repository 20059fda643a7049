// Runs a graph's instructions on a tile of 64 rows at a time. A register holds one number for each
// row of the tile, so a network's forward and backward pass stay in the processor's cache, and every
// instruction is a few vector operations. program.py reads the names below.

#include <cmath>
#include <cstdint>
#include <cstring>

enum Operation {
  LOAD, GATHER, STORE, SUM_ROWS, MIN_ROWS, MAX_ROWS, PRODUCT, OUTER_PRODUCT,
  ADD, SUB, MUL, DIV, FMA, NEG, ABS, SQRT, EXACT_SQRT, MIN, MAX, LT, LE, EQ, NE, WHERE,
  FLOOR, CEIL, TRUNC, ROUND, FMOD, POW, EXP, EXPM1, LOG, LOG1P,
  SIN, COS, TAN, ASIN, ACOS, ATAN, ATAN2, TANH, TANH_BACKWARD, ERF,
};
enum Type { FLOAT32, FLOAT64, BOOL, UINT8, INT8, INT16, INT32, INT64 };

// Arithmetic writes to `target` and reads the registers a, b and c. The others move `target` from or
// to buffer a, starting at element b, with c elements from one row to the next. GATHER finds each
// row's element in the table, from position b on. A product's description is there too, at a.
struct Instruction {
  int32_t operation, target, a, b, c;
};
// Instructions that run on all of some rows. With no rows, they run once, in double precision.
struct Stage {
  int32_t rows, first, last;
};
struct Program {
  const Instruction* code;
  const Stage* stages;
  int64_t stage_count;
  const int32_t* table;
  const int32_t* types;
  float* registers;
  float* transposed;
  int64_t buffer_count;
};

constexpr int TILE = 64;
#if defined(__AVX512F__)
constexpr int WIDTH = 16, VECTORS = 4;
#define LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
constexpr int WIDTH = 8, VECTORS = 2;
#define LOW 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
constexpr int WIDTH = 4, VECTORS = 2;
#define LOW 0, 4, 1, 5
#define HIGH 2, 6, 3, 7
#endif
using Vector = float __attribute__((vector_size(4 * WIDTH), may_alias));
using Positions = int32_t __attribute__((vector_size(4 * WIDTH)));
#ifdef __clang__
#define ZIP(a, b, half) __builtin_shufflevector(a, b, half)
#else
#define ZIP(a, b, half) __builtin_shuffle(a, b, Positions{half})
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// The C library's functions take one number at a time. These become vector code.
INLINE float as_float(int32_t bits) { float x; std::memcpy(&x, &bits, 4); return x; }
INLINE int32_t as_bits(float x) { int32_t bits; std::memcpy(&bits, &x, 4); return bits; }
constexpr float LOG_2_HIGH = 0.693359375f, LOG_2_LOW = -2.12194440e-4f;

// exp(x) - 1 by its series, for |x| up to log(2) / 2.
INLINE float small_expm1(float x) {
  return x + x * x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f
           + x * (1 / 720.f + x * (1 / 5040.f))))));
}

INLINE float exponential(float x) {
  x = x < -104 ? -104 : x;
  x = x > 89 ? 89 : x;
  // Adding this leaves the nearest whole number in the lowest bits.
  const float shifted = x * 1.44269504f + 12582912.f, whole = shifted - 12582912.f;
  const int32_t power = as_bits(shifted) - as_bits(12582912.f), half = power >> 1;
  const float rest = 1 + small_expm1(x - whole * LOG_2_HIGH - whole * LOG_2_LOW);
  return rest * as_float(uint32_t(half + 127) << 23) * as_float(uint32_t(power - half + 127) << 23);
}

INLINE float exponential_less_1(float x) {
  return std::fabs(x) < 0.34f ? small_expm1(x) : exponential(x) - 1;
}

INLINE float logarithm(float x) {
  const bool is_tiny = x < 1.2e-38f;
  const uint32_t bits = as_bits(is_tiny ? x * 8388608.f : x);
  const int32_t power = int32_t(bits - as_bits(0.70710678f)) >> 23;
  const float near_1 = as_float(bits - (uint32_t(power) << 23));
  const float whole = power - (is_tiny ? 23.f : 0.f), s = (near_1 - 1) / (near_1 + 1), q = s * s;
  const float series = 2 * s + 2 * s * q * (1 / 3.f + q * (1 / 5.f + q * (1 / 7.f + q * (1 / 9.f))));
  const float result = series + whole * LOG_2_LOW + whole * LOG_2_HIGH;
  const float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return (x > 0) & (x < INFINITY) ? result : special;
}

INLINE float logarithm_of_1_plus(float x) {
  const float sum = 1 + x, corrected = logarithm(sum) * (x / (sum - 1));
  return (sum == 1) | (sum == INFINITY) ? x : corrected;
}

// The ratio of polynomials that inductor.py explains.
INLINE float hyperbolic_tangent(float x) {
  x = x < -9.5f ? -9.5f : x;
  x = x > 9.5f ? 9.5f : x;
  const float q = x * x;
  const float above = 1 + q * (0.133839736f + q * (0.00349898817f + q * (2.06611318e-5f + q * 1.34196389e-8f)));
  const float below = 1 + q * (0.467172951f + q * (0.0258901763f + q * (0.000329102542f + q * 7.80465486e-7f)));
  float y = x * above / below;
  y = y < -1 ? -1 : y;
  return y > 1 ? 1 : y;
}

// Formula 7.1.26 of Abramowitz and Stegun, and near 0 the series.
INLINE float error_function(float x) {
  const float q = x * x, t = 1 / (1 + 0.3275911f * std::fabs(x));
  const float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float series = 1 + q * (-1 / 3.f + q * (1 / 10.f + q * (-1 / 42.f + q * (1 / 216.f + q * (-1 / 1320.f)))));
  return q < 0.25f ? 1.12837917f * x * series : std::copysign(1 - tail * exponential(-q), x);
}

INLINE double exponential(double x) { return std::exp(x); }
INLINE double exponential_less_1(double x) { return std::expm1(x); }
INLINE double logarithm(double x) { return std::log(x); }
INLINE double logarithm_of_1_plus(double x) { return std::log1p(x); }
INLINE double hyperbolic_tangent(double x) { return std::tanh(x); }
INLINE double error_function(double x) { return std::erf(x); }

// As in torch, NaN wins.
template <typename T> INLINE T least(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <typename T> INLINE T greatest(T a, T b) { return (a > b) | (a != a) ? a : b; }

// A block of a matrix product, whose sums stay in the processor's registers:
// result(i)[v] = sum over k of scalar(i, k) * vectors(k)[v].
template <int ROWS, int COUNT, typename Scalar, typename Vectors, typename Result>
INLINE void block(int depth, bool adds, Scalar scalar, Vectors vectors, Result result) {
  Vector sums[ROWS][COUNT];
  UNROLLED for (int i = 0; i < ROWS; i++)
    UNROLLED for (int v = 0; v < COUNT; v++) sums[i][v] = Vector{};
  for (int64_t k = 0; k < depth; k++) {
    const Vector* from = vectors(k);
    Vector loaded[COUNT];
    UNROLLED for (int v = 0; v < COUNT; v++) loaded[v] = from[v];
    UNROLLED for (int i = 0; i < ROWS; i++) {
      const float factor = scalar(i, k);
      UNROLLED for (int v = 0; v < COUNT; v++) sums[i][v] += factor * loaded[v];
    }
  }
  UNROLLED for (int i = 0; i < ROWS; i++) {
    Vector* to = result(i);
    UNROLLED for (int v = 0; v < COUNT; v++) to[v] = adds ? to[v] + sums[i][v] : sums[i][v];
  }
}

// Covers a result of `rows` by `vectors` with as large blocks as fit.
template <typename Blocks>
INLINE void cover(int rows, int vectors, const Blocks& blocks) {
  int v = 0;
  for (; v + VECTORS <= vectors; v += VECTORS) {
    int i = 0;
    for (; i + 6 <= rows; i += 6) blocks.template at<6, VECTORS>(i, v);
    for (; i + 2 <= rows; i += 2) blocks.template at<2, VECTORS>(i, v);
    for (; i < rows; i++) blocks.template at<1, VECTORS>(i, v);
  }
  for (; v < vectors; v++) {
    int i = 0;
    for (; i + 8 <= rows; i += 8) blocks.template at<8, 1>(i, v);
    for (; i < rows; i++) blocks.template at<1, 1>(i, v);
  }
}

// Registers times a matrix in memory, as in a linear layer.
struct Product {
  const int32_t *inputs, *outputs;
  int depth;
  const float* matrix;
  int64_t input_stride, output_stride;
  float* registers;

  template <int ROWS, int COUNT> void at(int first, int vector) const {
    const float* weights = matrix + first * output_stride;
    float* tile = registers + vector * WIDTH;
    block<ROWS, COUNT>(depth, false,
        [&](int i, int64_t k) { return weights[i * output_stride + k * input_stride]; },
        [&](int64_t k) { return (const Vector*)(tile + int64_t(inputs[k]) * TILE); },
        [&](int i) { return (Vector*)(tile + int64_t(outputs[first + i]) * TILE); });
  }
};

// The table has: inputs, outputs, buffer, start, the two strides, and then the registers.
static void product(const int32_t* about, float* registers, char* const* buffers, int rows) {
  const int32_t* inputs = about + 6;
  const float* matrix = (const float*)buffers[about[2]] + about[3];
  const Product blocks{inputs, inputs + about[0], about[0], matrix, about[4], about[5], registers};
  cover(about[1], rows > TILE / 2 ? TILE / WIDTH : (rows + WIDTH - 1) / WIDTH, blocks);
}

// The sum over rows of one list of registers times another, as in a weight's gradient.
struct OuterProduct {
  const int32_t* left;
  const float *registers, *transposed;
  float* result;
  int64_t stride;
  int rows;
  bool adds;

  template <int ROWS, int COUNT> void at(int first, int vector) const {
    const float* columns[ROWS];
    for (int i = 0; i < ROWS; i++) columns[i] = registers + int64_t(left[first + i]) * TILE;
    // Each group of VECTORS is a block of memory, since a stride of 1 KiB would thrash the cache.
    const float* panel = transposed + (vector / VECTORS * TILE * VECTORS + vector % VECTORS) * WIDTH;
    block<ROWS, COUNT>(rows, adds,
        [&](int i, int64_t k) { return columns[i][k]; },
        [&](int64_t k) { return (const Vector*)(panel + k * VECTORS * WIDTH); },
        [&](int i) { return (Vector*)(result + (first + i) * stride + vector * WIDTH); });
  }
};

static void transpose(const int32_t* from, int count, const float* registers, int rows, float* to) {
  for (int vector = 0; vector * WIDTH < count; vector++) {
    Vector* panel = (Vector*)to + vector / VECTORS * TILE * VECTORS + vector % VECTORS;
    for (int row = 0; row < rows; row += WIDTH) {
      Vector square[WIDTH], zipped[WIDTH];
      UNROLLED for (int i = 0; i < WIDTH; i++) {
        const int column = vector * WIDTH + i < count ? vector * WIDTH + i : 0;
        square[i] = *(const Vector*)(registers + int64_t(from[column]) * TILE + row);
      }
      UNROLLED for (int round = 1; round < WIDTH; round *= 2) {
        UNROLLED for (int i = 0; i < WIDTH / 2; i++) {
          zipped[2 * i] = ZIP(square[i], square[i + WIDTH / 2], LOW);
          zipped[2 * i + 1] = ZIP(square[i], square[i + WIDTH / 2], HIGH);
        }
        UNROLLED for (int i = 0; i < WIDTH; i++) square[i] = zipped[i];
      }
      UNROLLED for (int i = 0; i < WIDTH; i++) panel[(row + i) * VECTORS] = square[i];
    }
  }
}

// The table has: the two lengths, buffer, its stride, whether to add to it, and then the registers.
static void outer_product(const int32_t* about, const Program& program, char* const* buffers,
                          int rows, bool is_first) {
  const int32_t* left = about + 5;
  transpose(left + about[0], about[1], program.registers, rows, program.transposed);
  const OuterProduct blocks{left, program.registers, program.transposed, (float*)buffers[about[2]],
                            about[3], rows, about[4] || !is_first};
  cover(about[0], (about[1] + WIDTH - 1) / WIDTH, blocks);
}

#define LANES_DO _Pragma("omp simd") for (int i = 0; i < LANES; i++)

template <typename T, int LANES, typename Stored>
INLINE void load(T* to, const Stored* from, int64_t stride, int rows) {
  if (stride == 0) {
    const T value = *from;
    LANES_DO to[i] = value;
  } else if (stride == 1 && rows == LANES) {
    LANES_DO to[i] = from[i];
  } else {
    if (rows < LANES) LANES_DO to[i] = 0;
    for (int i = 0; i < rows; i++) to[i] = from[i * stride];
  }
}

template <typename T, int LANES, typename Stored>
INLINE void store(const T* from, Stored* to, int64_t stride, int rows) {
  if (stride == 1 && rows == LANES) {
    LANES_DO to[i] = static_cast<Stored>(from[i]);
  } else {
    for (int i = 0; i < rows; i++) to[i * stride] = static_cast<Stored>(from[i]);
  }
}

#define TYPED(name, Stored, ...) \
  case name: { Stored* memory = (Stored*)buffers[now.a]; __VA_ARGS__; break; }
#define BY_TYPE(...)                                                       \
  switch (program.types[now.a]) {                                          \
    TYPED(FLOAT32, float, __VA_ARGS__) TYPED(FLOAT64, double, __VA_ARGS__) \
    case BOOL: TYPED(UINT8, uint8_t, __VA_ARGS__)                          \
    TYPED(INT8, int8_t, __VA_ARGS__) TYPED(INT16, int16_t, __VA_ARGS__)    \
    TYPED(INT32, int32_t, __VA_ARGS__) TYPED(INT64, int64_t, __VA_ARGS__)  \
  }                                                                        \
  break
#define A (registers[int64_t(now.a) * LANES + i])
#define B (registers[int64_t(now.b) * LANES + i])
#define C (registers[int64_t(now.c) * LANES + i])
// The target may be an operand, but two registers never overlap in part.
#define VECTOR(value) LANES_DO out[i] = (value); break
#define EACH(value) for (int i = 0; i < rows; i++) out[i] = (value); break
#define OVER_ROWS(join) {                                          \
    double& total = ((double*)buffers[now.a])[now.b];              \
    if (start == 0) total = out[0];                                \
    for (int i = 0; i < rows; i++) total = join<double>(total, out[i]); \
    break;                                                         \
  }

template <typename T> INLINE T sum_of(const T* values, int rows) {
  T total = 0;
#pragma omp simd reduction(+ : total)
  for (int i = 0; i < rows; i++) total += values[i];
  return total;
}

INLINE float sum_of_tile(const float* values) {
  Vector total = *(const Vector*)values;
  UNROLLED for (int v = 1; v < TILE / WIDTH; v++) total += ((const Vector*)values)[v];
  UNROLLED for (int round = 1; round < WIDTH; round *= 2)
    total = ZIP(total, total, LOW) + ZIP(total, total, HIGH);
  return total[0];
}

template <typename T, int LANES>
static void run_tile(const Program& program, Stage stage, T* registers, char* const* buffers,
                     int64_t start, int rows) {
  for (const Instruction *next = program.code + stage.first, *end = program.code + stage.last;
       next < end; next++) {
    const Instruction now = *next;
    T* out = registers + int64_t(now.target) * LANES;
    switch (now.operation) {
      case LOAD: BY_TYPE(load<T, LANES>(out, memory + now.b + start * now.c, now.c, rows));
      case STORE: BY_TYPE(store<T, LANES>(out, memory + now.b + start * now.c, now.c, rows));
      case GATHER: {
        const int32_t* elements = program.table + now.b + start;
        BY_TYPE(for (int i = 0; i < rows; i++) out[i] = memory[elements[i]]);
      }
      case SUM_ROWS: {
        double& total = ((double*)buffers[now.a])[now.b];
        const T sum = rows == TILE ? sum_of_tile((const float*)out) : sum_of(out, rows);
        total = start ? total + sum : sum;
        break;
      }
      case MIN_ROWS: OVER_ROWS(least)
      case MAX_ROWS: OVER_ROWS(greatest)
      case PRODUCT: product(program.table + now.a, program.registers, buffers, rows); break;
      case OUTER_PRODUCT: outer_product(program.table + now.a, program, buffers, rows, !start); break;
      case ADD: VECTOR(A + B);
      case SUB: VECTOR(A - B);
      case MUL: VECTOR(A * B);
      case DIV: VECTOR(A / B);
      case FMA: VECTOR(A * B + C);
      case NEG: VECTOR(-A);
      case ABS: VECTOR(std::fabs(A));
      case SQRT: case EXACT_SQRT: VECTOR(std::sqrt(A));
      case MIN: VECTOR(least(A, B));
      case MAX: VECTOR(greatest(A, B));
      case LT: VECTOR(A < B ? 1 : 0);
      case LE: VECTOR(A <= B ? 1 : 0);
      case EQ: VECTOR(A == B ? 1 : 0);
      case NE: VECTOR(A != B ? 1 : 0);
      case WHERE:
        LANES_DO {
          const T yes = B, no = C;  // Reading both lets the compiler blend them.
          out[i] = A != 0 ? yes : no;
        }
        break;
      case FLOOR: VECTOR(std::floor(A));
      case CEIL: VECTOR(std::ceil(A));
      case TRUNC: VECTOR(std::trunc(A));
      case ROUND: VECTOR(std::nearbyint(A));
      case FMOD: EACH(std::fmod(A, B));
      case POW: EACH(std::pow(A, B));
      case EXP: VECTOR(exponential(A));
      case EXPM1: VECTOR(exponential_less_1(A));
      case LOG: VECTOR(logarithm(A));
      case LOG1P: VECTOR(logarithm_of_1_plus(A));
      case SIN: EACH(std::sin(A));
      case COS: EACH(std::cos(A));
      case TAN: EACH(std::tan(A));
      case ASIN: EACH(std::asin(A));
      case ACOS: EACH(std::acos(A));
      case ATAN: EACH(std::atan(A));
      case ATAN2: EACH(std::atan2(A, B));
      case TANH: VECTOR(hyperbolic_tangent(A));
      case TANH_BACKWARD: VECTOR(A * (1 - B * B));
      case ERF: VECTOR(error_function(A));
    }
  }
}

// The first buffer holds the registers of the stages without rows.
extern "C" void run(const Program* program, char* const* buffers) {
  for (int64_t number = 0; number < program->stage_count; number++) {
    const Stage stage = program->stages[number];
    if (stage.rows == 0) run_tile<double, 1>(*program, stage, (double*)buffers[0], buffers, 0, 1);
    for (int64_t start = 0; start < stage.rows; start += TILE) {
      const int rows = stage.rows - start < TILE ? stage.rows - start : TILE;
      run_tile<float, TILE>(*program, stage, program->registers, buffers, start, rows);
    }
  }
}

// Runs `count` times, each with the next list of buffers.
extern "C" void repeat(const Program* program, char* const* buffers, int64_t count) {
  for (int64_t call = 0; call < count; call++) run(program, buffers + call * program->buffer_count);
}
