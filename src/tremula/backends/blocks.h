// Keeps the large blocks of memory that a loop frees, for its next iteration.
// malloc would hand them back to the system, and every step would then fault each page in again.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>
#include <unordered_map>

class Blocks {
 public:
  ~Blocks() {
    for (auto& [size, block] : free_) c10::free_cpu(block);
  }

  // While one exists, this thread's tensors come from `blocks`. Hold the interpreter's lock
  // to make or end one. Blocks are ordinary allocations, so any may outlive it.
  class Scope {
   public:
    explicit Scope(Blocks& blocks) : outer_(current_) {
      current_ = &blocks;
      if (scopes_++ == 0 && c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
        static Allocator allocator;
        c10::SetCPUAllocator(&allocator);
        installed_ = true;
      }
    }
    ~Scope() {
      if (--scopes_ == 0 && std::exchange(installed_, false)) {
        c10::SetCPUAllocator(c10::GetDefaultCPUAllocator());
      }
      std::lock_guard<std::mutex> guard(mutex_);
      std::erase_if(lent_, [](auto& loan) { return loan.second.owner == current_; });
      current_ = outer_;
    }

   private:
    Blocks* outer_;
    static inline int scopes_ = 0;
    static inline bool installed_ = false;
  };

 private:
  static constexpr size_t kSmallest = 64 << 10;

  struct Loan {
    Blocks* owner;
    size_t size;
  };

  struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
      void* block = current_ && size >= kSmallest ? current_->take(size) : c10::alloc_cpu(size);
      return {block, block, &release, c10::Device(c10::DeviceType::CPU)};
    }
    c10::DeleterFnPtr raw_deleter() const override { return &release; }
    void copy_data(void* to, const void* from, size_t size) const override {
      default_copy_data(to, from, size);
    }
  };

  void* take(size_t size) {
    std::lock_guard<std::mutex> guard(mutex_);
    void* block;
    if (auto fit = free_.lower_bound(size); fit != free_.end() && fit->first <= 2 * size) {
      auto node = free_.extract(fit);
      size = node.key(), block = node.mapped();
    } else {
      block = c10::alloc_cpu(size);
    }
    lent_[block] = {this, size};
    return block;
  }

  static void release(void* block) {
    std::lock_guard<std::mutex> guard(mutex_);
    if (auto loan = lent_.extract(block)) {
      // In front of its equals: the block that was used last is the likeliest to be in cache.
      auto& free = loan.mapped().owner->free_;
      free.emplace_hint(free.lower_bound(loan.mapped().size), loan.mapped().size, block);
    } else {
      c10::free_cpu(block);
    }
  }

  std::multimap<size_t, void*> free_;
  static inline std::unordered_map<void*, Loan> lent_;
  static inline std::mutex mutex_;
  static inline thread_local Blocks* current_ = nullptr;
};
