#include "buffer.h"

#include <cmath>

namespace debug_agent {

std::int64_t increment(nb::dict counts, nb::handle key, std::int64_t amount) {
  const std::int64_t before = nb::cast<std::int64_t>(counts.get(key, nb::int_(0)));
  counts[key] = before + amount;
  return before;
}

bool Limits::passed_by(const Reading& reading) const {
  double value = 0;
  for (const auto& [offset, is_double] : fields) {
    const char* field = reinterpret_cast<const char*>(&reading.summary) + offset;
    const double figure = is_double ? *reinterpret_cast<const double*>(field)
                                    : *reinterpret_cast<const std::int64_t*>(field);
    value = fields.size() == 1 ? figure : std::max(value, std::abs(figure));
  }
  const std::size_t row = std::min<std::size_t>(reading.slot, bounds.shape(0) - 1);
  return value < bounds(row, 0) || value > bounds(row, 1);
}

Gate::Gate(std::uint32_t bits, nb::tuple probes, nb::tuple owners)
    : bits(bits), probes(probes), limit_owners(owners) {
  for (nb::handle probe : probes) tallies.push_back(nb::cast<Tally*>(probe));
  for (nb::handle owner : owners) limits.push_back(nb::cast<Limits*>(owner));
}

bool Gate::alarms_at(const Reading& reading) const {
  for (const Limits* own : limits) {
    if (own->passed_by(reading)) return true;
  }
  return false;
}

Buffer::Buffer(nb::object owner) : recording_owner(owner), recording(nb::cast<Recording&>(owner)) {}

void Buffer::count(const Gate& gate, std::int32_t slot) {
  for (Tally* tally : gate.tallies) {
    ++tally->fired;
    tally->seen |= !ended;
    tally->last_slot = slot;
  }
}

void Buffer::add(Gate& gate, Reading reading, bool alarm) {
  reading.stored = bool(gate.bits & Gate::kStore);
  if (reading.stored) {
    const bool accepted = enqueue(reading);
    for (Tally* tally : gate.tallies) {
      tally->bytes += accepted * sizeof(Summary);
      tally->dropped += !accepted;
      if (!accepted) tally->skip_reason = recording.queue_full;
    }
  }
  if (gate.bits & Gate::kJudge) {
    const auto [known, is_new] = gate_numbers_.try_emplace(&gate, gates.size());
    if (is_new) gates.append(nb::find(gate));
    reading.gate = known->second;
    alarmed |= alarm;
    append(unjudged, reading, recording.unjudged, recording.usual_unjudged);
  }
}

bool Buffer::enqueue(const Reading& reading) {
  if (!recording.room.take(recording.row_bytes)) return ++recording.refused, false;
  ++recording.queued;
  append(unsent, reading, recording.unsent, recording.usual_unsent);
  return true;
}

// With its first row, the buffer joins the list that the rows' reader goes through.
void Buffer::append(std::vector<Reading>& rows, const Reading& reading, nb::handle list,
                    std::size_t room) {
  const bool first = rows.empty();
  if (first) rows.reserve(room);
  rows.push_back(reading);
  if (first) list.attr("append")(nb::find(*this));
}

std::int32_t Buffer::layout_of(Dtype dtype, const std::int64_t* shape, int rank) {
  static thread_local std::vector<std::int64_t> key;
  key.assign(shape, shape + rank);
  key.push_back(std::int64_t(dtype));
  if (const auto known = layout_numbers_.find(key); known != layout_numbers_.end()) {
    return known->second;
  }
  // Making Python objects can run the garbage collector, and so other threads: number it last.
  const std::vector<std::int64_t> own = key;
  nb::list sizes;
  for (int axis = 0; axis < rank; ++axis) sizes.append(own[axis]);
  const nb::tuple layout = nb::make_tuple(kDtypes[int(dtype)].name, nb::tuple(sizes), nb::none());
  layouts.append(layout);
  return layout_numbers_[own] = layouts.size() - 1;
}

}  // namespace debug_agent
