// Sharing work among PyTorch's threads. The shares depend only on the sizes and the number of
// threads, so results repeat bit for bit.
#pragma once
#include <omp.h>

#include <cstdlib>

#include "simd.h"

// Marks a function that Python calls. `Library` reads its parameters from the source: each is a
// pointer, a long or a double.
#define KERNEL extern "C" __attribute__((visibility("default"))) void

struct Range {
  long begin, end;
  long size() const { return end - begin; }
};

// The share of `count` things that falls to `part` of `parts`, in whole multiples of `grain`.
inline Range share(long count, long part, long parts, long grain = 1) {
  long grains = divide_up(count, grain);
  return {least(grains * part / parts * grain, count),
          least(grains * (part + 1) / parts * grain, count)};
}

// The threads that `work` can keep busy, if each needs `enough` of it to be worth waking.
inline long threads_for(double work, double enough) {
  long available = omp_in_parallel() ? 1 : omp_get_max_threads();
  return work >= enough * available ? available : most(long(work / enough), 1);
}

// Calls body(part) for each part, side by side.
template <class Body>
inline void in_parallel(long parts, Body body) {
  if (parts == 1) return body(0L);
  // Always the whole team: OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(static, 1)
  for (long part = 0; part < parts; ++part) body(part);
}

// Memory that a thread keeps between calls, aligned to a cache line. Declare one as
// `static thread_local Scratch`. It suits a few megabytes: let Python allocate more.
class Scratch {
 public:
  ~Scratch() { std::free(data_); }

  float* floats(long count) {
#ifdef __SANITIZE_ADDRESS__
    size_ = -1;  // Exactly as large as asked, so that an overrun shows.
#endif
    if (count > size_) {
      std::free(data_);
      if (posix_memalign(&data_, 64, 4 * most(size_ = count, 1))) std::abort();
    }
    return static_cast<float*>(data_);
  }

 private:
  void* data_ = nullptr;
  long size_ = -1;
};
