// A visit is one call of a site: it gets a number, and its inputs, outputs and gradients are
// measured. Whatever is rare or takes long anyway is left to Python, in ../fallbacks.py.
#pragma once

#include <array>
#include <memory>

#include "host_reader.h"

// An interned Python string, made once.
#define NAME(text)                                          \
  ([] {                                                     \
    static PyObject* s = PyUnicode_InternFromString(#text); \
    return nb::handle(s);                                   \
  }())

namespace debug_agent {

inline bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

// A TensorRequest, with the fields that are read for every tensor.
struct Request {
  nb::object object;
  Gate* gate = nullptr;  // null if the tensor is not asked for
  bool only_context = false, judged = false;
  std::int64_t hold_bytes = 0;

  Request() = default;
  explicit Request(nb::object request);
};

enum Kind { kInput, kInputGrad, kOutput, kGrad };
using Requests = std::array<Request, 4>;  // by Kind

// An input that may be read or dumped later, if its version shows that it is still the same.
struct Input {
  nb::object path, tensor;
  std::int64_t version, seq, time;
  bool unread, on_device;
};

struct CallInputs {
  std::vector<Input> inputs;
  std::int64_t bytes = 0;  // counted against `hold_bytes`, once the call has returned
};

// A site, with the slots of a lone input or output, which is what most sites have.
struct SiteSlots {
  nb::object site, name;
  std::array<std::int32_t, 4> usual{-1, -1, -1, -1};  // by Kind

  explicit SiteSlots(nb::object site) : site(site), name(site.attr(NAME(name))) {}
};

struct Visit {
  std::shared_ptr<SiteSlots> slots;
  std::shared_ptr<const Requests> requests;  // null if nothing is asked of the site
  nb::object readings;  // of the step in which it was numbered; another thread may end that step
  std::int64_t call = 0;
  bool recomputes = false;

  nb::handle phase() const { return recomputes ? NAME(recompute) : NAME(forward); }
  std::int32_t slot(Kind kind, nb::handle path) const;
};

struct GradientHook;

class Visits {
 public:
  Visits(nb::object fallbacks, nb::object torch, nb::object reader, nb::object recorder);

  Visit begin(const std::shared_ptr<SiteSlots>& slots);
  bool inputs(Visit& visit, nb::handle args, nb::handle kwargs, bool unchanged);
  bool outputs(Visit& visit, nb::handle value, nb::handle extras, bool unchanged);
  void gradient(const Visit& visit, Kind kind, nb::handle path, nb::handle tensor);
  GradientHook& hook_on(nb::handle tensor);
  bool record(const Request& request, nb::handle site, std::int32_t slot, std::int64_t call,
              nb::handle tensor, bool unchanged, nb::handle readings, nb::handle extras);
  nb::object current_readings() const { return recorder_.attr(NAME(readings)); }
  nb::list inputs_of(nb::handle site, std::int64_t call) const;
  bool is_jit_tracing() const { return !tracing_state_().is_none(); }
  void end_step();

  // For hooks that autograd calls: reports a failure of ours, and lets the program's own through.
  template <class Work>
  void guarded(Work work) {
    try {
      if (!closed) work();
    } catch (nb::python_error& error) {
      if (!closed && !is_true(fallbacks.attr(NAME(absorbs))(error.value()))) throw;
    }
  }

  nb::object fallbacks;
  bool closed = false;

  // Set while the last hook has measured a tensor and then returned into a chain; see ../chains.py.
  struct {
    unsigned long thread = 0;
    nb::object chain, module;
  } last_hook;

 private:
  bool is_plain(nb::handle tensor) const;
  std::shared_ptr<CallInputs> find_inputs(nb::handle site, std::int64_t call) const;
  void read_inputs_late(const Visit& visit, const CallInputs& given);
  void keep_inputs(const Visit& visit, const CallInputs& given, std::int64_t room);

  nb::object reader_owner_, recorder_, tensor_type_, parameter_type_, hook_gradient_;
  nb::object graph_task_, tracing_state_, is_grad_enabled_, saved_tensor_hooks_, is_transformed_;
  HostReader* reader_;  // null if no tensor is read on the host
  std::unordered_map<PyObject*, std::pair<nb::object, std::shared_ptr<const Requests>>> requests_;
  // By site and call. They are here, not in the visit, so that no interrupted call keeps them.
  std::map<std::pair<PyObject*, std::int64_t>, std::shared_ptr<CallInputs>> inputs_;
  std::int64_t referenced_bytes_ = 0;
  bool last_on_host_ = true;  // the host and the devices each remember their own last reading
};

// One for each tensor, however many sites have the tensor as an input or an output.
struct GradientHook {
  struct Target {
    Request request;  // if it has no gate, its object is a function that takes the gradient
    nb::object site;
    std::int32_t slot;
    std::int64_t call;
  };

  void add(Target target);
  void run(nb::handle gradient);

  nb::object visits;
  bool on_leaf, fired = false;
  std::vector<Target> targets;
};

// The state of one module's hooks.
struct ModuleVisits {
  ModuleVisits(nb::object visits, nb::object site, nb::object module);

  nb::object before(nb::handle args, nb::handle kwargs);
  void after(nb::handle output);
  bool follows_last_hook(nb::handle chain, unsigned long thread) const;

  nb::object visits_owner, module;  // a weak reference
  Visits& visits;
  std::shared_ptr<SiteSlots> slots;
  std::vector<std::pair<unsigned long, Visit>> running;  // threads may share a module
  nb::object outer_chain = nb::none(), chain_check = nb::none();
  bool is_checked = false;  // whether `chain_check` has passed during the running call
};

}  // namespace debug_agent
