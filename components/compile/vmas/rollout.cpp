// Takes many steps in one call: acts, steps the worlds, stores both, and starts finished worlds from
// cached resets. All tensors exist twice, and steps alternate between the two sets, so that the last
// step is still whole when the next one turns out to need Python. rollout.py fills these in.

#include <cstdint>
#include <cstring>

struct Instruction;
extern "C" int64_t run(const Instruction* code, int64_t length, float* registers, int64_t worlds,
                       void* const* tensors, const int32_t* types);

// `rows` blocks of `bytes`. Both sides have a stride for the rows, and one for the steps.
struct Copy {
  char* to;
  const char* from;
  int64_t bytes, rows, to_row, from_row, to_step, from_step;
};
struct Copies {
  const Copy* first;
  int64_t count;
};
struct Set {
  char* const* acting_buffers;
  const bool* same_branches;
  void* const* step_tensors;
  const bool* terminated;
  bool *truncated, *done;
  Copies before, after;
  // For each cached batch of starts, the copies into the other set, whose rows are worlds.
  const Copy* starts;
};
struct Rollout {
  void (*act)(const void* program, char* const* buffers);
  const void* acting_program;
  const Instruction* code;
  int64_t length;
  float* registers;
  int64_t worlds;
  const int32_t* types;
  int64_t steps, time_limit, batches, copies_per_start;
  bool* unused;        // [batches, worlds]
  int64_t* lengths;    // [steps + 1, worlds], before each step and any reset
  int64_t* choices;    // [steps, worlds], the batch that each world was started from, or -1
  Set sets[2];
};

template <int64_t BYTES>
static void copy_rows(char* to, const char* from, const Copy& copy) {
  for (int64_t row = 0; row < copy.rows; row++)
    std::memcpy(to + row * copy.to_row, from + row * copy.from_row, BYTES ? BYTES : copy.bytes);
}

static void copy_all(Copies copies, int64_t step) {
  for (int64_t number = 0; number < copies.count; number++) {
    const Copy copy = copies.first[number];
    const auto rows = copy.bytes == 1 ? copy_rows<1> : copy.bytes == 8 ? copy_rows<8> : copy_rows<0>;
    rows(copy.to + step * copy.to_step, copy.from + step * copy.from_step, copy);
  }
}

// False if a finished world has no cached start, or if all have finished, which resets them at once.
static bool restart(const Rollout& plan, const Set& set, int64_t* choices) {
  int64_t finished = 0;
  for (int64_t world = 0; world < plan.worlds; world++) {
    if (!set.done[world]) continue;
    int64_t batch = 0;
    while (batch < plan.batches && !plan.unused[batch * plan.worlds + world]) batch++;
    if (batch == plan.batches || ++finished == plan.worlds) return false;
    plan.unused[batch * plan.worlds + world] = false;
    choices[world] = batch;
    for (int64_t number = 0; number < plan.copies_per_start; number++) {
      const Copy& copy = set.starts[batch * plan.copies_per_start + number];
      std::memcpy(copy.to + world * copy.to_row, copy.from + world * copy.from_row, copy.bytes);
    }
  }
  return true;
}

// Returns the number of steps taken.
extern "C" int64_t rollout(const Rollout* plan) {
  const int64_t worlds = plan->worlds;
  for (int64_t step = 0; step < plan->steps; step++) {
    const Set& set = plan->sets[step % 2];
    copy_all(set.before, step);
    plan->act(plan->acting_program, set.acting_buffers);
    if (!*set.same_branches) return step;
    if (run(plan->code, plan->length, plan->registers, worlds, set.step_tensors, plan->types) >= 0)
      return step;
    int64_t *lengths = plan->lengths + step * worlds, *choices = plan->choices + step * worlds;
    for (int64_t world = 0; world < worlds; world++) {
      const bool is_new = step > 0 && choices[world - worlds] >= 0;
      lengths[worlds + world] = is_new ? 1 : lengths[world] + 1;
      set.truncated[world] = lengths[worlds + world] >= plan->time_limit;
      set.done[world] = set.terminated[world] || set.truncated[world];
      choices[world] = -1;
    }
    copy_all(set.after, step);
    if (!restart(*plan, set, choices)) return step + 1;
  }
  return plan->steps;
}
