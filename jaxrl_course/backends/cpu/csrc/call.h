// One call from XLA: its arrays, its threads and its working memory.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Numbers = ffi::Span<const Index>;

// An argument or a result. Its leading axes are the runs, and each run has `size` floats.
struct Array {
  float *data = nullptr;
  Index size = 0;
  float *of(Index run, Index offset = 0) const {
    return data ? data + run * size + offset : nullptr;
  }
};

// Working memory, which is given back at the end of the scope. Each thread keeps its own.
class Scratch {
  struct alignas(64) Line {
    float floats[16];
  };
  struct Stack {
    std::vector<std::vector<Line>> slots;
    size_t used = 0;
  };
  static Stack &of_this_thread() {
    thread_local Stack stack;
    return stack;
  }
  Stack &stack = of_this_thread();
  const size_t before = stack.used;

 public:
  ~Scratch() { stack.used = before; }
  float *take(Index floats) {
    if (stack.used == stack.slots.size()) stack.slots.emplace_back();
    std::vector<Line> &lines = stack.slots[stack.used++];
    if (Index(lines.size()) * 16 < floats + kPadding) lines.resize((floats + kPadding + 15) / 16);
    return reinterpret_cast<float *>(lines.data());
  }
  // Room for the strips of a matrix, whose last strip may be nearly empty.
  Strips strips(Index depth, Index width) { return {take(depth * (width + 64)), false}; }
};

struct Call {
  ffi::ThreadPool pool;
  const Kernels &kernels;
  Index runs, threads;
  std::vector<Array> args, results;

  // Threads share out the runs or, if there is one, its samples.
  Index shares() const { return runs > 1 ? 1 : threads; }

  // For a backward pass: a gradient for each argument, which is null unless it is `wanted`.
  std::vector<Array> gradients(Numbers wanted) const {
    std::vector<Array> found(wanted.size());
    for (size_t i = 0, next = 0; i < found.size(); i++)
      if (wanted[i]) found[i] = results[next++];
    return found;
  }

  // Calls `body` on 0 to `count` - 1, with up to `threads` of XLA's threads. This one takes
  // whatever no other has begun, so it never waits for a busy pool. A latecomer just leaves.
  template <typename Body>
  void in_parallel(Index count, const Body &body) {
    if (threads == 1 || count == 1) {
      for (Index i = 0; i < count; i++) body(i);
      return;
    }
    struct Progress {
      std::atomic<Index> taken{0}, done{0};
    };
    auto progress = std::make_shared<Progress>();
    auto work = [progress, count, &body] {
      for (Index i; (i = progress->taken++) < count; progress->done++) body(i);
    };
    for (Index i = 1; i < std::min(threads, count); i++) pool.Schedule([work] { work(); });
    work();
    while (progress->done < count) std::this_thread::yield();
  }

  // Calls `body(run, share, first, end)` for each share of each run's samples.
  template <typename Body>
  void for_shares(Index samples, const Body &body) {
    in_parallel(runs * shares(), [&, shares = shares()](Index task) {
      Index share = task % shares;
      body(task / shares, share, samples * share / shares, samples * (share + 1) / shares);
    });
  }
};

// The gradients of some parameters. Each share after the first has sums of its own, which are added
// in order at the end of the scope. The result is then the same whichever thread took which share.
class Sums {
  const Array *totals;
  Index others;
  Scratch scratch;
  std::vector<float *> own;

 public:
  Sums(const Call &call, const Array *totals, Index count)
      : totals(totals), others(call.shares() - 1) {
    for (Index i = 0; i < count && others; i++)
      own.push_back(scratch.take(others * totals[i].size));
  }
  float *of(Index i, Index run, Index share) const {
    return share && totals[i].data ? own[i] + (share - 1) * totals[i].size : totals[i].of(run);
  }
  float *zeroed(Index i, Index run, Index share) const {
    return std::fill_n(of(i, run, share), totals[i].size, 0.0f) - totals[i].size;
  }
  ~Sums() {
    for (size_t i = 0; i < own.size(); i++)
      for (Index other = 0, size = totals[i].size; other < others; other++)
        for (Index j = 0; j < size; j++) totals[i].data[j] += own[i][other * size + j];
  }
};
