// Calls compiled routines in a loop, so that device iterations run without Python.
// It includes no header of Python's or PyTorch's, and so builds in a fraction of a second.
#include <cstdint>
#include <exception>
#include <vector>

using Handle = void*;  // An owning pointer to a tensor. A routine frees those that it is given.
using Entry = void (*)(Handle* inputs, Handle* outputs);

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

int32_t aoti_torch_new_tensor_handle(Handle, Handle*);
int32_t aoti_torch_delete_tensor_object(Handle);
int32_t aoti_torch_get_dim(Handle, int64_t*);
int32_t aoti_torch_get_sizes(Handle, int64_t**);
int32_t aoti_torch_get_strides(Handle, int64_t**);
int32_t aoti_torch__reinterpret_tensor(
    Handle, int64_t dim, const int64_t* sizes, const int64_t* strides, int64_t offset, Handle*);
}

struct Phase {
  Entry entry;
  int64_t arguments;
  int64_t repeats;      // Calls in each iteration.
  const char* streams;  // For each argument: whether each call takes the next row of it.
};

namespace {

std::vector<Handle> unpack(PyObject* capsules) {
  std::vector<Handle> handles(PyList_Size(capsules));
  for (size_t i = 0; i < handles.size(); ++i) {
    handles[i] = PyCapsule_GetPointer(PyList_GetItem(capsules, i), nullptr);
  }
  return handles;
}

Handle row_of(Handle tensor, int64_t row) {
  int64_t dim, *sizes, *strides;
  aoti_torch_get_dim(tensor, &dim);
  aoti_torch_get_sizes(tensor, &sizes);
  aoti_torch_get_strides(tensor, &strides);
  Handle view;
  aoti_torch__reinterpret_tensor(tensor, dim - 1, sizes + 1, strides + 1, row * strides[0], &view);
  return view;
}

// Returns false, with a Python exception set, if the routine fails.
bool call(Entry entry, Handle* inputs, Handle* outputs) {
  try {
    entry(inputs, outputs);
  } catch (const std::exception& error) {
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return !PyErr_Occurred();
}

// Signals are handled between iterations only, when the weights are whole.
void iterate(const Phase* phases, int64_t count, const std::vector<Handle>& tensors,
             int64_t iterations, int64_t* completed) {
  std::vector<Handle> inputs(tensors.size());
  Handle no_outputs[1];
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    const Handle* own = tensors.data();
    for (const Phase* phase = phases; phase < phases + count; own += phase++->arguments) {
      for (int64_t repeat = 0; repeat < phase->repeats; ++repeat) {
        for (int64_t i = 0; i < phase->arguments; ++i) {
          if (phase->streams[i]) {
            inputs[i] = row_of(own[i], iteration * phase->repeats + repeat);
          } else {
            aoti_torch_new_tensor_handle(own[i], &inputs[i]);
          }
        }
        if (!call(phase->entry, inputs.data(), no_outputs)) return;
      }
    }
    ++*completed;
    if (PyErr_CheckSignals()) return;
  }
}

}  // namespace

// `capsules` holds each phase's arguments in turn.
extern "C" void tremula_loop(const Phase* phases, int64_t count, PyObject* capsules,
                             int64_t iterations, int64_t* completed) {
  std::vector<Handle> tensors = unpack(capsules);
  iterate(phases, count, tensors, iterations, completed);
  for (Handle tensor : tensors) aoti_torch_delete_tensor_object(tensor);
}

extern "C" PyObject* tremula_call(Entry entry, PyObject* capsules, int64_t results) {
  std::vector<Handle> inputs = unpack(capsules), outputs(results + 1);
  if (!call(entry, inputs.data(), outputs.data())) return nullptr;
  PyObject* list = PyList_New(results);
  for (int64_t i = 0; i < results; ++i) {
    PyList_SetItem(list, i, PyCapsule_New(outputs[i], nullptr, nullptr));
  }
  return list;
}
