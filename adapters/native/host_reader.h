// Measures a framework's host tensor straight into a buffer, without linking to the framework.
#pragma once

#include "buffer.h"

namespace debug_agent {

struct DlpackExchange;

struct HostReader {
  HostReader(nb::handle tensor_type, nb::object locate, nb::object threads);

  const DlpackExchange* exchange = nullptr;
  nb::object locate, threads;
  std::int64_t reads = 0;
};

// Runs the kernel, and lets other Python threads run meanwhile if the buffer is large.
Summary summarize_without_gil(const void* data, std::size_t numel, Dtype dtype, bool checksum,
                              int threads, PackedCells* histogram = nullptr);

// The positions of the dense host tensors among `tensors` that hold a NaN or inf.
nb::list nonfinite(HostReader& reader, nb::iterable tensors);

nb::object measure(Buffer& buffer, HostReader& reader, nb::handle tensor, Gate& gate,
                   std::int32_t slot, std::int64_t call, bool unchanged);

}  // namespace debug_agent
