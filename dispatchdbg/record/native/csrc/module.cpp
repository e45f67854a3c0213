// The native front end as a Python module. It is one translation unit, since torch's headers take most of the build.
#include <pthread.h>

#include "kernel.h"
#include "waits.h"

namespace dispatchdbg {
namespace {

using py::arg;
using WithLock = py::call_guard<Locked>;

template <class Type>
using Shared = py::class_<Type, std::shared_ptr<Type>>;

// A field that other threads use too.
template <class Type, class Field>
void def_locked(Shared<Type>& type, const char* name, Field Type::* field) {
  type.def_property(
      name, [field](const Type& self) { return Locked(), Field(self.*field); },
      [field](Type& self, Field value) { Locked(), self.*field = std::move(value); });
}

#define FIELD(Type, name) def_readwrite(#name, &Type::name)

void bind_journal(py::module_& module) {
  Shared<Counter>(module, "Counter")
      .def(py::init())
      .def("take", &Counter::take, arg("count") = 1)
      .def_property_readonly("next", [](const Counter& self) { return self.next.load(); });
  Shared<Log> log(module, "Log");
  log.def(py::init<std::string>())
      .def("put", &Log::put, WithLock())
      .def("define", &Log::define, WithLock())
      .def("close", &Log::close, WithLock());
  def_locked(log, "log_bytes", &Log::log_bytes);
  log.def_property_readonly("size", [](const Log& self) { return Locked(), self.log_bytes + self.value_bytes; });
}

// Those of one call's tensors. Python takes out only the few that it looks into.
struct States {
  std::vector<std::shared_ptr<StorageState>> all;
  std::vector<c10::Device> devices;
};

// As `Storages.observe` in core/storages.py does: a key, each storage's id, address and size, and the states.
// None if Python has to look at one of the tensors.
py::object observe(Recording& recording, const std::vector<at::Tensor>& tensors) {
  Scan scan;
  scan.restart();
  for (const auto& tensor : tensors) scan.add_tensor(tensor);
  if (scan.tensors.size() < tensors.size()) return py::none();
  States states;
  std::vector<Word> refs;
  {
    Locked locked;
    for (const c10::TensorImpl* tensor : scan.tensors) {
      auto* state = recording.storages.find(*tensor);
      if (!state && is_private(*tensor)) state = recording.storages.adopt(*tensor);
      if (!state) break;
      scan.key.add(state->is_shared);
      refs.insert(refs.end(), {state->id, state->address, state->nbytes});
      states.devices.push_back(tensor->device());
      states.all.push_back(state->shared_from_this());
    }
  }
  if (states.all.size() < tensors.size()) return py::none();
  py::bytes key(reinterpret_cast<const char*>(&scan.key.extend(scan.layouts)), sizeof(Key));
  return py::make_tuple(key, refs, std::move(states));
}

void bind_storages(py::module_& module) {
  Shared<DeviceMemory> memory(module, "DeviceMemory");
  def_locked(memory, "epoch", &DeviceMemory::epoch);
  def_locked(memory, "invalidated_by", &DeviceMemory::invalidated_by);
  Shared<StorageState> state(module, "StorageState");
  state.def_property_readonly("ref",
                              [](const StorageState& self) { return std::tuple(self.id, self.address, self.nbytes); });
  def_locked(state, "epoch", &StorageState::epoch);
  def_locked(state, "all_valid_in", &StorageState::all_valid_in);
  def_locked(state, "ranges", &StorageState::ranges);
  def_locked(state, "source", &StorageState::source);
  def_locked(state, "is_digested", &StorageState::is_digested);
  def_locked(state, "is_shared", &StorageState::is_shared);
  def_locked(state, "is_watched", &StorageState::is_watched);
  def_locked(state, "fingerprints", &StorageState::fingerprints);
  py::class_<States>(module, "States")
      .def("at", [](const States& self, size_t at) { return std::pair(self.all.at(at), self.devices.at(at)); })
      .def(
          "all_valid",
          [](const States& self) {
            std::vector<bool> valid;
            for (const auto& state : self.all) valid.push_back(state->all_valid_in == state->memory->epoch);
            return valid;
          },
          WithLock())
      .def(
          "computed",
          [](States& self, Word newest) {
            for (auto& state : self.all)
              if (state->id > newest) state->all_valid_in = state->memory->epoch;
          },
          WithLock());
}

void bind_plans(py::module_& module) {
  py::enum_<Route>(module, "Route", py::module_local())
      .value("UNRECORDED", Route::kUnrecorded)
      .value("PYTHON", Route::kPython)
      .value("NATIVE", Route::kNative);
  py::enum_<Covers>(module, "Covers", py::module_local())
      .value("NOTHING", Covers::kNothing)
      .value("EXTENT_IF_DENSE", Covers::kExtentIfDense)
      .value("EXTENT", Covers::kExtent);
  py::class_<OutputPlan>(module, "OutputPlan").def(py::init<int, bool, Covers, Word>());
  Shared<OutputSpec>(module, "OutputSpec").def(py::init<std::string, std::vector<OutputPlan>>());
  Shared<CallPlan>(module, "CallPlan")
      .def(py::init<py::object>())
      .FIELD(CallPlan, route)
      .FIELD(CallPlan, entry)
      .FIELD(CallPlan, amendment)
      .FIELD(CallPlan, draws)
      .FIELD(CallPlan, device)
      .FIELD(CallPlan, gpu)
      .FIELD(CallPlan, computes)
      .FIELD(CallPlan, allocates)
      .FIELD(CallPlan, may_be_direct)
      .FIELD(CallPlan, reads_precision)
      .FIELD(CallPlan, settings)
      .FIELD(CallPlan, most_written)
      .FIELD(CallPlan, reads)
      .FIELD(CallPlan, written)
      .FIELD(CallPlan, fresh);
  Shared<Gpu>(module, "Gpu")
      .def(py::init<py::object>())
      .FIELD(Gpu, index)
      .FIELD(Gpu, context)
      .FIELD(Gpu, marker_buffer)
      .FIELD(Gpu, full_grid)
      .FIELD(Gpu, digest_few)
      .FIELD(Gpu, digest_many)
      .FIELD(Gpu, issued)
      .FIELD(Gpu, collected)
      .FIELD(Gpu, get_stream)
      .FIELD(Gpu, is_capturing_at)
      .FIELD(Gpu, get_context)
      .FIELD(Gpu, push_context)
      .FIELD(Gpu, pop_context)
      .FIELD(Gpu, write_value)
      .FIELD(Gpu, launch_kernel)
      .FIELD(Gpu, copy_to_host)
      .FIELD(Gpu, values_on_host)
      .FIELD(Gpu, values_on_device)
      .def("collect_values", &Gpu::collect_values, py::call_guard<py::gil_scoped_release>());
  Shared<Entry>(module, "Entry").def(py::init<std::string>());
  Shared<Site>(module, "Site")
      .def(
          py::init([](std::string text, bool has_stack, bool is_direct) { return Site{{text}, has_stack, is_direct}; }))
      .def_property_readonly("entry", [](const Site& self) { return self.entry.text; });
  py::class_<Origin>(module, "Origin")
      .FIELD(Origin, number)
      .FIELD(Origin, event)
      .FIELD(Origin, site)
      .FIELD(Origin, task);
}

// What a storage's Python object keeps, once it has taken over from the weak pointer.
struct StorageWatch {
  std::weak_ptr<Recording> recording;
  const c10::StorageImpl* storage;
  ~StorageWatch() {
    if (auto alive = recording.lock()) Locked(), alive->storages.forget(storage);
  }
};

void bind_recording(py::module_& module) {
  Shared<Recording> recording(module, "Recording");
  def_locked(recording, "log", &Recording::log);
  def_locked(recording, "step", &Recording::step);
  def_locked(recording, "check_at", &Recording::check_at);
  def_locked(recording, "check_every", &Recording::check_every);
  def_locked(recording, "is_light", &Recording::is_light);
  def_locked(recording, "in_optimizer_step", &Recording::in_optimizer_step);
  recording
      .def(py::init([](py::handle module_call) {
        auto made = (Locked(), std::make_shared<Recording>());
        made->module_call = module_call.ptr();
        return made;
      }))
      .def_readonly("events", &Recording::events)
      .def_property_readonly("open_events", [](const Recording& self) { return self.open_events.load(); })
      .def(
          "set_route", [](Recording& self, Route route) { self.route = route; }, WithLock())
      .def("observe_from", [](Recording& self, Word index) { self.observed_from = index; })
      .def("forget_sites", [](Recording& self) { self.sites.clear(); })
      .def("forget_plans", [](Recording& self) { self.calls.clear(), self.plans.clear(); })
      .def("observe", &observe)
      .def("sweep", [](Recording& self) { self.storages.sweep(); })
      .def(
          "alive",
          [](Recording& self, c10::Device on) { return self.storages.alive(self.storages.memory_of(on).get()); },
          WithLock())
      .def(
          "newest_storage", [](Recording& self) { return self.storages.newest; }, WithLock())
      .def(
          "memory_of", [](Recording& self, c10::Device device) { return self.storages.memory_of(device); }, WithLock())
      .def(
          "find",
          [](Recording& self, const at::Tensor& tensor) {
            const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
            auto* state = is_plain(impl) ? self.storages.find(impl) : nullptr;
            return state ? state->shared_from_this() : nullptr;
          },
          WithLock())
      .def(
          "name_gradients",
          [](Recording& self, const std::vector<std::optional<at::Tensor>>& parameters,
             const std::vector<Word>& names) {
            std::string text;  // as `Storages.name_gradients` in core/storages.py has it
            std::vector<size_t> left;
            for (size_t at = 0; at < parameters.size(); at++) {
              if (!parameters[at] || !parameters[at]->unsafeGetTensorImpl()->grad().defined()) continue;
              const c10::TensorImpl& gradient = *parameters[at]->unsafeGetTensorImpl()->grad().unsafeGetTensorImpl();
              auto* state = names.at(at) >= 0 && is_plain(gradient) ? self.storages.find(gradient) : nullptr;
              if (!state || left.empty()) {
                left.push_back(at);
                continue;
              }
              Extent extent = extent_of(gradient);
              for (Word word : {names[at], state->id, extent.start, extent.stop}) (text += ',') += std::to_string(word);
            }
            return std::pair(std::move(text), std::move(left));
          },
          WithLock())
      .def(
          "adopt",
          [](Recording& self, const at::Tensor& tensor) {
            auto state = self.storages.find(*tensor.unsafeGetTensorImpl());  // another thread may have been quicker
            return (state ? state : self.storages.adopt(*tensor.unsafeGetTensorImpl()))->shared_from_this();
          },
          WithLock())
      .def(
          "origin_begun",
          [](Recording& self, Word event, const std::shared_ptr<Site>& site) { self.origins.begun(event, site); },
          WithLock())
      .def(
          "add_origin",
          [](Recording& self, Word number, Word event, const std::shared_ptr<Site>& site) {
            self.origins.add(number, event, site);
          },
          WithLock())
      .def(
          "find_origin", [](Recording& self, uint64_t number, Word task) { return self.origins.find(number, task); },
          WithLock())
      .def("subscribe",
           [](const std::shared_ptr<Recording>& self, py::object front_end) {
             Subscription::set_here(std::make_shared<Subscription>(self, std::move(front_end)));
           })
      .def("unsubscribe", [](Recording&) { Subscription::set_here(nullptr); })
      .def("is_subscribed", [](Recording& self) {
        auto subscription = Subscription::here();
        return subscription && subscription->recording.get() == &self;
      });
  py::class_<StorageWatch>(module, "StorageWatch");
  recording.def("hand_over", [](const std::shared_ptr<Recording>& self, Word address) {
    auto* storage = reinterpret_cast<const c10::StorageImpl*>(address);
    bool is_needed = (Locked(), self->storages.hand_over(storage));
    return std::unique_ptr<StorageWatch>(is_needed ? new StorageWatch{self, storage} : nullptr);
  });
  module.def("is_inside", [] { return is_inside; });
  module.def("current_index",
             [] { return this_thread.event ? std::optional(this_thread.event->index()) : std::nullopt; });
  module.def("current_event",
             [] { return this_thread.event ? py::object(this_thread.event->to_python()) : py::none(); });
}

void bind_process(py::module_& module) {
  module.def("install", [] { registry.install(); });
  module.def("uninstall", [] { registry.uninstall(); });
  module.def("others_ran_ops", [] { return Visitor::count > Word(visitor.is_counted); });
  module.def("claim_pending", [] { registry.claim_pending(); });
  module.def("claim", [](std::string name, std::string overload) { registry.claim({name, overload}); });
  module.def("release", [](std::string name, std::string overload) { registry.release({name, overload}); });
  module.def(
      "digest",
      [](int element, Word address, std::vector<Word> sizes, std::vector<Word> strides) {
        Sums sums = host::digest(element, address, Walk(sizes, strides, false));
        return std::tuple(sums.hash, sums.nan, sums.inf, sums.low, sums.high, sums.total, sums.magnitude, sums.a,
                          sums.b);
      },
      py::call_guard<py::gil_scoped_release>());
  static Waits& waits = *new Waits;  // another thread may be calling through it at any time
  module.def("listen_for_waits", [](py::object listener) { return waits.listen(std::move(listener)); });
  module.def("stop_listening", [] { return waits.stop(); });
}

}  // namespace
}  // namespace dispatchdbg

PYBIND11_MODULE(dispatchdbg_native, module) {
  using namespace dispatchdbg;
  // A child must not inherit the lock from a thread that it does not have.
  pthread_atfork([] { state_mutex.lock(); }, [] { state_mutex.unlock(); }, [] { state_mutex.unlock(); });
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const std::system_error&) {
      PyErr_SetObject(PyExc_OSError, as_python_error(error).ptr());
    }
  });
  bind_journal(module), bind_storages(module), bind_plans(module), bind_recording(module), bind_process(module);
}
