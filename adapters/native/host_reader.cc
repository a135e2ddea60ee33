#include "host_reader.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>

namespace debug_agent {

// The start of DLPack's `DLPackExchangeAPI`, version 1.
struct DlpackExchange {
  std::uint32_t major, minor;
  void *older_version, *allocate, *export_owned, *import_owned;
  int (*view)(PyObject* tensor, nb::dlpack::dltensor* out);
};

namespace {

// Below this, the scan is over in a few microseconds, while winning the GIL back from another
// thread can take five milliseconds.
constexpr std::size_t kLarge = 1 << 15;

// A tensor whose memory was freed, as FSDP does, has its offset for an address. Few real addresses
// are this low, so those that are get a second look by `locate`.
constexpr std::uintptr_t kSurelyMemory = std::uintptr_t(1) << 40;

struct Dense {
  const void* data;
  Dtype dtype;
  std::vector<std::int64_t> shape;
  std::size_t numel;
};

std::optional<Dtype> dtype_of(nb::dlpack::dtype type) {
  for (std::size_t i = 0; type.lanes == 1 && i < std::size(kDtypes); ++i) {
    if (kDtypes[i].dlpack_code == type.code && kDtypes[i].size * 8 == type.bits) return Dtype(i);
  }
  return {};
}

// Whether the elements fill one block of memory. Only a checksum needs them `in_order`.
bool is_dense(const nb::dlpack::dltensor& view, bool in_order) {
  for (int axis = 0; view.strides && axis < view.ndim; ++axis) {
    std::int64_t inner = 1;
    for (int other = 0; other < view.ndim; ++other) {
      const bool tied = in_order || view.strides[other] == view.strides[axis];
      if (tied ? other > axis : view.strides[other] < view.strides[axis])
        inner *= view.shape[other];
    }
    if (view.shape[axis] > 1 && view.strides[axis] != inner) return false;
  }
  return true;
}

bool find_memory(const HostReader& reader, nb::handle tensor, bool in_order, Dense& out) {
  nb::dlpack::dltensor view;
  if (reader.exchange) {
    if (reader.exchange->view(tensor.ptr(), &view)) return PyErr_Clear(), false;
    const auto dtype = dtype_of(view.dtype);
    const bool on_host = view.device.device_type == nb::device::cpu::value;
    if (!on_host || !dtype || !is_dense(view, in_order)) return false;
    out.data = static_cast<const char*>(view.data) + view.byte_offset;
    out.dtype = *dtype;
    out.shape.assign(view.shape, view.shape + view.ndim);
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) < kSurelyMemory) {
    const nb::object found = reader.locate(tensor, in_order);
    if (found.is_none()) return false;
    const auto [address, dtype, shape] =
        nb::cast<std::tuple<std::uintptr_t, int, std::vector<std::int64_t>>>(found);
    out = {reinterpret_cast<const void*>(address), Dtype(dtype), shape, 0};
  }
  out.numel = 1;
  for (const std::int64_t size : out.shape) out.numel *= size;
  return true;
}

// Whether no word has all the bits of `exponent` set. It is far less work than a summary.
template <class Word>
bool has_finite_words(const Dense& dense, Word exponent) {
  const Word* words = static_cast<const Word*>(dense.data);
  Word bad = 0;
  for (std::size_t i = 0; i < dense.numel; ++i) bad |= (words[i] & exponent) == exponent;
  return !bad;
}

bool is_finite(const Dense& dense) {
  if (dense.dtype == Dtype::f32) return has_finite_words<std::uint32_t>(dense, 0x7f800000);
  if (dense.dtype == Dtype::bf16) return has_finite_words<std::uint16_t>(dense, 0x7f80);
  const Summary summary = summarize_without_gil(dense.data, dense.numel, dense.dtype, false, 1);
  return !summary.nan && !summary.inf;
}

}  // namespace

HostReader::HostReader(nb::handle tensor_type, nb::object locate, nb::object threads)
    : locate(locate), threads(threads) {
  constexpr char kName[] = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
  const auto* offered = static_cast<DlpackExchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  if (offered->major == 1 && offered->view) exchange = offered;
}

Summary summarize_without_gil(const void* data, std::size_t numel, Dtype dtype, bool checksum,
                              int threads, PackedCells* histogram) {
  std::optional<nb::gil_scoped_release> released;
  if (numel >= kLarge) released.emplace();
  return summarize(data, numel, dtype, checksum, threads, histogram);
}

nb::list nonfinite(HostReader& reader, nb::iterable tensors) {
  nb::list found;
  Dense dense;
  std::size_t position = 0;
  for (nb::handle tensor : tensors) {
    if (!tensor.is_none() && find_memory(reader, tensor, false, dense) &&
        dense.dtype < kFirstInteger && !is_finite(dense))
      found.append(position);
    ++position;
  }
  return found;
}

nb::object measure(Buffer& buffer, HostReader& reader, nb::handle tensor, Gate& gate,
                   std::int32_t slot, std::int64_t call, bool unchanged) {
  static thread_local struct {
    PyObject* tensor = nullptr;  // only compared, never followed
    Summary summary;
  } previous;
  const bool checksum = gate.bits & Gate::kChecksum;
  const bool reusable = unchanged && previous.tensor == tensor.ptr() &&
                        (!checksum || previous.summary.flags & Summary::kHasChecksum);
  previous.tensor = nullptr;
  if (gate.bits & Gate::kNeedsPython || buffer.is_full()) return nb::none();
  if (!(gate.bits & Gate::kSummary)) return buffer.count(gate, slot), nb::bool_(true);

  Dense dense;
  Reading reading{slot, 0, 0, 0, call, 0, unix_nanoseconds(), previous.summary};
  if (!find_memory(reader, tensor, checksum, dense)) return nb::none();
  if (!reusable) {
    const int threads = dense.numel < kLarge ? 1 : nb::cast<int>(reader.threads());
    reading.summary =
        summarize_without_gil(dense.data, dense.numel, dense.dtype, checksum, threads);
    ++reader.reads;
  }
  previous = {tensor.ptr(), reading.summary};
  if (!checksum) reading.summary.checksum = 0, reading.summary.flags = Summary::kMeasured;

  const bool alarm = gate.alarms_at(reading);
  if (alarm && gate.bits & Gate::kPythonOnAlarm)
    return nb::bytes(&reading.summary, sizeof(Summary));
  reading.seq = buffer.recording.next_seq++;
  reading.layout = buffer.layout_of(dense.dtype, dense.shape.data(), dense.shape.size());
  buffer.count(gate, slot);
  buffer.add(gate, reading, alarm);
  return nb::bool_(true);
}

}  // namespace debug_agent
