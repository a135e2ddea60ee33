// The Python binding of visits and their hooks. _visits.pyi documents it.
#include "visits.h"

using namespace debug_agent;

namespace {

void record(Visits& visits, nb::object request, nb::handle site, std::int32_t slot,
            std::int64_t call, nb::handle tensor) {
  const nb::object readings = visits.current_readings();
  visits.record(Request(request), site, slot, call, tensor, false, readings, nb::tuple());
}

void record_next(Visits& visits, nb::object request, nb::handle site, std::int32_t slot,
                 nb::handle tensor) {
  const nb::object calls = visits.current_readings().attr(NAME(ref)).attr(NAME(calls));
  record(visits, request, site, slot, increment(nb::borrow<nb::dict>(calls), nb::int_(slot), 1),
         tensor);
}

}  // namespace

NB_MODULE(_visits, m) {
  nb::module_::import_("debug_agent.adapters.native._kernel");  // for its types
  nb::class_<Visit>(m, "Visit").def_ro("call", &Visit::call).def_prop_ro("phase", &Visit::phase);
  nb::class_<Visits>(m, "Visits")
      .def(nb::init<nb::object, nb::object, nb::object, nb::object>(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg())
      .def("begin",
           [](Visits& own, nb::object site) {
             Visit visit = own.begin(std::make_shared<SiteSlots>(site));
             return visit.requests ? nb::cast(std::move(visit)) : nb::none();
           })
      .def("inputs", [](Visits& own, Visit& visit, nb::handle args,
                        nb::handle kwargs) { own.inputs(visit, args, kwargs, false); })
      .def(
          "outputs",
          [](Visits& own, Visit& visit, nb::handle value, nb::handle extras) {
            own.outputs(visit, value, extras, false);
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("gradient", [](Visits& own, Visit& visit, nb::handle path,
                          nb::handle tensor) { own.gradient(visit, kGrad, path, tensor); })
      .def("on_gradient",
           [](Visits& own, nb::handle tensor, nb::object function) {
             GradientHook::Target target{};
             target.request.object = function;
             own.hook_on(tensor).add(std::move(target));
           })
      .def("record", record)
      .def("record_next", record_next)
      .def("record_gradient_of",
           [](Visits& own, nb::object request, nb::handle site, std::int32_t slot,
              nb::handle weight) {
             own.guarded([&] {
               const nb::object gradient = weight.attr(NAME(grad));
               if (!gradient.is_none()) record_next(own, request, site, slot, gradient);
             });
           })
      .def("inputs_of", &Visits::inputs_of)
      .def("end_step", &Visits::end_step)
      .def("close", [](Visits& own) { own.closed = true, own.end_step(); });
  nb::class_<GradientHook>(m, "GradientHook", nb::is_weak_referenceable())
      .def("__call__", &GradientHook::run, nb::arg().none())
      .def_rw("fired", &GradientHook::fired)
      .attr("__torch_unserializable__") = true;  // or saving the tensor would warn about its hook
  nb::class_<ModuleVisits>(m, "ModuleVisits")
      .def(nb::init<nb::object, nb::object, nb::object>())
      .def("before", &ModuleVisits::before)
      .def("after", &ModuleVisits::after, nb::arg().none())
      .def("forget_calls", [](ModuleVisits& own) { std::exchange(own.running, {}); })
      .def_rw("outer_chain", &ModuleVisits::outer_chain, nb::arg().none())
      .def_rw("chain_check", &ModuleVisits::chain_check, nb::arg().none());
}
