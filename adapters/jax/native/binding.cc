// The handlers' Python binding. _handler.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "handler.h"
#include "journal.h"

namespace nb = nanobind;
using namespace debug_agent;

namespace {

nb::object summary_of(const Reading& reading) {
  if (!reading.summary) return nb::none();
  return nb::bytes(&*reading.summary, sizeof(Summary));
}

nb::object value_of(Reading& reading) {
  if (!reading.value) return nb::none();
  std::uint8_t* data = reading.value.release();
  nb::capsule owner(data, [](void* held) noexcept { delete[] static_cast<std::uint8_t*>(held); });
  return nb::cast(nb::ndarray<nb::numpy, std::uint8_t>(data, {reading.value_bytes}, owner));
}

nb::tuple take(std::int32_t number) {
  Launch launch = Journal::instance().take(number);
  nb::list readings;
  for (Reading& r : launch.readings) {
    readings.append(
        nb::make_tuple(r.device, r.tap, r.time_ns, r.place, summary_of(r), value_of(r)));
  }
  return nb::make_tuple(readings, launch.dropped);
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
