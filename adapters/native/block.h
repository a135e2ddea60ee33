// `Block`, a generator as a context manager. core/base/blocks.py says why it is native.
#pragma once

#include <Python.h>

namespace debug_agent {

// Returns a new reference to the type, or null with an exception set.
PyObject* make_block_type();

}  // namespace debug_agent
