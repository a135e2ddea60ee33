// The Python binding of the kernel and the buffer. _kernel.pyi documents it.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "block.h"
#include "host_reader.h"

using namespace debug_agent;

namespace {

using Rows = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig>;

nb::bytes summarize_address(std::uintptr_t address, std::size_t numel, std::size_t dtype,
                            bool checksum, int threads, bool histogram) {
  if (dtype >= std::size(kDtypes)) throw nb::value_error("dtype must be a value of DTYPES");
  if (numel && !address) throw nb::value_error("the tensor has no memory");
  PackedCells words;
  const Summary summary =
      summarize_without_gil(reinterpret_cast<const void*>(address), numel, Dtype(dtype), checksum,
                            threads, histogram ? &words : nullptr);
  if (words.empty()) return nb::bytes(&summary, sizeof summary);
  words.insert(words.begin(), sizeof summary / sizeof words[0], 0);
  std::memcpy(words.data(), &summary, sizeof summary);
  return nb::bytes(words.data(), words.size() * sizeof words[0]);
}

nb::bytes take(std::vector<Reading>& rows, std::size_t& usual) {
  const std::vector<Reading> taken = std::exchange(rows, {});
  // The largest recent count, since a step's rows may be taken in several parts.
  usual = std::max(taken.size(), usual - usual / 8);
  return nb::bytes(taken.data(), taken.size() * sizeof(Reading));
}

template <class Use>
void each_reading(const Rows& rows, Use use) {
  for (std::size_t at = 0; at + sizeof(Reading) <= rows.size(); at += sizeof(Reading)) {
    Reading reading;
    std::memcpy(&reading, rows.data() + at, sizeof reading);
    use(reading);
  }
}

Reading with_summary(Reading reading, nb::bytes packed) {
  if (packed.size() != sizeof(Summary)) throw nb::value_error("that is no packed Summary");
  std::memcpy(&reading.summary, packed.data(), sizeof(Summary));
  return reading;
}

void add(Buffer& buffer, Gate& gate, std::int32_t slot, std::int32_t layout, std::int64_t call,
         std::int64_t seq, std::int64_t time, nb::bytes summary) {
  const Reading reading = with_summary({slot, layout, 0, 0, call, seq, time, {}}, summary);
  buffer.add(gate, reading, gate.alarms_at(reading));
}

void extend(Buffer& buffer, Rows rows, const std::vector<Gate*>& gates) {
  each_reading(rows, [&](const Reading& reading) {
    if (Gate* gate = gates.at(reading.gate)) {
      buffer.count(*gate, reading.slot);
      buffer.add(*gate, reading, gate->alarms_at(reading));
    }
  });
}

}  // namespace

NB_MODULE(_kernel, m) {
  nb::set_leak_warnings(false);  // daemon threads hold our objects until the process is gone
  nb::dict dtypes;
  for (std::size_t i = 0; i < std::size(kDtypes); ++i) dtypes[kDtypes[i].name] = i;
  m.attr("DTYPES") = dtypes;
  m.def("summarize", summarize_address, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
        nb::arg("histogram") = false);
  m.def("instruction_sets", instruction_sets);
  m.def("use_instruction_set", use_instruction_set);
  m.def("increment", increment);
  const nb::object block = nb::steal(make_block_type());
  if (!block.is_valid()) throw nb::python_error();
  m.attr("Block") = block;

  nb::class_<Budget>(m, "Budget")
      .def(nb::init<>())
      .def_rw("limit", &Budget::limit)
      .def_ro("used", &Budget::used)
      .def("take", &Budget::take)
      .def("give_back", [](Budget& budget, std::int64_t size) { budget.used -= size; });
  nb::class_<Tally>(m, "Tally")
      .def(nb::init<>())
      .def_rw("fired", &Tally::fired)
      .def_rw("dropped", &Tally::dropped)
      .def_rw("bytes", &Tally::bytes)
      .def_rw("seen", &Tally::seen)
      .def_rw("skip_reason", &Tally::skip_reason)
      .def_ro("last_slot", &Tally::last_slot);
  nb::class_<Limits>(m, "Limits")
      .def(nb::init<decltype(Limits::fields), decltype(Limits::bounds)>())
      .def("set_bounds", [](Limits& own, decltype(Limits::bounds) bounds) { own.bounds = bounds; });
  nb::class_<Gate>(m, "Gate")
      .def(nb::init<std::uint32_t, nb::tuple, nb::tuple>())
      .def_ro("probes", &Gate::probes)
      .def("alarms_at", [](const Gate& gate, std::int32_t slot, nb::bytes summary) {
        return gate.alarms_at(with_summary({slot}, summary));
      });
  nb::class_<Recording>(m, "Recording")
      .def(nb::init<std::int64_t, nb::str, nb::object, nb::object>())
      .def_ro("room", &Recording::room)
      .def_ro("queued", &Recording::queued)
      .def_ro("refused", &Recording::refused)
      .def_rw("unsent", &Recording::unsent)
      .def_rw("unjudged", &Recording::unjudged)
      .def("take_seq", [](Recording& own, std::int64_t n) { return (own.next_seq += n) - n; });
  nb::class_<HostReader>(m, "HostReader")
      .def(nb::init<nb::handle, nb::object, nb::object>())
      .def("nonfinite", nonfinite)
      .def_ro("reads", &HostReader::reads);
  nb::class_<Buffer>(m, "Buffer")
      .def(nb::init<nb::object>())
      .def_ro("layouts", &Buffer::layouts)
      .def_ro("gates", &Buffer::gates)
      .def_rw("ended", &Buffer::ended)
      .def_ro("alarmed", &Buffer::alarmed)
      .def_prop_ro("is_full", &Buffer::is_full)
      .def("measure", measure)
      .def("count", &Buffer::count)
      .def("add", add)
      .def("extend", extend)
      .def("add_layout",
           [](Buffer& own, nb::tuple layout) {
             return own.layouts.append(layout), own.layouts.size() - 1;
           })
      .def("enqueue",
           [](Buffer& own, Rows rows) {
             std::size_t refused = 0;
             each_reading(rows, [&](const Reading& reading) { refused += !own.enqueue(reading); });
             return refused;
           })
      .def("take_unsent", [](Buffer& own) { return take(own.unsent, own.recording.usual_unsent); })
      .def("take_unjudged",
           [](Buffer& own) { return take(own.unjudged, own.recording.usual_unjudged); });
}
