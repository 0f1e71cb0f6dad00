// The storage of the tape, and the chain rule over it. Include this in one file of a program.
// There is one tape, so a process runs one routine at a time.
#pragma once

#include <extautograd/tape.h>
#include <stdint.h>
#include <stdlib.h>

#include <algorithm>
#include <vector>

namespace extautograd {

Tape tape;

bool Tape::grow() {
  const long long wanted = std::min(limit, 2 * capacity + 1024);
  void *larger = wanted > size ? realloc(entries, wanted * sizeof(Entry)) : nullptr;
  if (!larger) return limit = capacity, false;
  entries = static_cast<Entry *>(larger), capacity = wanted;
  return true;
}

// One outcome of one comparison or cast in the C.
struct Branch {
  bool is_known;
  unsigned times, fewest;  // In this run, and in the last run for which it counted as new.
};
std::vector<Branch *> known_branches;

[[gnu::noinline]] void Tape::note_branch(int outcome) {
  constexpr size_t kPlaces = 1 << 22;
  static Branch branches[kPlaces];  // Only the pages that get used take memory.
  const uintptr_t place = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  Branch &branch = branches[(2 * place + outcome) % kPlaces];
  if (!branch.is_known) branch = {true, 0, UINT32_MAX}, known_branches.push_back(&branch);
  branch.times++;
}

// Ends a run. A branch is new if no run took it before, or if this one took it half as often as
// any, as an iteration does when it starts at its answer.
inline bool took_new_branch() {
  bool found = false;
  for (Branch *branch : known_branches) {
    if (branch->fewest && branch->times <= branch->fewest / 2) {
      branch->fewest = branch->times, found = true;
    }
    branch->times = 0;
  }
  return found;
}

// One run of a routine with n inputs and m outputs, on the tape.
class Recording {
 public:
  static constexpr long long kBytesPerEntry = sizeof(Tape::Entry) + sizeof(double);
  static constexpr long long kMostEntries = INT32_MAX;  // A run's ids may start halfway up.

  // Calls f(inputs, outputs), and writes the values to y. `limit` is in entries.
  template <class Routine>
  Recording(Routine f, int n, int m, const double *x, double *y, long long limit) : n_(n), m_(m) {
    // Steps of 2^32 over the golden ratio keep the ids of successive runs far apart.
    static unsigned runs;
    limit = std::min(limit, kMostEntries);
    tape = {tape.entries,
            0,
            std::min(tape.capacity, limit),
            limit,
            ++runs * 2654435769u / 2 + 1,
            false,
            false,
            false};
    std::vector<Number> inputs(n), outputs(m);
    for (int j = 0; j < n; j++) inputs[j] = Number::rounded(add_entry(x[j], 0, 0, 0, 0));
    f(inputs.data(), outputs.data());
    tape.has_new_branch = took_new_branch();
    // Copies of the outputs come last, so that each has an entry of its own, at a known place.
    for (int i = 0; i < m; i++) {
      y[i] = add_entry(outputs[i].value, outputs[i].slope, outputs[i].id, 0, 0).value;
    }
  }

  // The sweeps need a tape that fits.
  bool fits() const { return tape.size <= tape.capacity; }

  // dy = J dx. Either sweep fails if an operand is not earlier on this tape, which means that its
  // bytes were not written by a Number of this run.
  bool sweep_forwards(const double *dx, double *dy) const {
    const Tape done = tape;
    double *tangent = zeros();
    std::copy_n(dx, n_, tangent);
    for (long long i = n_; i < done.size; i++) {
      const Tape::Entry &entry = done.entries[i];
      double sum = 0;
      for (int k = 0; k < 2; k++) {
        const unsigned operand = entry.operand[k] - done.first_id;
        if (operand < i) {
          sum += times(entry.slope[k], tangent[operand]);
        } else if (entry.operand[k]) {
          return false;
        }
      }
      tangent[i] = sum;
    }
    std::copy_n(tangent + done.size - m_, m_, dy);
    return true;
  }

  // grad_x = J^T grad_y.
  bool sweep_backwards(const double *grad_y, double *grad_x) const {
    const Tape done = tape;
    double *grad = zeros();
    std::copy_n(grad_y, m_, grad + done.size - m_);
    for (long long i = done.size - 1; i >= n_; i--) {
      const Tape::Entry &entry = done.entries[i];
      const double grad_result = grad[i];
      for (int k = 0; k < 2; k++) {
        const unsigned operand = entry.operand[k] - done.first_id;
        if (operand < i) {
          grad[operand] += times(entry.slope[k], grad_result);
        } else if (entry.operand[k]) {
          return false;
        }
      }
    }
    std::copy_n(grad, n_, grad_x);
    return true;
  }

  // Fresh pages cost as much as taping, so a small tape keeps its memory for the next run.
  static void release_above(long long bytes) {
    if (tape.capacity * kBytesPerEntry <= bytes) return;
    free(tape.entries), tape = {};
    derivatives_ = std::vector<double>();
  }

 private:
  static double *zeros() {
    derivatives_.clear(), derivatives_.resize(tape.size);
    return derivatives_.data();
  }

  static inline std::vector<double> derivatives_;  // One for each entry.
  int n_, m_;
};

}  // namespace extautograd
