// What taps have recorded, from the start of a launch until Python takes it.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "reading.h"

namespace debug_agent {

struct TensorCopy {
  std::unique_ptr<std::uint8_t[]> data;
  std::size_t bytes = 0;
};

// Until Python binds them to sites, a reading's `slot` is its tap and its `layout` its device.
struct LaunchReadings {
  int running = 0;  // devices that have not reached the end of the program
  std::vector<Reading> readings;
  // By tap and device: the replica, then the shard's offset, then its shape.
  std::map<std::pair<std::int32_t, std::int32_t>, std::vector<std::int32_t>> places;
  std::map<std::size_t, TensorCopy> copies;      // by position in `readings`
  std::map<std::size_t, PackedCells> cells;      // likewise
  std::map<std::int32_t, std::int64_t> dropped;  // by tap
};

// XLA's threads only hold its lock to append. Both of its limits cover all open launches.
class Journal {
 public:
  static Journal& instance();

  std::int32_t open(int devices, std::size_t max_readings, std::size_t max_bytes);
  bool reserve(std::size_t bytes);
  void release(std::size_t bytes);
  void add(std::int32_t launch, const Reading& reading, const std::int32_t* place,
           std::size_t place_size, TensorCopy copy, PackedCells cells);
  void finish(std::int32_t launch);
  bool wait(std::int32_t launch, double seconds);
  LaunchReadings take(std::int32_t launch);

 private:
  std::mutex mutex_;
  std::condition_variable finished_;
  std::unordered_map<std::int32_t, LaunchReadings> launches_;
  std::int32_t last_ = 0;
  std::size_t readings_ = 0, max_readings_ = 0, bytes_ = 0, max_bytes_ = 0, last_taken_ = 0;
};

}  // namespace debug_agent
