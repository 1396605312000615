// Sharing tasks among threads of unequal speed, as on a busy or a virtual machine.
#pragma once
#include "threads.h"

// Each thread does its own share of the tasks in order, and then the last ones of other shares.
// Results still repeat bit for bit, provided that they do not depend on who does a task.
class Turns {
 public:
  Turns(long tasks, long threads) : tasks_(tasks), threads_(least(least(threads, tasks), kMost)) {
    for (long thread = 0; thread < threads_; ++thread) counts_[thread] = {};
  }

  // Calls work(task, thread) for each task. Each thread has its own copy of `work`.
  template <class Work>
  void run(const Work& shared) {
    if (threads_ < 1) return;
    in_parallel(threads_, [&](long thread) {
      Work work = shared;
      for (long i = 0, done = 0; i < threads_; ++i) {
        const long owner = (thread + i) % threads_;
        const Range own = share(tasks_, owner, threads_);
        while (count(counts_[owner].taken) < own.size()) {
          work(i ? own.end - 1 - count(counts_[owner].by_others) : own.begin + done++, thread);
        }
      }
    });
  }

 private:
  static constexpr long kMost = 256;
  struct alignas(64) Counts {
    long taken, by_others;
  };

  static long count(long& counter) { return __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); }

  const long tasks_, threads_;
  Counts counts_[kMost];
};
