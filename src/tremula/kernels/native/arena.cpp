// An allocator that keeps the memory which a step frees, for the next step. malloc would hand it
// back to the system, and every step would then fault each page in again.
//
// It is one range of addresses for the whole process, in huge pages, in which free neighbours join.
// Once installed it stays, since oneDNN frees memory through whichever allocator is then current.
// But it only serves a thread that is running a step.
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>

#include "threads.h"

namespace {

constexpr size_t kSmallest = 32 << 10, kHugePage = 2 << 20;
thread_local bool serving = false;

class Arena final : public c10::Allocator {
 public:
  static Arena& instance() {
    static Arena* arena = new Arena;  // Never destroyed: tensors may be freed at any time.
    return *arena;
  }

  c10::DataPtr allocate(size_t size) override {
    char* block = serving && size >= kSmallest ? take(size) : nullptr;
    if (!block) return outer_->allocate(size);
    c10::profiledCPUMemoryReporter().New(block, size);
    return {block, block, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  void trim() {
    std::lock_guard<std::mutex> guard(mutex_);
    const long page = sysconf(_SC_PAGESIZE);
    for (auto [start, size] : gaps_) {
      const long first = round_up(long(start), page), end = long(start + size) / page * page;
      if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
    }
  }

 private:
  Arena() : outer_(c10::GetCPUAllocator()) {
    // Only addresses are reserved. A limit on those leaves the work to malloc.
    const size_t size = 2 * sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* range = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (range == MAP_FAILED || !outer_->raw_deleter()) return;
    begin_ = reinterpret_cast<char*>(round_up(long(range), kHugePage)), end_ = begin_ + size;
#ifdef MADV_HUGEPAGE
    madvise(begin_, size, MADV_HUGEPAGE);
#endif
    add_gap(begin_, size);
    auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
    c10::SetCPUAllocator(this);
  }

  // The smallest gap that fits.
  char* take(size_t size) {
    if (size > size_t(end_ - begin_) / 2) return nullptr;  // Let malloc refuse it.
    // The odd cache lines keep tensors of round sizes from falling on the same sets of a cache.
    size = round_up(size, 64) + 5 * 64;
    std::lock_guard<std::mutex> guard(mutex_);
    auto fit = by_size_.lower_bound({size, nullptr});
    if (fit == by_size_.end()) return nullptr;
    const auto [available, block] = *fit;
    remove_gap(gaps_.find(block));
    if (available > size) add_gap(block + size, available - size);
    lent_[block] = size;
    return block;
  }

  static void release(void* pointer) {
    Arena& arena = instance();
    char* block = static_cast<char*>(pointer);
    if (block < arena.begin_ || block >= arena.end_) return arena.outer_->raw_deallocate(block);
    c10::profiledCPUMemoryReporter().Delete(block);
    std::lock_guard<std::mutex> guard(arena.mutex_);
    size_t size = arena.lent_.extract(block).mapped();
    if (auto next = arena.gaps_.find(block + size); next != arena.gaps_.end()) {
      size += arena.remove_gap(next);
    }
    if (auto before = arena.gaps_.lower_bound(block); before != arena.gaps_.begin()) {
      if (--before; before->first + before->second == block) {
        block = before->first, size += arena.remove_gap(before);
      }
    }
    arena.add_gap(block, size);
  }

  void add_gap(char* start, size_t size) { gaps_[start] = size, by_size_.insert({size, start}); }

  size_t remove_gap(std::map<char*, size_t>::iterator gap) {
    const auto [start, size] = *gap;
    by_size_.erase({size, start}), gaps_.erase(gap);
    return size;
  }

  c10::Allocator* outer_;
  char *begin_ = nullptr, *end_ = nullptr;
  std::map<char*, size_t> gaps_, lent_;
  std::set<std::pair<size_t, char*>> by_size_;
  std::mutex mutex_;
};

}  // namespace

KERNEL serve_this_thread(long on) { Arena::instance(), serving = on; }

// Gives the free memory back to the system.
KERNEL trim() { Arena::instance().trim(); }
