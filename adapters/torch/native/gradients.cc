// Gradients of activations, by tensor hooks: module backward hooks break in-place ops.
#include "visits.h"

namespace debug_agent {

// A parameter that passes a site at every call, with no backward pass, gathers no more than this.
constexpr std::size_t kMaxTargets = 4096;

void Visits::gradient(const Visit& visit, Kind kind, nb::handle path, nb::handle tensor) {
  const Request& request = (*visit.requests)[kind];
  if (request.gate && is_true(tensor.attr(NAME(requires_grad))) && is_true(is_grad_enabled_())) {
    GradientHook::Target target{request, visit.slots->site, visit.slot(kind, path), visit.call};
    hook_on(tensor).add(std::move(target));
  }
}

// The hook that gets the gradient of `tensor` as it is now. The tensor keeps it alive.
GradientHook& Visits::hook_on(nb::handle tensor) {
  // This comes first: it makes a view that was written to forget its earlier hooks.
  const nb::object node = tensor.attr(NAME(grad_fn));
  const nb::object table = tensor.attr(NAME(_backward_hooks));
  if (!table.is_none()) {
    GradientHook* last = nullptr;
    for (nb::handle hook : nb::list(table.attr(NAME(values))())) {
      last = nb::isinstance<GradientHook>(hook) ? nb::cast<GradientHook*>(hook) : nullptr;
      // Its visits have had their backward pass; the next one belongs to the new visit alone.
      if (last && std::exchange(last->fired, false)) last->targets.clear();
    }
    // After a hook of the user's, which may change the gradient, we need a new one.
    if (last && last->visits.is(nb::find(*this))) return *last;
  }
  const nb::object hook = nb::cast(GradientHook{nb::find(*this), node.is_none()});
  if (node.is_none()) {
    fallbacks.attr(NAME(hook_leaf))(tensor, hook);
  } else {
    hook_gradient_(tensor, hook);
    if (!tensor.attr(NAME(_base)).is_none()) fallbacks.attr(NAME(watch_base))(tensor, hook);
  }
  return nb::cast<GradientHook&>(hook);
}

void GradientHook::add(Target target) {
  if (targets.size() == kMaxTargets) targets.erase(targets.begin());
  targets.push_back(std::move(target));
}

void GradientHook::run(nb::handle gradient) {
  fired = true;
  // A leaf is part of later graphs too, whose gradients do not belong to these visits.
  const std::vector<Target> due = on_leaf ? std::exchange(targets, {}) : targets;
  if (gradient.is_none()) return;
  Visits& own = nb::cast<Visits&>(visits);
  own.guarded([&] {
    const nb::object readings = own.current_readings();
    bool unchanged = false;
    for (const auto& [request, site, slot, call] : due) {
      if (!request.gate) request.object(gradient);
      unchanged = request.gate &&
                  own.record(request, site, slot, call, gradient, unchanged, readings, nb::tuple());
    }
  });
}

}  // namespace debug_agent
