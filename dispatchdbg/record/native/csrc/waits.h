// Hearing of every wait that torch makes. devices/cuda/waits.py says why torch's own bridge to Python cannot be used.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include "support.h"

namespace c10::impl {

// The methods differ from release to release, so compiler.py writes them from torch's header. Those that report on the
// GPU do nothing, and torch calls no other on the object that GPUTrace points at.
struct DeafInterpreter : PyInterpreterVTable {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "interpreter.inc"
#pragma GCC diagnostic pop
};

}  // namespace c10::impl

namespace dispatchdbg {

class Waits : c10::impl::DeafInterpreter {
 public:
  // `listener` gets the name of a `Sync`, an event's handle and a stream's. False if something else has the hooks.
  bool listen(py::object listener) {
    if (Trace::haveState) return false;
    listener_ = std::move(listener);
    Trace::gpuTraceState = &interpreter_, Trace::haveState = true;
    return true;
  }

  // False if something else took the hooks meanwhile.
  bool stop() {
    listener_ = py::object();
    bool is_kept = Trace::gpuTraceState == &interpreter_;
    if (is_kept) Trace::haveState = false;
    return is_kept;
  }

 private:
  using Trace = c10::impl::GPUTrace;
  using Device = c10::DeviceType;

  void trace_gpu_event_wait(Device, uintptr_t event, uintptr_t stream) const override {
    tell("EVENT_WAIT", event, stream);
  }
  void trace_gpu_event_synchronization(Device, uintptr_t event) const override { tell("EVENT_SYNCHRONIZE", event, 0); }
  void trace_gpu_stream_synchronization(Device, uintptr_t stream) const override {
    tell("STREAM_SYNCHRONIZE", 0, stream);
  }
  void trace_gpu_device_synchronization(Device) const override { tell("DEVICE_SYNCHRONIZE", 0, 0); }

  void tell(const char* what, uintptr_t event, uintptr_t stream) const {
    py::gil_scoped_acquire gil;
    py::error_scope in_flight;  // a destructor may wait while an exception passes
    try {
      if (py::object listener = listener_) listener(what, event, stream);
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("dispatchdbg");
    }
  }

  py::object listener_;
  c10::impl::PyInterpreter interpreter_{this};
};

}  // namespace dispatchdbg
