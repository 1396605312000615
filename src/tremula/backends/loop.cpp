// Calls compiled routines in a loop, so that device iterations run without Python.
// It declares the little that it needs of Python's and PyTorch's C interfaces itself, and so
// builds quickly, and where Python's headers are not installed.
#include <cstdint>
#include <exception>
#include <string>
#include <vector>

using Handle = void*;  // An owning pointer to a tensor. A routine frees those that it is given.
using Entry = void (*)(Handle* inputs, Handle* outputs);
using FlatEntry = void (*)(void** addresses);

extern "C" {
struct PyObject;
extern PyObject* PyExc_RuntimeError;
PyObject* PyList_GetItem(PyObject*, long);
PyObject* PyList_New(long);
int PyList_SetItem(PyObject*, long, PyObject*);
long PyList_Size(PyObject*);
void* PyCapsule_GetPointer(PyObject*, const char*);
PyObject* PyCapsule_New(void*, const char*, void*);
void PyErr_SetString(PyObject*, const char*);
PyObject* PyErr_Occurred();
int PyErr_CheckSignals();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);

int32_t aoti_torch_new_tensor_handle(Handle, Handle*);
int32_t aoti_torch_delete_tensor_object(Handle);
int32_t aoti_torch_get_data_ptr(Handle, void**);
int32_t aoti_torch_get_dim(Handle, int64_t*);
int32_t aoti_torch_get_sizes(Handle, int64_t**);
int32_t aoti_torch_get_strides(Handle, int64_t**);
int32_t aoti_torch__reinterpret_tensor(
    Handle, int64_t dim, const int64_t* sizes, const int64_t* strides, int64_t offset, Handle*);
}

struct Argument {
  int64_t tensor;     // Among the loop's own tensors, and then the call's.
  int64_t row_bytes;  // If not negative, each call of the routine takes the next row.
};

struct Phase {
  void* entry;
  int64_t flat;
  int64_t repeats;  // Calls in each iteration.
  int64_t count;
  const Argument* arguments;
};

struct Loop {
  std::vector<Phase> phases;
  std::vector<Handle> tensors;
};

namespace {

// Flat routines are so short that taking the interpreter's lock after each would show.
constexpr int64_t kFlatIterationsPerCheck = 64;

void unpack(PyObject* capsules, std::vector<Handle>& handles) {
  for (long i = 0; i < PyList_Size(capsules); ++i) {
    handles.push_back(PyCapsule_GetPointer(PyList_GetItem(capsules, i), nullptr));
  }
}

void truncate(std::vector<Handle>& handles, size_t size) {
  for (; handles.size() > size; handles.pop_back()) aoti_torch_delete_tensor_object(handles.back());
}

std::vector<void*> addresses_of(const std::vector<Handle>& tensors) {
  std::vector<void*> addresses(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) aoti_torch_get_data_ptr(tensors[i], &addresses[i]);
  return addresses;
}

Handle handle_of(Handle tensor, const Argument& argument, int64_t row) {
  Handle view;
  if (argument.row_bytes < 0) {
    aoti_torch_new_tensor_handle(tensor, &view);
    return view;
  }
  int64_t dim, *sizes, *strides;
  aoti_torch_get_dim(tensor, &dim);
  aoti_torch_get_sizes(tensor, &sizes);
  aoti_torch_get_strides(tensor, &strides);
  aoti_torch__reinterpret_tensor(tensor, dim - 1, sizes + 1, strides + 1, row * strides[0], &view);
  return view;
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

class Run {
 public:
  explicit Run(const Loop& loop) : loop_(loop) {
    addresses_.resize(loop.tensors.size());
    for (const Phase& phase : loop.phases) {
      all_flat &= phase.flat;
      for (int64_t i = 0; phase.flat && i < phase.count; ++i) {
        int64_t tensor = phase.arguments[i].tensor;
        aoti_torch_get_data_ptr(loop.tensors[tensor], &addresses_[tensor]);
      }
    }
  }

  bool all_flat = true;

  void phase(const Phase& phase, int64_t iteration) {
    operands_.resize(phase.count);
    for (int64_t row = iteration * phase.repeats; row < (iteration + 1) * phase.repeats; ++row) {
      for (int64_t i = 0; i < phase.count; ++i) {
        const Argument& a = phase.arguments[i];
        operands_[i] = phase.flat ? static_cast<char*>(addresses_[a.tensor]) +
                                        (a.row_bytes < 0 ? 0 : row * a.row_bytes)
                                  : handle_of(loop_.tensors[a.tensor], a, row);
      }
      Handle no_outputs[1];
      if (phase.flat) {
        reinterpret_cast<FlatEntry>(phase.entry)(operands_.data());
      } else {
        reinterpret_cast<Entry>(phase.entry)(operands_.data(), no_outputs);
        if (PyErr_Occurred()) return;
      }
    }
  }

 private:
  const Loop& loop_;
  std::vector<void*> addresses_, operands_;
};

// Signals are handled between iterations only, when the weights are whole.
void iterate(Loop& loop, int64_t iterations, int64_t& done) {
  Run run(loop);
  if (run.all_flat) {
    auto some_iterations = [&] {
      for (int64_t n = 0; n < kFlatIterationsPerCheck && done < iterations; ++n, ++done) {
        for (const Phase& phase : loop.phases) run.phase(phase, done);
      }
    };
    while (done < iterations && attempt(true, some_iterations) && !PyErr_CheckSignals()) {
    }
    return;
  }
  while (done < iterations) {
    for (const Phase& phase : loop.phases) {
      if (!attempt(phase.flat, [&] { run.phase(phase, done); })) return;
    }
    ++done;
    if (PyErr_CheckSignals()) return;
  }
}

}  // namespace

extern "C" Loop* tremula_new_loop(const Phase* phases, int64_t count, PyObject* capsules) {
  Loop* loop = new Loop{{phases, phases + count}};
  unpack(capsules, loop->tensors);
  return loop;
}

extern "C" void tremula_free_loop(Loop* loop) {
  truncate(loop->tensors, 0);
  delete loop;
}

extern "C" void tremula_run_loop(Loop* loop, PyObject* capsules, int64_t iterations, int64_t* done) {
  size_t own = loop->tensors.size();
  unpack(capsules, loop->tensors);
  iterate(*loop, iterations, *done = 0);
  truncate(loop->tensors, own);
}

extern "C" PyObject* tremula_call(void* entry, int64_t flat, PyObject* capsules, int64_t results) {
  std::vector<Handle> inputs, outputs(results + 1);
  unpack(capsules, inputs);
  bool succeeded = attempt(flat, [&] {
    if (flat) return reinterpret_cast<FlatEntry>(entry)(addresses_of(inputs).data());
    reinterpret_cast<Entry>(entry)(inputs.data(), outputs.data());
  });
  if (flat) truncate(inputs, 0);
  if (!succeeded) return nullptr;
  PyObject* list = PyList_New(results);
  for (int64_t i = 0; i < results; ++i) {
    PyList_SetItem(list, i, PyCapsule_New(outputs[i], nullptr, nullptr));
  }
  return list;
}
