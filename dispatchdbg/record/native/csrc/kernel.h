// What happens when torch dispatches an op. A failure of the recorder ends the recording, and never the op.
#pragma once

#include "event.h"

namespace dispatchdbg {

// Whether the thread is in an op, or in the recorder's own code. The ops that run meanwhile are not recorded.
inline thread_local bool is_inside = false;

// False if the recorder failed. Python raises again what is the program's, such as a KeyboardInterrupt.
// Nothing here catches `...`: a daemon thread that meets the interpreter's end is unwound by such an exception.
inline bool guarded(const Subscription& subscription, auto work) {
  try {
    work();
    return true;
  } catch (const std::exception&) {
    InPython in_python;
    subscription.ask("abandon", as_python_error(std::current_exception()));
    return false;
  }
}

// Python's `record` calls `run` once, at the point where the op is to run. False if it left the op alone.
inline bool record_in_python(const Subscription& subscription, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             c10::Stack* stack) {
  auto callers_keys = c10::impl::tls_local_dispatch_key_set();
  InPython in_python;
  std::exception_ptr failure;
  py::object error, call;
  bool has_run = false;
  py::cpp_function run([&] {
    try {
      TracerGuard as_traced(in_python.no_tracer.outer);
      c10::impl::ForceDispatchKeyGuard as_called(callers_keys);
      TorchFunctionGuard as_before(in_python.no_function_modes.outer);
      // The op may hand its thread's state to others, as a collective does. Their work is part of this op.
      auto own = Subscription::here();
      Subscription::set_here(nullptr);
      auto resubscribing = c10::make_scope_exit([&] { Subscription::set_here(own); });
      has_run = true;
      py::gil_scoped_release no_gil;
      registry.redispatch(op, keys, stack);
    } catch (const std::exception&) {
      error = as_python_error(failure = std::current_exception());
      PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
      throw py::error_already_set();
    }
    return results_to_python(torch::jit::last(*stack, op.schema().returns().size()));
  });
  try {
    if (guarded(subscription,
                [&] { call = call_to_python(op, torch::jit::last(*stack, op.schema().arguments().size())); }))
      subscription.ask("record", call, run);
  } catch (const py::error_already_set& raised) {
    if (raised.value().is(error)) std::rethrow_exception(failure);  // a C++ caller may catch it by its type
    throw;
  }
  return has_run;
}

// The thread that holds the generator's turn may need the GIL.
inline std::unique_lock<std::mutex> wait_for_turn(std::mutex& drawing) {
  if (std::unique_lock turn(drawing, std::try_to_lock); turn) return turn;
  std::optional<py::gil_scoped_release> no_gil;
  if (PyGILState_Check()) no_gil.emplace();
  return std::unique_lock(drawing);
}

// False if the op has not run.
inline bool record(const Subscription& subscription, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   c10::Stack* stack) {
  Recording& recording = *subscription.recording;
  is_inside = true;
  auto leaving = c10::make_scope_exit([] { is_inside = false; });
  if (registry.has_pending()) py::gil_scoped_acquire(), registry.claim_pending();

  std::optional<Event> event(std::in_place, subscription, op, *stack);
  std::unique_lock<std::mutex> turn;
  Route route = Route::kUnrecorded;
  bool has_begun = false;
  bool is_well = guarded(subscription, [&] {
    route = event->prepare();
    if (route == Route::kNative ? event->draws()
                                : route == Route::kPython && op.hasTag(at::Tag::nondeterministic_seeded))
      turn = wait_for_turn(recording.drawing);
    has_begun = route == Route::kNative && event->begin();
  });
  if (!has_begun)
    return event.reset(), is_well && route != Route::kUnrecorded && record_in_python(subscription, op, keys, stack);
  try {
    registry.redispatch(op, keys, stack);
  } catch (const std::exception&) {
    guarded(subscription, [&, error = std::current_exception()] { event->fail(error); });
    throw;
  }
  guarded(subscription, [&] { event->end(); });
  if (event->needs_sweep) recording.storages.sweep();
  if (event->needs_check) {
    event.reset();
    InPython in_python;
    subscription.ask("check_size");
  }
  return true;
}

// A living thread that has run an op of its own accord. Python does not know those that native code started.
struct Visitor {
  static inline std::atomic<Word> count = 0;
  bool is_counted = false;
  ~Visitor() { count -= is_counted; }

  // The threads of autograd and of a parallel loop work only while the thread that started them waits.
  void note() {
    if (!is_counted && torch::autograd::get_current_graph_task_id() < 0 && !at::in_parallel_region())
      is_counted = ++count;
  }
};
inline thread_local Visitor visitor;

// torch excludes the key of dispatch modes around work that no mode is to see, such as the insides of a fake tensor.
inline void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (!is_inside) visitor.note();
  if (!is_inside && !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python))
    if (auto subscription = Subscription::here(); subscription && record(*subscription, op, keys, stack)) return;
  registry.redispatch(op, keys, stack);
}

}  // namespace dispatchdbg
