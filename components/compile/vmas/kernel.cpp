// Runs a list of instructions. A register holds one float for each world, so every instruction is
// a short loop that the compiler turns into vector code. kernel.py reads the names below.

#include <cmath>
#include <cstdint>

enum Operation {
  LOAD, STORE, STORE_ONE, GUARD, PICK, SUM_WORLDS, MIN_WORLDS, MAX_WORLDS,
  ADD, SUB, MUL, DIV, FMA, NEG, ABS, SQRT, EXACT_SQRT, MIN, MAX, LT, LE, EQ, NE, WHERE,
  FLOOR, CEIL, TRUNC, ROUND, FMOD, POW, EXP, LOG, LOG1P, LOGADDEXP,
  SIN, COS, TAN, ASIN, ACOS, ATAN, ATAN2, TANH, ERF,
};
enum Type { FLOAT32, BOOL, INT32, INT64 };

// Arithmetic writes to `target` and reads the registers a, b and c. Loads and stores move `target`
// from or to tensor a, starting at element b, with c elements from one world to the next.
struct Instruction {
  int32_t operation, target, a, b, c;
};

// Functions of torch's own library, which kernel.py fills in where this build of torch has them.
// The C library's differ in the last bit, and a joint magnifies that ten thousand times in a step.
using Eight = float __attribute__((vector_size(32)));
using OnArray = void (*)(int, const float*, float*, long long);
using OnEight = Eight (*)(Eight);
extern "C" {
OnArray torch_vmsSin, torch_vmsCos, torch_vmsExp, torch_vmsLn, torch_vmsSqrt;
OnEight torch_Sleef_expf8_u10, torch_Sleef_log1pf8_u10;
}
// The mode that torch asks for: high accuracy, denormals kept, errors ignored.
constexpr long long ACCURATE = 0x2 | 0x140000 | 0x100;

// As in torch, NaN wins.
static inline float least(float a, float b) { return (a < b) | (a != a) ? a : b; }
static inline float greatest(float a, float b) { return (a > b) | (a != a) ? a : b; }

static inline float log_add_exp(float a, float b) {
  if (std::isinf(a) && a == b) return a;
  const float gap = std::fabs(a - b);
  // Beyond this gap the exponential is zero. Most pairs of bodies are that far apart.
  return gap > 104.0f ? greatest(a, b) : greatest(a, b) + std::log1p(std::exp(-gap));
}

// From the world `rest` on, torch uses the C library, as it does for all if it lacks vector code.
static void log_add_exp(float* out, const float* a, const float* b, int64_t width, int64_t rest) {
  for (int64_t start = 0; start < width; start += 8, out += 8, a += 8, b += 8) {
#ifdef __AVX2__
    if (torch_Sleef_expf8_u10 && torch_Sleef_log1pf8_u10) {
      Eight term;
      // Two infinities of one sign have no gap.
      for (int i = 0; i < 8; i++) term[i] = a[i] == b[i] ? 0.0f : -std::fabs(a[i] - b[i]);
      term = torch_Sleef_log1pf8_u10(torch_Sleef_expf8_u10(term));
      for (int i = 0; i < 8; i++)
        out[i] = start + i < rest ? greatest(a[i], b[i]) + term[i] : log_add_exp(a[i], b[i]);
      continue;
    }
#endif
    for (int i = 0; i < 8; i++) out[i] = log_add_exp(a[i], b[i]);
  }
}

template <typename T>
static void load(float* to, const void* tensor, int64_t start, int64_t stride, int64_t count) {
  const T* from = static_cast<const T*>(tensor) + start;
  for (int64_t i = 0; i < count; i++) to[i] = static_cast<float>(from[i * stride]);
}

template <typename T>
static void store(const float* from, void* tensor, int64_t start, int64_t stride, int64_t count) {
  T* to = static_cast<T*>(tensor) + start;
  for (int64_t i = 0; i < count; i++) to[i * stride] = static_cast<T>(from[i]);
}

#define BY_TYPE(move, ...)                                  \
  switch (types[now.a]) {                                   \
    case FLOAT32: move<float>(__VA_ARGS__); break;          \
    case BOOL: move<bool>(__VA_ARGS__); break;              \
    case INT32: move<int32_t>(__VA_ARGS__); break;          \
    case INT64: move<int64_t>(__VA_ARGS__); break;          \
  }                                                         \
  break
#define A (registers[now.a * width + i])
#define B (registers[now.b * width + i])
#define C (registers[now.c * width + i])
// The target may be an operand, but two registers never overlap in part.
#define VECTOR(value) \
  _Pragma("omp simd") for (int64_t i = 0; i < width; i++) out[i] = (value); break
#define EACH(value) for (int64_t i = 0; i < worlds; i++) out[i] = (value); break
#define BORROWED(function, otherwise)                           \
  if (function) {                                               \
    function(worlds, registers + now.a * width, out, ACCURATE); \
    break;                                                      \
  }                                                             \
  EACH(otherwise)
#define ACROSS(first, next) {                               \
    auto total = first;                                     \
    for (int64_t i = 0; i < worlds; i++) total = (next);    \
    VECTOR(total);                                          \
  }

// Returns the number of the first guard that fails, or -1. All stores come after all guards.
extern "C" int64_t run(const Instruction* code, int64_t length, float* registers, int64_t worlds,
                       void* const* tensors, const int32_t* types) {
  const int64_t width = (worlds + 7) & ~int64_t(7);
  for (int64_t position = 0; position < length; position++) {
    const Instruction now = code[position];
    float* out = registers + now.target * width;
    switch (now.operation) {
      case LOAD: BY_TYPE(load, out, tensors[now.a], now.b, now.c, worlds);
      case STORE: BY_TYPE(store, out, tensors[now.a], now.b, now.c, worlds);
      case STORE_ONE: BY_TYPE(store, out + now.c, tensors[now.a], now.b, 0, 1);
      case GUARD:
        for (int64_t i = 0; i < worlds; i++)
          if (out[i] == 0) return now.a;
        break;
      case PICK: {
        const float picked = registers[now.a * width + now.b];
        VECTOR(picked);
      }
      case SUM_WORLDS: ACROSS(0.0, total + A)
      case MIN_WORLDS: ACROSS(INFINITY, least(total, A))
      case MAX_WORLDS: ACROSS(-INFINITY, greatest(total, A))
      case ADD: VECTOR(A + B);
      case SUB: VECTOR(A - B);
      case MUL: VECTOR(A * B);
      case DIV: VECTOR(A / B);
      case FMA: VECTOR(std::fma(A, B, C));
      case NEG: VECTOR(-A);
      case ABS: VECTOR(std::fabs(A));
      case SQRT: BORROWED(torch_vmsSqrt, std::sqrt(A));
      case EXACT_SQRT: VECTOR(std::sqrt(A));
      case MIN: VECTOR(least(A, B));
      case MAX: VECTOR(greatest(A, B));
      case LT: VECTOR(A < B ? 1.0f : 0.0f);
      case LE: VECTOR(A <= B ? 1.0f : 0.0f);
      case EQ: VECTOR(A == B ? 1.0f : 0.0f);
      case NE: VECTOR(A != B ? 1.0f : 0.0f);
      case WHERE:
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
          const float yes = B, no = C;  // Reading both lets the compiler blend them.
          out[i] = A != 0 ? yes : no;
        }
        break;
      case FLOOR: VECTOR(std::floor(A));
      case CEIL: VECTOR(std::ceil(A));
      case TRUNC: VECTOR(std::trunc(A));
      case ROUND: VECTOR(std::nearbyint(A));
      case FMOD: EACH(std::fmod(A, B));
      case POW: EACH(std::pow(A, B));
      case EXP: BORROWED(torch_vmsExp, std::exp(A));
      case LOG: BORROWED(torch_vmsLn, std::log(A));
      case LOG1P: EACH(std::log1p(A));
      case LOGADDEXP:
        log_add_exp(out, registers + now.a * width, registers + now.b * width, width,
                    registers[now.c * width]);
        break;
      case SIN: BORROWED(torch_vmsSin, std::sin(A));
      case COS: BORROWED(torch_vmsCos, std::cos(A));
      case TAN: EACH(std::tan(A));
      case ASIN: EACH(std::asin(A));
      case ACOS: EACH(std::acos(A));
      case ATAN: EACH(std::atan(A));
      case ATAN2: EACH(std::atan2(A, B));
      case TANH: EACH(std::tanh(A));
      case ERF: EACH(std::erf(A));
    }
  }
  return -1;
}
