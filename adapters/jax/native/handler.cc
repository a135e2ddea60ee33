#include "handler.h"

#include <chrono>
#include <cstring>
#include <new>

#include "journal.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace debug_agent {
namespace {

// The words of a ticket and the bits of a gate, as in ../tickets.py.
enum Word { kLaunch = 0, kDevice = 1, kGates = 3 };
enum Gate { kSummary = 2, kChecksum = 4, kValue = 8, kValueIfNonfinite = 16 };

using Ticket = ffi::Buffer<ffi::S32>;

// A tensor that finds no room is left out; Python counts it as dropped.
void copy(const ffi::AnyBuffer& tensor, Reading& reading) {
  const std::size_t bytes = tensor.size_bytes();
  if (!Journal::instance().reserve(bytes)) return;
  reading.value.reset(new (std::nothrow) std::uint8_t[bytes]);
  if (!reading.value) return Journal::instance().release(bytes);
  reading.value_bytes = bytes;
  if (bytes) std::memcpy(reading.value.get(), tensor.untyped_data(), bytes);
}

// The result is the ticket's own buffer: handing it on is what keeps taps in program order.
ffi::Error record(Ticket ticket, ffi::AnyBuffer tensor, ffi::Result<Ticket>, std::int32_t tap,
                  std::int32_t dtype, ffi::Span<const std::int32_t> places) {
  const std::int32_t* words = ticket.typed_data();
  const std::int32_t gate = words[kGates + tap];
  if (!gate) return ffi::Error::Success();

  Reading reading;
  reading.device = words[kDevice];
  reading.tap = tap;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  reading.time_ns = std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
  const std::size_t width = 1 + 2 * tensor.dimensions().size();
  const std::int32_t* place = places.begin() + reading.device * width % places.size();
  reading.place.assign(place, place + width);
  if (gate & kSummary && dtype >= 0) {
    reading.summary = summarize(tensor.untyped_data(), tensor.element_count(), Dtype(dtype),
                                gate & kChecksum, /*threads=*/1);
  }
  const bool nonfinite = reading.summary && (reading.summary->nan || reading.summary->inf);
  if (gate & kValue || (gate & kValueIfNonfinite && nonfinite)) copy(tensor, reading);
  Journal::instance().add(words[kLaunch], std::move(reading));
  return ffi::Error::Success();
}

ffi::Error finish(Ticket ticket, ffi::Result<Ticket>) {
  if (const std::int32_t launch = ticket.typed_data()[kLaunch]) Journal::instance().finish(launch);
  return ffi::Error::Success();
}

}  // namespace
}  // namespace debug_agent

XLA_FFI_DEFINE_HANDLER_SYMBOL(DebugAgentRecord, debug_agent::record,
                              ffi::Ffi::Bind()
                                  .Arg<debug_agent::Ticket>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<debug_agent::Ticket>()
                                  .Attr<std::int32_t>("tap")
                                  .Attr<std::int32_t>("dtype")
                                  .Attr<ffi::Span<const std::int32_t>>("places"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    DebugAgentFinish, debug_agent::finish,
    ffi::Ffi::Bind().Arg<debug_agent::Ticket>().Ret<debug_agent::Ticket>());
