// Repeats what a kernel's Python function did on its first call, which recording.py wrote down.
#pragma once
#include <atomic>
#include <cstring>

#include "handles.h"

extern "C" {  // PyTorch's stable interface, in which an operand is a word on a stack.
using Boxed = void (*)(uint64_t* stack, uint64_t operands, uint64_t results);
int32_t aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t, void**);
int32_t torch_library_impl(void* library, const char* name, Boxed, uint64_t version);
int32_t torch_list_size(uint64_t list, size_t*);
int32_t torch_list_get_item(uint64_t list, size_t, Handle*);
int32_t torch_delete_list(uint64_t list);
int32_t torch_get_num_threads(uint32_t*);
}

namespace {
namespace replay {

constexpr uint64_t kStableVersion = 2ULL << 56 | 10ULL << 48;
constexpr size_t kMostIntegers = 40, kMostReals = 8, kBuckets = 1024;
using Tensors = std::vector<Tensor>;  // The inputs, and then what the function allocated.

std::vector<int64_t> numbers(Words words) {
  const int64_t count = *words++;
  return words += count, std::vector<int64_t>(words - count, words);
}

struct View {
  Number base, offset, dtype;
  std::vector<int64_t> sizes, strides;
  explicit View(Words words)
      : base(words), offset(words), dtype(words), sizes(numbers(words)), strides(numbers(words)) {}

  bool describes(const Tensor& x) const {
    bool same = x.dtype == dtype.value && x.dim == int64_t(sizes.size());
    for (int64_t i = 0; same && i < x.dim; ++i) {
      same = x.sizes[i] == sizes[i] && x.strides[i] == strides[i];
    }
    return same;
  }

  Tensor make() const {
    Handle made;
    check(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype.value,
                                   aoti_torch_device_type_cpu(), 0, &made));
    return Tensor(made);
  }

  Tensor of(const Tensors& tensors) const {
    Handle view;
    check(aoti_torch__reinterpret_tensor(tensors[base.value].handle, sizes.size(), sizes.data(),
                                         strides.data(), offset.value, &view));
    return Tensor(view);
  }
};

// A number, or with a base, the address of a byte of that tensor.
struct Word {
  Number base, value;
  explicit Word(Words words) : base(words), value(words) {}
  int64_t in(const Tensors& tensors) const {
    return value.value + (base.value < 0 ? 0 : int64_t(tensors[base.value].data));
  }
};

// A word, or a pointer to some words, with what they held before the call and after it.
struct Integer {
  Word word;
  std::vector<Word> before, after;
  explicit Integer(Words words)
      : word(words), before(each<Word>(words)), after(each<Word>(words)) {}
};

// On x86-64 and AArch64, integers and reals are passed apart, each in order, and a function
// ignores those that it does not take. So one type of call serves every kernel.
template <size_t... I>
void invoke(int64_t function, const int64_t* n, const double* x, std::index_sequence<I...>) {
  using R = double;
  using Kernel = void (*)(R, R, R, R, R, R, R, R, decltype(int64_t(I))...);
  reinterpret_cast<Kernel>(function)(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], n[I]...);
}

enum Kind { kMake, kZero, kCopy, kCall };

struct Operation {
  Number kind, function;
  std::vector<View> views;
  std::vector<Integer> integers;
  std::vector<int64_t> reals;
  explicit Operation(Words words)
      : kind(words), function(words), views(each<View>(words)), integers(each<Integer>(words)),
        reals(numbers(words)) {}

  // False if the kernel answers otherwise than it did, so that Python must decide what follows.
  bool call(const Tensors& tensors) const {
    int64_t n[kMostIntegers] = {};
    double x[kMostReals] = {};
    std::vector<int64_t> held[kMostIntegers];
    if (!reals.empty()) std::memcpy(x, reals.data(), reals.size() * sizeof(double));
    for (size_t i = 0; i < integers.size(); ++i) {
      for (const Word& word : integers[i].before) held[i].push_back(word.in(tensors));
      n[i] = held[i].empty() ? integers[i].word.in(tensors) : int64_t(held[i].data());
    }
    invoke(function.value, n, x, std::make_index_sequence<kMostIntegers>());
    for (size_t i = 0; i < integers.size(); ++i) {
      for (size_t j = 0; j < held[i].size(); ++j) {
        if (held[i][j] != integers[i].after[j].in(tensors)) return false;
      }
    }
    return true;
  }

  bool perform(Tensors& tensors) const {
    if (kind.value == kCall) return call(tensors);
    Tensor target = kind.value == kMake ? views[0].make() : views[0].of(tensors);
    if (kind.value == kMake) tensors.push_back(std::move(target));
    else if (kind.value == kZero) check(aoti_torch_zero_(target.handle));
    else check(aoti_torch_copy_(target.handle, views[1].of(tensors).handle, 0));
    return true;
  }
};

struct Recording {
  Number number, threads;
  std::vector<View> inputs, results;
  std::vector<Operation> operations;
  const Recording* next = nullptr;
  explicit Recording(Words words)
      : number(words), threads(words), inputs(each<View>(words)), results(each<View>(words)),
        operations(each<Operation>(words)) {}

  bool fits(const Tensors& given, int64_t call, int64_t team) const {
    bool same = number.value == call && threads.value == team;
    for (size_t i = 0; same && i < inputs.size(); ++i) same = inputs[i].describes(given[i]);
    return same;
  }

  bool run(Tensors& tensors, Handle* out) const {
    for (const Operation& operation : operations) {
      if (!operation.perform(tensors)) return tensors.resize(inputs.size()), false;
    }
    for (const View& result : results) *out++ = result.of(tensors).release();
    return true;
  }
};

// Recordings are added under Python's lock, and never removed, so reading needs no lock.
std::atomic<const Recording*> recordings[kBuckets];
PyObject* in_python;

void call_python(Tensors& tensors, int64_t number, Handle* out) {
  std::vector<Handle> handles;
  for (Tensor& x : tensors) handles.push_back(x.release());
  const int lock = PyGILState_Ensure();
  PyObject* inputs = pack(handles.data(), handles.size());
  PyObject* results = PyObject_CallFunction(in_python, "NL", inputs, (long long)number);
  if (results) {
    for (Handle result : unpack(results)) *out++ = result;
    Py_DecRef(results);
  }
  PyGILState_Release(lock);
  if (!results) throw std::runtime_error("A kernel failed.");  // Python's own error is still set.
}

// The operators `replay_N`: perhaps a tensor to change, then a list of tensors, and a number.
void serve(uint64_t* stack, uint64_t operands, uint64_t) {
  const uint64_t list = stack[operands - 2], number = stack[operands - 1];
  Tensors tensors;
  if (operands == 3) tensors.emplace_back(Handle(stack[0]));
  size_t count;
  check(torch_list_size(list, &count));
  for (size_t i = 0; i < count; ++i) {
    Handle item;
    check(torch_list_get_item(list, i, &item));
    tensors.emplace_back(item);
  }
  check(torch_delete_list(list));
  uint32_t threads;
  check(torch_get_num_threads(&threads));  // In a new thread, this also tells OpenMP.
  const Recording* found = recordings[number % kBuckets];
  while (found && !found->fits(tensors, number, threads)) found = found->next;
  Handle* out = reinterpret_cast<Handle*>(stack);
  if (!found || !found->run(tensors, out)) call_python(tensors, number, out);
}

}  // namespace replay
}  // namespace

// Takes over an operator on the CPU. `function` runs a call that has no recording.
extern "C" void tremula_serve(const char* name, PyObject* function) {
  static void* library = nullptr;
  if (!library) check(aoti_torch_library_init_impl("tremula", "CPU", __FILE__, __LINE__, &library));
  replay::in_python = function;
  check(torch_library_impl(library, name, replay::serve, replay::kStableVersion));
}

extern "C" void tremula_keep(const int64_t* words) {
  auto* recording = new replay::Recording(words);
  auto& first = replay::recordings[recording->number.value % replay::kBuckets];
  recording->next = first;
  first = recording;
}
