// Not nanobind: as Python exits, it may end a daemon thread inside a generator by unwinding its
// stack, and a C++ handler on the way would abort the process.
#include "block.h"

namespace debug_agent {
namespace {

constexpr char kYieldsOnce[] = "a context manager's generator must yield exactly once";

struct Block {
  PyObject ob_base;
  PyObject* generator;
};

PyObject*& generator_of(PyObject* self) { return reinterpret_cast<Block*>(self)->generator; }

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject* generator;
  if (!PyArg_ParseTuple(args, "O!", &PyGen_Type, &generator)) return nullptr;
  PyObject* self = type->tp_alloc(type, 0);
  if (self) generator_of(self) = Py_NewRef(generator);
  return self;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(generator_of(self));
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Py_CLEAR(generator_of(self));
  type->tp_free(self);
  Py_DECREF(type);
}

// Runs the generator on, and returns what it yields or returns if it did the `expected` one.
PyObject* resume(PyObject* self, PySendResult expected) {
  PyObject* value;
  const PySendResult outcome = PyIter_Send(generator_of(self), Py_None, &value);
  if (outcome == expected || outcome == PYGEN_ERROR) return value;
  Py_DECREF(value);
  return PyErr_Format(PyExc_RuntimeError, kYieldsOnce);
}

// Raises `error` inside the generator, and returns whether the generator swallowed it.
PyObject* throw_into(PyObject* self, PyObject* error, PyObject* trace) {
  if (PyObject* value = PyObject_CallMethod(generator_of(self), "throw", "(O)", error)) {
    Py_DECREF(value);
    return PyErr_Format(PyExc_RuntimeError, kYieldsOnce);
  }
  PyObject *kind, *raised, *frames;
  PyErr_Fetch(&kind, &raised, &frames);
  PyErr_NormalizeException(&kind, &raised, &frames);
  // A StopIteration that passes through a generator comes out as the cause of a RuntimeError.
  PyObject* cause = PyException_GetCause(raised);
  const bool passed = raised == error || (cause == error && kind == PyExc_RuntimeError &&
                                          PyErr_GivenExceptionMatches(error, PyExc_StopIteration));
  Py_XDECREF(cause);
  PyErr_Restore(kind, raised, frames);
  if (!passed && !PyErr_ExceptionMatches(PyExc_StopIteration)) return nullptr;
  PyErr_Clear();
  if (passed && PyException_SetTraceback(error, trace) < 0) return nullptr;  // less our frames
  return PyBool_FromLong(!passed);
}

PyObject* enter(PyObject* self, PyObject*) { return resume(self, PYGEN_NEXT); }

PyObject* leave(PyObject* self, PyObject* args) {
  PyObject *kind, *error, *trace;
  if (!PyArg_UnpackTuple(args, "__exit__", 3, 3, &kind, &error, &trace)) return nullptr;
  return error == Py_None ? resume(self, PYGEN_RETURN) : throw_into(self, error, trace);
}

PyMethodDef methods[] = {{"__enter__", enter, METH_NOARGS, nullptr},
                         {"__exit__", leave, METH_VARARGS, nullptr},
                         {}};
PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                       {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {Py_tp_methods, methods},
                       {}};
PyType_Spec spec = {"debug_agent.adapters.native._kernel.Block", sizeof(Block), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace

PyObject* make_block_type() { return PyType_FromSpec(&spec); }

}  // namespace debug_agent
