// The two XLA FFI handlers. They run on XLA's threads, and never touch Python or a file.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Error* DebugAgentRecord(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* DebugAgentFinish(XLA_FFI_CallFrame* frame);
}
