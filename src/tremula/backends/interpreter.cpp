// Runs a schedule of compiled routines, so that a call never returns to Python.
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <string>

#include "handles.h"
#include "replay.h"

using Entry = void (*)(Handle* inputs, Handle* outputs);
using FlatEntry = void (*)(void** addresses);

namespace {

// Flat routines are so short that taking the interpreter's lock after each round would show.
constexpr int64_t kFlatRoundsPerCheck = 64;

// The schedule's parts, as encoding.py writes them.
struct Term {
  Number counter, factor;
  explicit Term(Words words) : counter(words), factor(words) {}
};

struct Index {
  Number offset, period;
  std::vector<Term> terms;
  explicit Index(Words words) : offset(words), period(words), terms(each<Term>(words)) {}
};

struct Ref {
  Number place;
  std::vector<Index> rows, chunk;
  std::vector<Number> strides;  // Those that a routine has built in.
  explicit Ref(Words words)
      : place(words), rows(each<Index>(words)), chunk(each<Index>(words)),
        strides(each<Number>(words)) {}
};

enum Kind { kRun, kRepeat, kIf, kSend, kCopy, kMake, kDrop, kEvict };

struct Action {
  Number kind, first, second;  // A routine's entry and flatness, or a loop's counter and count.
  std::vector<Ref> operands, results, dropped;
  std::vector<Action> body, otherwise;
  explicit Action(Words words)
      : kind(words), first(words), second(words), operands(each<Ref>(words)),
        results(each<Ref>(words)), dropped(each<Ref>(words)), body(each<Action>(words)),
        otherwise(each<Action>(words)) {}
};

bool all_flat(const std::vector<Action>& actions) {
  for (const Action& action : actions) {
    if (action.kind.value == kRun && !action.second.value) return false;
    if (!all_flat(action.body) || !all_flat(action.otherwise)) return false;
  }
  return true;
}

// Returns false, with a Python exception set, if `work` fails. Routines that take tensors
// release the interpreter's lock themselves.
template <class Work>
bool attempt(bool release, Work work) {
  void* thread = release ? PyEval_SaveThread() : nullptr;
  std::string failure;
  try {
    work();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  if (release) PyEval_RestoreThread(thread);
  if (!failure.empty() && !PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, failure.c_str());
  return !PyErr_Occurred();
}

class Interpreter {
 public:
  Interpreter(Words words, const std::vector<Handle>& fixed)
      : tensors_(*words++), counters_(*words++), body_(each<Action>(words)),
        fixed_(fixed.size()), flat_(all_flat(body_)) {
    for (size_t i = 0; i < fixed_; ++i) tensors_[i] = Tensor(fixed[i]);
  }

  // Signals are handled between rounds only, when the weights are whole.
  void run(const std::vector<Handle>& call, int64_t rounds, int64_t& done) {
    for (size_t i = 0; i < call.size(); ++i) tensors_[fixed_ + i] = Tensor(call[i]);
    auto some_rounds = [&] {
      for (int64_t n = flat_ ? kFlatRoundsPerCheck : 1; n && done < rounds; --n, ++done) {
        counters_[0] = done;
        perform(body_);
      }
    };
    while (done < rounds && attempt(flat_, some_rounds) && !PyErr_CheckSignals()) {
    }
    for (size_t i = fixed_; i < tensors_.size(); ++i) tensors_[i] = Tensor();
    in_flight_.clear();
    restrided_.clear();
  }

 private:
  void perform(const std::vector<Action>& actions) {
    for (const Action& action : actions) {
      switch (action.kind.value) {
        case kRun:
          call(action);
          break;
        case kRepeat:
          for (int64_t n = 0; n < action.second.value; ++n) {
            counters_[action.first.value] = n;
            perform(action.body);
          }
          break;
        case kIf:
          perform(*address(action.operands[0]) ? action.body : action.otherwise);
          break;
        case kSend:  // All CPU devices share one memory.
          tensor(action.results[0]) = Tensor(view(action.operands[0]));
          break;
        case kCopy:
          check(aoti_torch_copy_(Tensor(view(action.results[0])).handle,
                                 Tensor(view(action.operands[0])).handle, 0));
          break;
        case kMake:
          tensor(action.results[0]) = empty_like(action.operands[0]);
          break;
        case kDrop:
          drop(action.dropped);
          break;
        case kEvict:
          for (const Ref& ref : action.dropped) evict(tensor(ref));
      }
    }
  }

  void call(const Action& run) {
    const bool flat = run.second.value;
    operands_.clear();
    for (const Ref& ref : run.operands) operands_.push_back(operand(ref, flat));
    if (flat) {
      reinterpret_cast<FlatEntry>(run.first.value)(operands_.data());
      drop(run.dropped);
    } else {
      drop(run.dropped);  // The routine has handles of its own, and frees each when it can.
      results_.assign(run.results.size() + 1, nullptr);
      reinterpret_cast<Entry>(run.first.value)(operands_.data(), results_.data());
      if (PyErr_Occurred()) throw std::runtime_error("A routine failed.");
      for (size_t i = 0; i < run.results.size(); ++i) {
        Handle own = results_[i];  // A tensor that is returned twice comes with one handle.
        if (std::count(&results_[0], &results_[i], own)) aoti_torch_new_tensor_handle(own, &own);
        tensor(run.results[i]) = Tensor(own);
      }
    }
    restrided_.clear();
  }

  void* operand(const Ref& ref, bool flat) {
    const Tensor& x = tensor(ref);
    const size_t skipped = ref.rows.size();
    bool fits = true;
    for (size_t axis = 0; x.data && axis < ref.strides.size(); ++axis) {
      fits &= x.sizes[skipped + axis] < 2 || x.strides[skipped + axis] == ref.strides[axis].value;
    }
    if (fits) return flat ? address(ref) : view(ref);
    const Tensor& copy = restrided_.emplace_back(empty_like(ref));
    check(aoti_torch_copy_(copy.handle, Tensor(view(ref)).handle, 0));
    Handle another = copy.data;
    if (!flat) check(aoti_torch_new_tensor_handle(copy.handle, &another));
    return another;
  }

  // With the strides that `ref` names.
  Tensor empty_like(const Ref& ref) {
    const Tensor& x = tensor(ref);
    Handle made;
    check(aoti_torch_empty_strided(ref.strides.size(), x.sizes + ref.rows.size(),
                                   &ref.strides[0].value, x.dtype, aoti_torch_device_type_cpu(), 0,
                                   &made));
    return Tensor(made);
  }

  int64_t at(const Index& index) const {
    int64_t total = index.offset.value;
    for (const Term& term : index.terms) total += counters_[term.counter.value] * term.factor.value;
    return index.period.value ? total % index.period.value : total;
  }

  Tensor& tensor(const Ref& ref) {
    if (ref.chunk.empty()) return tensors_[ref.place.value];
    return in_flight_[{ref.place.value, at(ref.chunk[0])}];
  }

  void drop(const std::vector<Ref>& values) {
    for (const Ref& ref : values) {
      if (ref.chunk.empty()) tensors_[ref.place.value] = Tensor();
      else in_flight_.erase({ref.place.value, at(ref.chunk[0])});
    }
  }

  // In elements, from the start of the whole tensor.
  int64_t offset(const Tensor& x, const Ref& ref) const {
    int64_t total = 0, axis = 0;
    for (const Index& row : ref.rows) total += at(row) * x.strides[axis++];
    return total;
  }

  char* address(const Ref& ref) {
    const Tensor& x = tensor(ref);
    return x.data + offset(x, ref) * x.item;
  }

  Handle view(const Ref& ref) {
    const Tensor& x = tensor(ref);
    const int64_t skipped = ref.rows.size();
    Handle result;
    check(skipped ? aoti_torch__reinterpret_tensor(x.handle, x.dim - skipped, x.sizes + skipped,
                                                   x.strides + skipped, offset(x, ref), &result)
                  : aoti_torch_new_tensor_handle(x.handle, &result));
    return result;
  }

  static void evict(const Tensor& mapped) {
    int64_t count;
    aoti_torch_get_numel(mapped.handle, &count);
    madvise(mapped.data, count * mapped.item, MADV_DONTNEED);
  }

  std::vector<Tensor> tensors_;  // The fixed ones, the call's, and then the values.
  std::vector<int64_t> counters_;
  const std::vector<Action> body_;
  const size_t fixed_;
  const bool flat_;
  std::map<std::pair<int64_t, int64_t>, Tensor> in_flight_;
  std::vector<Tensor> restrided_;
  std::vector<void*> operands_, results_;
};

}  // namespace

extern "C" void* tremula_load(const int64_t* words, PyObject* fixed) {
  return new Interpreter(words, unpack(fixed));
}

extern "C" void tremula_free(void* interpreter) { delete static_cast<Interpreter*>(interpreter); }

extern "C" void tremula_run(void* interpreter, PyObject* call, int64_t rounds, int64_t* done) {
  static_cast<Interpreter*>(interpreter)->run(unpack(call), rounds, *done = 0);
}

// Calls one routine.
extern "C" PyObject* tremula_call(void* entry, int64_t flat, PyObject* capsules, int64_t results) {
  std::vector<Handle> inputs = unpack(capsules), outputs(results + 1);
  std::vector<Tensor> held;
  for (size_t i = 0; flat && i < inputs.size(); ++i) inputs[i] = held.emplace_back(inputs[i]).data;
  bool succeeded = attempt(flat, [&] {
    if (flat) return reinterpret_cast<FlatEntry>(entry)(inputs.data());
    reinterpret_cast<Entry>(entry)(inputs.data(), outputs.data());
  });
  return succeeded ? pack(outputs.data(), results) : nullptr;
}
