// The handlers' Python binding. _handler.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "handler.h"
#include "journal.h"

namespace nb = nanobind;
using namespace debug_agent;

namespace {

nb::tuple take(std::int32_t number) {
  LaunchReadings launch = Journal::instance().take(number);
  nb::dict copies;
  for (auto& [position, copy] : launch.copies) {
    std::uint8_t* data = copy.data.release();
    nb::capsule owner(data, [](void* held) noexcept { delete[] static_cast<std::uint8_t*>(held); });
    copies[nb::int_(position)] = nb::ndarray<nb::numpy, std::uint8_t>(data, {copy.bytes}, owner);
  }
  nb::dict cells;
  for (const auto& [position, words] : launch.cells) {
    cells[nb::int_(position)] = nb::bytes(words.data(), words.size() * sizeof words[0]);
  }
  const nb::bytearray rows(launch.readings.data(), launch.readings.size() * sizeof(Reading));
  return nb::make_tuple(rows, launch.places, copies, launch.dropped, cells);
}

}  // namespace

NB_MODULE(_handler, m) {
  m.attr("RECORD") = nb::capsule(reinterpret_cast<void*>(DebugAgentRecord));
  m.attr("FINISH") = nb::capsule(reinterpret_cast<void*>(DebugAgentFinish));
  m.def("open", [](int devices, std::size_t max_readings, std::size_t max_bytes) {
    return Journal::instance().open(devices, max_readings, max_bytes);
  });
  m.def(
      "wait",
      [](std::int32_t launch, double seconds) { return Journal::instance().wait(launch, seconds); },
      nb::call_guard<nb::gil_scoped_release>());
  m.def("take", take);
}
