// The kernel's Python binding. _kernel.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "statistics.h"

namespace nb = nanobind;
using namespace debug_agent;

namespace {

// Below this, the scan is over in a few microseconds, while winning the GIL back from another
// thread can take five milliseconds.
constexpr std::size_t kReleaseGilFrom = 1 << 15;

nb::bytes summarize_address(std::uintptr_t address, std::size_t numel, std::size_t dtype,
                            bool checksum, int threads) {
  if (dtype >= std::size(kDtypes)) throw nb::value_error("dtype must be a value of DTYPES");
  if (numel && !address) throw nb::value_error("the tensor has no memory");
  std::optional<nb::gil_scoped_release> released;
  if (numel >= kReleaseGilFrom) released.emplace();
  const Summary summary =
      summarize(reinterpret_cast<const void*>(address), numel, Dtype(dtype), checksum, threads);
  released.reset();
  return nb::bytes(&summary, sizeof summary);
}

}  // namespace

NB_MODULE(_kernel, m) {
  nb::dict dtypes;
  for (std::size_t i = 0; i < std::size(kDtypes); ++i) dtypes[kDtypes[i].name] = i;
  m.attr("DTYPES") = dtypes;
  m.def("summarize", summarize_address);
  m.def("instruction_sets", instruction_sets);
  m.def("use_instruction_set", use_instruction_set);
}
