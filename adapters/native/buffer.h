// The buffer of one step's readings, and the gates that say what goes into it. _kernel.pyi
// documents each member. Only a thread that holds the GIL touches these, so they have no lock.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <map>
#include <unordered_map>
#include <vector>

#include "reading.h"

namespace debug_agent {

namespace nb = nanobind;

std::int64_t increment(nb::dict counts, nb::handle key, std::int64_t amount);

struct Budget {
  std::int64_t limit = 0, used = 0;

  bool take(std::int64_t size) { return used + size <= limit && (used += size, true); }
};

struct Tally {
  std::int64_t fired = 0, dropped = 0, bytes = 0;
  std::int32_t last_slot = -1;
  bool seen = false;
  nb::str skip_reason{""};
};

struct Limits {
  std::vector<std::pair<std::size_t, bool>> fields;  // offset in a Summary; whether it is a double
  nb::ndarray<const double, nb::shape<-1, 2>, nb::c_contig> bounds;

  bool passed_by(const Reading& reading) const;
};

struct Gate {
  enum : std::uint32_t {
    kSummary = 1,
    kChecksum = 2,
    kStore = 4,
    kJudge = 8,
    kNeedsPython = 16,
    kPythonOnAlarm = 32,
  };

  Gate(std::uint32_t bits, nb::tuple probes, nb::tuple limits);
  bool alarms_at(const Reading& reading) const;

  std::uint32_t bits;
  nb::tuple probes, limit_owners;  // keep alive what the next two point to
  std::vector<Tally*> tallies;
  std::vector<const Limits*> limits;
};

struct Recording {
  std::int64_t row_bytes;
  nb::str queue_full;
  nb::object unsent, unjudged;
  Budget room;
  std::int64_t next_seq = 0, queued = 0, refused = 0;
  std::size_t usual_unsent = 0, usual_unjudged = 0;  // what a new buffer allocates in advance
};

class Buffer {
 public:
  explicit Buffer(nb::object recording);

  void count(const Gate& gate, std::int32_t slot);
  void add(Gate& gate, Reading reading, bool alarm);
  bool enqueue(const Reading& reading);
  std::int32_t layout_of(Dtype dtype, const std::int64_t* shape, int rank);
  bool is_full() const { return unjudged.size() >= 100'000 || layouts.size() >= 4096; }

  nb::object recording_owner;
  Recording& recording;
  std::vector<Reading> unsent, unjudged;
  nb::list layouts, gates;
  bool ended = false, alarmed = false;

 private:
  void append(std::vector<Reading>& rows, const Reading& reading, nb::handle list,
              std::size_t room);

  std::map<std::vector<std::int64_t>, std::int32_t> layout_numbers_;
  std::unordered_map<const Gate*, std::int32_t> gate_numbers_;
};

}  // namespace debug_agent
