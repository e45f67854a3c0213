// The state of one recording that Python and C++ share, and the questions whose answers C++ keeps.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ThreadLocalPythonObjects.h>

#include <cfloat>

#include "frames.h"
#include "log.h"
#include "origins.h"
#include "plans.h"

namespace dispatchdbg {

struct Settings {
  std::string entry;  // its JSON
  Word serial = serial_numbers.take();
};

struct Recording {
  std::atomic<Route> route = Route::kPython;  // of every op, unless it is kNative. It changes under the lock
  const void* module_call = nullptr;          // the code of `Module._call_impl`
  Word serial = serial_numbers.take();
  std::shared_ptr<Counter> events = std::make_shared<Counter>();
  Cache<CallPlan> plans;
  Cache<Site> sites;
  Cache<Site> backward_calls;
  Cache<Settings> settings;
  std::mutex drawing;  // no other thread may draw between the copy of a generator's state and its op

  // These need the lock.
  std::shared_ptr<Log> log;
  Storages storages;
  Origins origins;
  Word step = 0, check_at = CHECK_EVERY;
  Word open_events = 0;
  bool is_light = false, in_optimizer_step = false;
};

// What a recorded thread holds. It rides in torch's thread-local state, so backward threads inherit it as they do a
// dispatch mode. That state has room only for Python objects, so this poses as one; torch never looks at it.
struct Subscription {
  Subscription(std::shared_ptr<Recording> state, py::object owner)
      : recording(std::move(state)), front_end(std::move(owner)) {}

  std::shared_ptr<Recording> recording;
  PythonRef front_end;

  static std::shared_ptr<Subscription> here() {
    return Tls::contains(kKey) ? std::reinterpret_pointer_cast<Subscription>(Tls::get(kKey)) : nullptr;
  }

  static void set_here(const std::shared_ptr<Subscription>& subscription) {
    Tls::set(kKey, std::reinterpret_pointer_cast<c10::SafePyObject>(subscription));
  }

  // Call a method of `NativeFrontEnd`. Needs InPython.
  py::object ask(const char* method, auto&&... arguments) const { return front_end.get().attr(method)(arguments...); }

 private:
  using Tls = at::impl::ThreadLocalPythonObjects;
  static inline const std::string& kKey = *new std::string("dispatchdbg");
};

// The event that made the autograd node that is running.
inline const std::optional<Origin>& origin_of_node(const Subscription& subscription, Recording& recording) {
  thread_local std::tuple<const void*, uint64_t, Word> last_node;
  thread_local std::optional<Origin> last;  // a node runs several ops
  auto node = torch::autograd::get_current_node();
  Word task = torch::autograd::get_current_graph_task_id();
  std::tuple<const void*, uint64_t, Word> key(node.get(), node->sequence_nr(), task);
  if (key == last_node) return last;
  auto found = (Locked(), recording.origins.find(node->sequence_nr(), task));
  if (found.size() > 1) {
    InPython in_python;
    found = {subscription.ask("likeliest_origin", found).cast<Origin>()};
  }
  last_node = key;
  return last = found.empty() ? std::nullopt : std::optional(std::move(found[0]));
}

// It changes whenever one of the settings in ops/flags.py does. Which ones an op reads, only Python knows.
inline void add_settings(Words& key, const CallPlan& plan) {
  const at::Context& context = at::globalContext();
  key.add(c10::GradMode::is_enabled(), c10::get_default_dtype_as_scalartype());
  key.add_bytes(&context, sizeof context);
  if (plan.device.is_cpu()) {
    volatile double smallest = DBL_MIN;
    key.add(at::get_num_threads(), smallest / 2 == 0);
  }
  if (!plan.reads_precision) return;
#if TORCH_RELEASE < 210
  for (const char* family : {"matmul", "conv", "rnn"})
    key.add(std::hash<std::string>()(context.float32Precision(plan.device.is_cpu() ? "mkldnn" : "cuda", family)));
#else
  for (auto family : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN})
    key.add(
        context.float32Precision(plan.device.is_cpu() ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA, family));
#endif
}

}  // namespace dispatchdbg
