#include "visits.h"

#include <algorithm>

namespace debug_agent {
namespace {

// How many of a site's latest calls keep their inputs for the backward pass.
constexpr std::int64_t kMaxCallsKept = 256;

nb::handle name_of(Kind kind) {
  static const nb::handle names[] = {NAME(input), NAME(input_grad), NAME(output), NAME(grad)};
  return names[kind];
}

nb::handle usual_path(Kind kind) { return kind <= kInputGrad ? NAME(0) : NAME(); }

template <class Use>
void each_leaf(nb::handle leaves, Use use) {
  for (nb::handle leaf : leaves) use(nb::object(leaf[0]), nb::object(leaf[1]));
}

}  // namespace

Request::Request(nb::object request) : object(request) {
  if (request.is_none()) return;
  gate = nb::cast<Gate*>(request.attr(NAME(gate)));
  only_context = is_true(request.attr(NAME(only_context)));
  judged = gate->bits & Gate::kJudge;
  hold_bytes = nb::cast<std::int64_t>(request.attr(NAME(hold_bytes)));
}

std::int32_t Visit::slot(Kind kind, nb::handle path) const {
  const bool backward = kind == kInputGrad || kind == kGrad;
  const bool usual = path.is(usual_path(kind)) && (backward || !recomputes);
  if (usual && slots->usual[kind] >= 0) return slots->usual[kind];
  const nb::tuple key = nb::make_tuple(name_of(kind), path, backward ? NAME(backward) : phase());
  const auto slot = nb::cast<std::int32_t>(slots->site.attr(NAME(slots))[key]);
  if (usual) slots->usual[kind] = slot;
  return slot;
}

Visits::Visits(nb::object fallbacks, nb::object torch, nb::object reader, nb::object recorder)
    : fallbacks(fallbacks),
      reader_owner_(reader),
      recorder_(recorder),
      tensor_type_(torch.attr("Tensor")),
      parameter_type_(torch.attr("Parameter")),
      hook_gradient_(torch.attr("hook_gradient")),
      graph_task_(torch.attr("graph_task")),
      tracing_state_(torch.attr("tracing_state")),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      saved_tensor_hooks_(torch.attr("saved_tensor_hooks")),
      is_transformed_(torch.attr("is_transformed")),
      reader_(reader.is_none() ? nullptr : nb::cast<HostReader*>(reader)) {}

Visit Visits::begin(const std::shared_ptr<SiteSlots>& slots) {
  Visit visit{slots};
  const nb::object asked = slots->site.attr(NAME(coverage)).attr(NAME(request));
  if (asked.is_none() || closed) return visit;
  if (const auto known = requests_.find(asked.ptr()); known != requests_.end()) {
    visit.requests = known->second.second;
  } else {
    const auto requests = std::make_shared<Requests>();
    const nb::object get = asked.attr(NAME(tensors)).attr(NAME(get));
    for (Kind kind : {kInput, kInputGrad, kOutput, kGrad})
      (*requests)[kind] = Request(get(name_of(kind)));
    if (requests_.size() >= 1024) std::exchange(requests_, {});  // those of earlier plans
    requests_[asked.ptr()] = {asked, visit.requests = requests};
  }
  visit.readings = current_readings();
  visit.recomputes = nb::cast<std::int64_t>(graph_task_()) != -1;
  if (visit.recomputes) {
    const nb::object call = fallbacks.attr(NAME(repeated_call))(slots->site, visit.readings);
    visit.call = nb::cast<std::int64_t>(call);
    return visit;
  }
  const nb::object calls = visit.readings.attr(NAME(ref)).attr(NAME(calls));
  visit.call = increment(nb::borrow<nb::dict>(calls), slots->name, 1);
  if (!is_true(is_grad_enabled_()) || !saved_tensor_hooks_(true).is_none()) {
    fallbacks.attr(NAME(may_be_repeated))(slots->site, visit.call);
  }
  return visit;
}

bool Visits::is_plain(nb::handle tensor) const {
  const nb::handle type = tensor.type();
  return (type.is(tensor_type_) || type.is(parameter_type_)) && !is_true(is_transformed_(tensor));
}

bool Visits::record(const Request& request, nb::handle site, std::int32_t slot, std::int64_t call,
                    nb::handle tensor, bool unchanged, nb::handle readings, nb::handle extras) {
  nb::object summary = nb::none();
  const bool on_host = reader_ && is_plain(tensor) && is_true(tensor.attr(NAME(is_cpu))) &&
                       !is_true(tensor.attr(NAME(is_neg))());
  unchanged &= std::exchange(last_on_host_, on_host) == on_host;
  if (on_host) {
    Buffer& buffer = nb::cast<Buffer&>(readings);
    summary = measure(buffer, *reader_, tensor, *request.gate, slot, call, unchanged);
    if (is_true(summary)) return true;
  }
  return is_true(fallbacks.attr(NAME(record))(request.object, site, slot, call, tensor, readings,
                                              extras, summary, unchanged));
}

bool Visits::inputs(Visit& visit, nb::handle args, nb::handle kwargs, bool unchanged) {
  const Request& request = (*visit.requests)[kInput];
  if (!request.gate) return false;
  // An input that only explains a fault is read at the visit's end, and only if there may be one.
  const bool defers = request.only_context && request.judged;
  const auto given = defers || request.hold_bytes ? std::make_shared<CallInputs>() : nullptr;
  bool measured = false;
  const auto use = [&](nb::handle path, nb::handle tensor) {
    bool unread = false;
    if (given) {
      // An inference tensor has no version, by which a write before the visit's end would show.
      const bool versioned = !is_true(tensor.attr(NAME(is_inference))());
      const auto version = versioned ? nb::cast<std::int64_t>(tensor.attr(NAME(_version))) : 0;
      const std::int64_t seq = nb::cast<Buffer&>(visit.readings).recording.next_seq++;
      const bool on_device = !reader_ || !is_true(tensor.attr(NAME(is_cpu)));
      unread = defers && versioned &&
               (!on_device || is_true(fallbacks.attr(NAME(has_kernel))(tensor)));
      given->inputs.push_back({nb::borrow(path), nb::borrow(tensor), version, seq,
                               unix_nanoseconds(), unread, on_device});
    }
    if (!unread) {
      unchanged = measured = record(request, visit.slots->site, visit.slot(kInput, path),
                                    visit.call, tensor, unchanged, visit.readings, nb::tuple());
    }
    gradient(visit, kInputGrad, path, tensor);
  };
  if (nb::len(args) == 1 && !nb::len(kwargs) && nb::object(args[0]).type().is(tensor_type_)) {
    use(usual_path(kInput), nb::object(args[0]));
  } else {
    each_leaf(fallbacks.attr(NAME(arguments))(args, kwargs), use);
  }
  if (given) {
    const auto replaced = std::exchange(inputs_[{visit.slots->site.ptr(), visit.call}], given);
    if (replaced) referenced_bytes_ -= replaced->bytes;
  }
  return measured;
}

bool Visits::outputs(Visit& visit, nb::handle value, nb::handle extras, bool unchanged) {
  const Requests& requests = *visit.requests;
  bool measured = false;
  const auto use = [&](nb::handle path, nb::handle tensor) {
    if (requests[kOutput].gate) {
      unchanged = measured = record(requests[kOutput], visit.slots->site, visit.slot(kOutput, path),
                                    visit.call, tensor, unchanged, visit.readings, extras);
    }
    gradient(visit, kGrad, path, tensor);
  };
  if (value.type().is(tensor_type_)) {
    use(usual_path(kOutput), value);
  } else if (requests[kOutput].gate || requests[kGrad].gate) {
    each_leaf(fallbacks.attr(NAME(tensors_in))(value), use);
  }
  if (const auto given = find_inputs(visit.slots->site, visit.call)) {
    read_inputs_late(visit, *given);
    keep_inputs(visit, *given, is_true(is_grad_enabled_()) ? requests[kInput].hold_bytes : 0);
  }
  return measured;
}

std::shared_ptr<CallInputs> Visits::find_inputs(nb::handle site, std::int64_t call) const {
  const auto entry = inputs_.find({site.ptr(), call});
  return entry == inputs_.end() ? nullptr : entry->second;
}

void Visits::read_inputs_late(const Visit& visit, const CallInputs& given) {
  const bool suspects = is_true(fallbacks.attr(NAME(tensors)).attr(NAME(measure_inputs)));
  for (const Input& input : given.inputs) {
    // Only a device's kernel knows whether that device has found a bad tensor.
    if (!input.unread || !(suspects || input.on_device)) continue;
    fallbacks.attr(NAME(record_late))(
        (*visit.requests)[kInput].object, visit.slots->site, visit.slot(kInput, input.path),
        visit.call, visit.readings,
        nb::make_tuple(input.path, input.tensor, input.version, input.seq, input.time));
  }
}

// Keeps a returned call's inputs for its backward pass, if all that are kept fit into `room`.
void Visits::keep_inputs(const Visit& visit, const CallInputs& given, std::int64_t room) {
  const auto kept = std::make_shared<CallInputs>();
  for (Input input : given.inputs) {
    if (!room || !is_plain(input.tensor)) continue;
    kept->bytes += nb::cast<std::int64_t>(input.tensor.attr(NAME(numel))()) *
                   nb::cast<std::int64_t>(input.tensor.attr(NAME(itemsize)));
    input.tensor = input.tensor.attr(NAME(detach))();  // or it would keep its graph alive
    input.unread = false;
    kept->inputs.push_back(std::move(input));
  }
  // Freeing a tensor lets other threads run, so the nodes are only freed once the map is in order.
  PyObject* const site = visit.slots->site.ptr();
  const auto own = inputs_.extract({site, visit.call});
  const auto oldest = inputs_.extract({site, visit.call - kMaxCallsKept});
  referenced_bytes_ -= (own ? own.mapped()->bytes : 0) + (oldest ? oldest.mapped()->bytes : 0);
  if (kept->inputs.empty() || referenced_bytes_ + kept->bytes > room) return;
  referenced_bytes_ += kept->bytes;
  inputs_[{site, visit.call}] = kept;
}

nb::list Visits::inputs_of(nb::handle site, std::int64_t call) const {
  nb::list found;
  const auto own = find_inputs(site, call);
  if (!own) return found;
  for (const Input& input : own->inputs) {
    found.append(nb::make_tuple(input.path, input.tensor, input.version, input.seq, input.time));
  }
  return found;
}

void Visits::end_step() {
  referenced_bytes_ = 0;
  std::exchange(inputs_, {});
  std::exchange(last_hook, {});
}

ModuleVisits::ModuleVisits(nb::object owner, nb::object site, nb::object module)
    : visits_owner(owner),
      module(module),
      visits(nb::cast<Visits&>(owner)),
      slots(std::make_shared<SiteSlots>(site)) {}

// Whether nothing but the chain's `forward` has run since the last tensor was read.
bool ModuleVisits::follows_last_hook(nb::handle chain, unsigned long thread) const {
  const auto last = visits.last_hook;
  if (last.thread != thread || !last.chain.is(chain)) return false;
  ModuleVisits& outer = nb::cast<ModuleVisits&>(chain);
  const nb::object check = outer.chain_check;
  outer.is_checked = !check.is_none() && (outer.is_checked || is_true(check()));
  return outer.is_checked &&
         is_true(visits.fallbacks.attr(NAME(are_undisturbed))(last.module, outer.module, module));
}

nb::object ModuleVisits::before(nb::handle args, nb::handle kwargs) {
  if (visits.is_jit_tracing()) return nb::none();
  const unsigned long thread = PyThread_get_thread_ident();
  const nb::object chain = outer_chain;
  Visit visit = visits.begin(slots);
  bool unchanged = is_checked = false;
  if (visit.requests && !(*visit.requests)[kInput].only_context && !chain.is_none()) {
    const auto& outer = nb::cast<ModuleVisits&>(chain).running;
    const auto is_ours = [&](const auto& call) { return call.first == thread; };
    unchanged =
        std::any_of(outer.begin(), outer.end(), is_ours) && follows_last_hook(chain, thread);
  }
  visits.last_hook.thread = 0;
  if (visit.requests && visits.inputs(visit, args, kwargs, unchanged) && !chain_check.is_none()) {
    visits.last_hook = {thread, nb::find(*this), module};
  }
  running.emplace_back(thread, visit);
  return visit.requests ? nb::borrow(visit.phase()) : nb::none();
}

void ModuleVisits::after(nb::handle output) {
  if (visits.is_jit_tracing()) return;
  const unsigned long thread = PyThread_get_thread_ident();
  const auto is_ours = [&](const auto& call) { return call.first == thread; };
  Visit visit;
  if (const auto own = std::find_if(running.rbegin(), running.rend(), is_ours);
      own != running.rend()) {
    visit = std::move(own->second);
    running.erase(std::next(own).base());
  } else {
    visit = visits.begin(slots);  // there is no hook before the call
  }
  const bool unchanged =
      visit.requests && !chain_check.is_none() && follows_last_hook(nb::find(*this), thread);
  visits.last_hook.thread = 0;
  is_checked = false;
  if (visit.requests && visits.outputs(visit, output, nb::tuple(), unchanged)) {
    visits.last_hook = {thread, outer_chain, module};
  }
}

}  // namespace debug_agent
