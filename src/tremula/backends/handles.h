// The little that we need of Python's and PyTorch's C interfaces. Declaring it here makes the
// build quick, and possible where Python's headers are not installed.
#pragma once
#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

using Handle = void*;  // An owning pointer to a tensor. A routine frees those that it is given.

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
int PyGILState_Ensure();
void PyGILState_Release(int);
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
void Py_DecRef(PyObject*);

int32_t aoti_torch_new_tensor_handle(Handle, Handle*);
int32_t aoti_torch_delete_tensor_object(Handle);
int32_t aoti_torch_get_data_ptr(Handle, void**);
int32_t aoti_torch_get_dim(Handle, int64_t*);
int32_t aoti_torch_get_numel(Handle, int64_t*);
int32_t aoti_torch_get_sizes(Handle, int64_t**);
int32_t aoti_torch_get_strides(Handle, int64_t**);
int32_t aoti_torch_get_dtype(Handle, int32_t*);
int32_t aoti_torch_get_layout(Handle, int32_t*);
int32_t aoti_torch_layout_strided();
int32_t aoti_torch_device_type_cpu();
size_t aoti_torch_dtype_element_size(int32_t);
int32_t aoti_torch_zero_(Handle);
int32_t aoti_torch_copy_(Handle target, Handle source, int32_t non_blocking);
int32_t aoti_torch_empty_strided(int64_t dim, const int64_t* sizes, const int64_t* strides,
                                 int32_t dtype, int32_t device_type, int32_t device, Handle*);
int32_t aoti_torch__reinterpret_tensor(
    Handle, int64_t dim, const int64_t* sizes, const int64_t* strides, int64_t offset, Handle*);
}

namespace {

void check(int32_t status) {
  if (status) throw std::runtime_error("PyTorch could not make or copy a tensor.");
}

// Owns a handle, and keeps at hand what flat routines need of it.
struct Tensor {
  Handle handle = nullptr;
  char* data = nullptr;  // Null for a tensor in oneDNN's own layout.
  int64_t dim = 0, *sizes = nullptr, *strides = nullptr, item = 0;
  int32_t dtype = 0;

  Tensor() = default;
  explicit Tensor(Handle owned) : handle(owned) {
    int32_t layout;
    aoti_torch_get_layout(handle, &layout);
    if (layout != aoti_torch_layout_strided()) return;
    aoti_torch_get_data_ptr(handle, reinterpret_cast<void**>(&data));
    aoti_torch_get_dim(handle, &dim);
    aoti_torch_get_sizes(handle, &sizes);
    aoti_torch_get_strides(handle, &strides);
    aoti_torch_get_dtype(handle, &dtype);
    item = aoti_torch_dtype_element_size(dtype);
  }
  Tensor(Tensor&& other) noexcept { *this = std::move(other); }
  Tensor& operator=(Tensor&& other) noexcept {
    std::swap(handle, other.handle);
    data = other.data, dim = other.dim, sizes = other.sizes, strides = other.strides;
    item = other.item, dtype = other.dtype;
    return *this;
  }
  ~Tensor() {
    if (handle) aoti_torch_delete_tensor_object(handle);
  }
  Handle release() { return std::exchange(handle, nullptr); }
};

// Python writes a structure as words, from which each of its parts reads itself.
using Words = const int64_t*&;

template <class Item>
std::vector<Item> each(Words words) {
  std::vector<Item> items;
  for (int64_t count = *words++; count; --count) items.emplace_back(words);
  return items;
}

struct Number {
  int64_t value;
  explicit Number(Words words) : value(*words++) {}
};

std::vector<Handle> unpack(PyObject* capsules) {
  std::vector<Handle> handles(PyList_Size(capsules));
  for (size_t i = 0; i < handles.size(); ++i) {
    handles[i] = PyCapsule_GetPointer(PyList_GetItem(capsules, i), nullptr);
  }
  return handles;
}

PyObject* pack(const Handle* handles, int64_t count) {
  PyObject* list = PyList_New(count);
  for (int64_t i = 0; i < count; ++i) {
    PyList_SetItem(list, i, PyCapsule_New(handles[i], nullptr, nullptr));
  }
  return list;
}

}  // namespace
