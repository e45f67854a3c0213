// What an event takes from around its call: where in the program it is, and the settings that it runs under.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <cfloat>

#include "frames.h"
#include "recording.h"

namespace dispatchdbg {

// The event that made the autograd node that is running.
inline const Origin* origin_of_node(const Subscription& subscription, const torch::autograd::Node* node, Word task) {
  thread_local std::tuple<const void*, uint64_t, Word> last_node;
  thread_local std::optional<Origin> found;  // a node runs several ops
  std::tuple<const void*, uint64_t, Word> key(node, node->sequence_nr(), task);
  if (key != last_node) {
    Locked(), found = subscription.recording->origins.find(node->sequence_nr(), task);
    last_node = key;
  }
  return found ? &*found : nullptr;
}

// As `Locator.position` does, apart from the optimizer's phase.
inline Position locate(const Subscription& subscription, bool may_be_direct) {
  Recording& recording = *subscription.recording;
  Key key(may_be_direct);
  add_stack(key, recording.module_call);
  Position at{subscription.ask_once(recording.sites, key, "locate", may_be_direct)};
  at.is_direct = at.site->is_direct;
  Word task = torch::autograd::get_current_graph_task_id();
  auto* node = task >= 0 ? torch::autograd::get_current_node().get() : nullptr;  // the engine holds it
  if (!node && (at.site->has_stack || task < 0)) return at;
  at.phase = PHASE_BACKWARD;
  const Origin* origin = node ? origin_of_node(subscription, node, task) : nullptr;
  if (origin) at.forward = origin->event;
  if (!at.site->has_stack)  // no hook or custom backward of the user's is running
    at.site = origin ? origin->site : subscription.ask_once(recording.sites, Key(-1, task), "backward_call");
  return at;
}

// It changes whenever one of the settings in ops/flags.py does. Which ones an op reads, only Python knows.
inline void add_settings(Key& key, const CallPlan& plan) {
  const at::Context& context = at::globalContext();
  key.add(c10::GradMode::is_enabled(), c10::get_default_dtype_as_scalartype());
  thread_local char seen[sizeof context];  // comparing is quicker than hashing
  thread_local Word hash;
  if (std::memcmp(seen, &context, sizeof context)) {
    std::memcpy(seen, static_cast<const void*>(&context), sizeof context);
    hash = std::hash<std::string_view>()({seen, sizeof seen});
  }
  key.add(hash);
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

inline std::shared_ptr<Entry> settings_of(const Subscription& subscription, const CallPlan& plan) {
  Key key(plan.settings);
  add_settings(key, plan);
  return subscription.ask_once(subscription.recording->entries, key, "read_settings", plan.python.get());
}

}  // namespace dispatchdbg
