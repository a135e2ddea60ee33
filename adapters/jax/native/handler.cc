#include "handler.h"

#include <cmath>
#include <cstring>
#include <new>

#include "journal.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace debug_agent {
namespace {

// The words of a gate vector and the bits of a gate, as in ../lower/gate_vectors.py.
enum Word { kLaunch = 0, kDevice = 1, kGates = 3 };
enum Gate { kSummary = 2, kChecksum = 4, kValue = 8, kValueIfNonfinite = 16, kHistogram = 64 };

using GateVector = ffi::Buffer<ffi::S32>;

// A tensor that finds no room is left out; Python counts it as dropped.
TensorCopy copy_of(const ffi::AnyBuffer& tensor) {
  const std::size_t bytes = tensor.size_bytes();
  if (!Journal::instance().reserve(bytes)) return {};
  TensorCopy copy{std::unique_ptr<std::uint8_t[]>(new (std::nothrow) std::uint8_t[bytes]), bytes};
  if (!copy.data) return Journal::instance().release(bytes), TensorCopy{};
  if (bytes) std::memcpy(copy.data.get(), tensor.untyped_data(), bytes);
  return copy;
}

// The result is the gate vector's own buffer: handing it on is what keeps taps in program order.
ffi::Error record(GateVector gate_vector, ffi::AnyBuffer tensor, ffi::Result<GateVector>,
                  std::int32_t tap, std::int32_t dtype, ffi::Span<const std::int32_t> places) {
  const std::int32_t* words = gate_vector.typed_data();
  const std::int32_t gate = words[kGates + tap];
  if (!gate) return ffi::Error::Success();

  const std::int64_t numel = tensor.element_count();
  const Summary unmeasured{numel, 0, 0, 0, NAN, NAN, NAN, NAN, NAN, 0, 0};
  Reading reading{tap, words[kDevice], 0, 0, 0, 0, unix_nanoseconds(), unmeasured};
  PackedCells cells;
  if (gate & kSummary && dtype >= 0) {
    reading.summary = summarize(tensor.untyped_data(), numel, Dtype(dtype), gate & kChecksum,
                                /*threads=*/1, gate & kHistogram ? &cells : nullptr);
  }
  const bool nonfinite = reading.summary.nan || reading.summary.inf;
  const bool wanted = gate & kValue || (gate & kValueIfNonfinite && nonfinite);
  const std::size_t width = 1 + 2 * tensor.dimensions().size();
  const std::int32_t* place = places.begin() + words[kDevice] * width % places.size();
  Journal::instance().add(words[kLaunch], reading, place, width,
                          wanted ? copy_of(tensor) : TensorCopy{}, std::move(cells));
  return ffi::Error::Success();
}

ffi::Error finish(GateVector gate_vector, ffi::Result<GateVector>) {
  const std::int32_t launch = gate_vector.typed_data()[kLaunch];
  if (launch) Journal::instance().finish(launch);
  return ffi::Error::Success();
}

}  // namespace
}  // namespace debug_agent

XLA_FFI_DEFINE_HANDLER_SYMBOL(DebugAgentRecord, debug_agent::record,
                              ffi::Ffi::Bind()
                                  .Arg<debug_agent::GateVector>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<debug_agent::GateVector>()
                                  .Attr<std::int32_t>("tap")
                                  .Attr<std::int32_t>("dtype")
                                  .Attr<ffi::Span<const std::int32_t>>("places"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    DebugAgentFinish, debug_agent::finish,
    ffi::Ffi::Bind().Arg<debug_agent::GateVector>().Ret<debug_agent::GateVector>());
