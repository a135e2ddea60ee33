#include "journal.h"

#include <chrono>
#include <limits>

namespace debug_agent {

Journal& Journal::instance() {
  // Never destroyed: XLA's threads may outlive static destructors.
  static Journal* const journal = new Journal;
  return *journal;
}

std::int32_t Journal::open(int devices, std::size_t max_readings, std::size_t max_bytes) {
  const std::lock_guard lock(mutex_);
  max_readings_ = max_readings;
  max_bytes_ = max_bytes;
  last_ = last_ % std::numeric_limits<std::int32_t>::max() + 1;
  launches_[last_].running = devices;
  launches_[last_].readings.reserve(std::min<std::size_t>(last_taken_, 1024));
  return last_;
}

bool Journal::reserve(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes_ + bytes > max_bytes_) return false;
  bytes_ += bytes;
  return true;
}

void Journal::release(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  bytes_ -= bytes;
}

void Journal::add(std::int32_t launch, const Reading& reading, const std::int32_t* place,
                  std::size_t place_size, TensorCopy copy, PackedCells cells) {
  const std::lock_guard lock(mutex_);
  const auto found = launches_.find(launch);
  if (found == launches_.end() || readings_ >= max_readings_) {
    bytes_ -= copy.bytes;
    if (found != launches_.end()) ++found->second.dropped[reading.slot];
    return;
  }
  LaunchReadings& own = found->second;
  own.places.try_emplace({reading.slot, reading.layout}, place, place + place_size);
  if (copy.data) own.copies[own.readings.size()] = std::move(copy);
  if (!cells.empty()) own.cells[own.readings.size()] = std::move(cells);
  own.readings.push_back(reading);
  ++readings_;
}

void Journal::finish(std::int32_t launch) {
  const std::lock_guard lock(mutex_);
  const auto found = launches_.find(launch);
  if (found != launches_.end() && --found->second.running == 0) finished_.notify_all();
}

bool Journal::wait(std::int32_t launch, double seconds) {
  std::unique_lock lock(mutex_);
  return finished_.wait_for(lock, std::chrono::duration<double>(seconds), [&] {
    const auto found = launches_.find(launch);
    return found == launches_.end() || found->second.running <= 0;
  });
}

LaunchReadings Journal::take(std::int32_t launch) {
  const std::lock_guard lock(mutex_);
  auto node = launches_.extract(launch);
  if (!node) return {};
  readings_ -= last_taken_ = node.mapped().readings.size();
  for (const auto& [position, copy] : node.mapped().copies) bytes_ -= copy.bytes;
  return std::move(node.mapped());
}

}  // namespace debug_agent
