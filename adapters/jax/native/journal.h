// What taps have recorded, from the start of a launch until Python takes it.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "statistics.h"

namespace debug_agent {

struct Reading {
  std::int32_t device, tap;
  std::int64_t time_ns;
  std::vector<std::int32_t> place;  // the replica, then the shard's offset, then its shape
  std::optional<Summary> summary;
  std::unique_ptr<std::uint8_t[]> value;
  std::size_t value_bytes = 0;
};

struct Launch {
  int running = 0;  // devices that have not reached the end of the program
  std::vector<Reading> readings;
  std::map<std::int32_t, std::int64_t> dropped;  // by tap
};

// XLA's threads only hold its lock to append. Both of its limits cover all open launches.
class Journal {
 public:
  static Journal& instance();

  std::int32_t open(int devices, std::size_t max_readings, std::size_t max_bytes);
  bool reserve(std::size_t bytes);
  void release(std::size_t bytes);
  void add(std::int32_t launch, Reading reading);
  void finish(std::int32_t launch);
  bool wait(std::int32_t launch, double seconds);
  Launch take(std::int32_t launch);

 private:
  std::mutex mutex_;
  std::condition_variable finished_;
  std::unordered_map<std::int32_t, Launch> launches_;
  std::int32_t last_ = 0;
  std::size_t readings_ = 0, max_readings_ = 0, bytes_ = 0, max_bytes_ = 0;
};

}  // namespace debug_agent
