// The lifecycle of an op's event: `begin`, and then `end` or `fail`. It writes what core/recorder.py would.
//
// It handles the usual call, and leaves any other to Python before it has written anything: a tensor that is not plain
// memory, an input that has to be stored, a stream that is being captured.
#pragma once

#include "boxing.h"
#include "recording.h"
#include "registry.h"

namespace dispatchdbg {

class Event;

// What a thread keeps from op to op, so that an op allocates nothing.
struct ThreadState {
  bool is_inside = false;  // in an op, or in the recorder's own code. The ops that run meanwhile are not recorded
  const Event* event = nullptr;
  std::string name;    // JSON
  Word named_by = -1;  // a recording
  Word serial = serial_numbers.take();
  Scan inputs, outputs;
  Words key, record;
  std::vector<Digested> digested;
};
inline thread_local ThreadState this_thread;

class Event {
 public:
  Event(const Subscription& subscription, const c10::OperatorHandle& op, const c10::Stack& stack)
      : subscription_(subscription), recording_(*subscription.recording), op_(op), stack_(stack) {}

  ~Event() {
    if (index < 0) return;
    thread_.event = nullptr;
    Locked locked;
    recording_.open_events--;
  }

  std::shared_ptr<CallPlan> plan;
  Word index = -1;  // until it has begun

  // Gives kNative if the event has begun.
  Route begin() {
    if (Route route = recording_.route; route != Route::kNative) return route;
    if (!find_plan()) return Route::kPython;
    if (plan->route != Route::kNative) return plan->route;
    for (size_t at : plan->written) {
      c10::TensorImpl* tensor = thread_.inputs.tensors[at];
      if (Word(tensor->numel() * tensor->itemsize()) > plan->most_written) return Route::kPython;
      mutated_.emplace_back(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
    }
    if (plan->gpu) stream_ = plan->gpu->stream();
    if (is_marked()) {
      if (plan->gpu->is_capturing(stream_)) return Route::kPython;
      scratch_ = plan->gpu->scratch_of(stream_);
    }
    if (!write_begin()) return Route::kPython;
    if (is_marked()) plan->gpu->mark(index, false, stream_);
    return Route::kNative;
  }

  void end() {
    auto spec = find_output_spec();
    std::string result = spec && plan->computes && spec->outputs.empty() ? result_as_json() : "";
    bool has_room = spec && (!is_marked() || plan->gpu->has_room(spec->outputs.size()));
    if (!has_room || result == kNotJson) {
      InPython in_python;
      subscription_.ask("end", to_python(), results_to_python(results()));
      return;
    }
    digest(*spec);
    const Scan& outputs = thread_.outputs;
    Locked locked;
    thread_.key.restart(spec->serial).extend(outputs.layouts);
    Word entry = log_->entry(TABLE_OUTPUTS, thread_.key, [&] { return fill(spec->entry, outputs.layouts); });
    write(RECORD_END, thread_.record.restart(index, entry), outputs);
    if (!result.empty()) amend(index, R"("result":)" + result);
    if (site_is_direct_) amend(index, R"("direct":true)");
    if (!recording_.is_light && (plan->computes || plan->allocates)) update_storages(*spec);
    is_check_due_ = index >= recording_.check_at;
    if (is_check_due_) recording_.check_at = index + CHECK_EVERY;
  }

  void fail(const std::exception_ptr& error) {
    InPython in_python;
    subscription_.ask("fail", to_python(), as_python_error(error));
  }

  bool is_check_due() const { return is_check_due_; }

  // The fields of `Begun` in recorder.py. Needs the GIL.
  py::tuple to_python() const {
    return py::make_tuple(plan->python.get(), log_, index, site_, stream_, newest_storage_, mutated_);
  }

 private:
  static constexpr std::string_view kNotJson = "?";

  bool is_marked() const { return plan->gpu && plan->computes; }
  c10::ArrayRef<c10::IValue> results() const { return torch::jit::last(stack_, op_.schema().returns().size()); }

  bool find_plan() {
    const auto& parameters = op_.schema().arguments();
    auto values = torch::jit::last(stack_, parameters.size());
    Scan& inputs = thread_.inputs;
    inputs.restart(std::hash<c10::OperatorHandle>()(op_), registry.generation());
    for (size_t at = 0; at < values.size(); at++) inputs.add(values[at], Scan::has_holes(parameters[at], values[at]));
    if (!inputs.is_understood || !find_states(inputs, [](const c10::TensorImpl&) { return false; })) return false;
    plan = recording_.plans.get(inputs.key, [&] {
      InPython in_python;
      py::list with_holes;
      for (size_t at = 0; at < values.size(); at++)
        if (Scan::has_holes(parameters[at], values[at])) with_holes.append(parameters[at].name());
      return subscription_.ask("plan_call", call_to_python(op_, values), with_holes).cast<std::shared_ptr<CallPlan>>();
    });
    return true;
  }

  // False if Python has to look at one of the storages.
  bool find_states(Scan& scan, auto may_adopt) {
    Locked locked;
    for (const c10::TensorImpl* tensor : scan.tensors) {
      auto state = recording_.storages.find(*tensor);
      if (!state && may_adopt(*tensor)) state = recording_.storages.adopt(*tensor);
      if (!state || state->is_watched) return false;
      if (state->is_shared) scan.key.add(scan.states.size());
      scan.states.push_back(std::move(state));
    }
    return true;
  }

  template <class Value>
  std::shared_ptr<Value> ask(Cache<Value>& cache, const char* method, auto... arguments) {
    return cache.get(thread_.key, [&] {
      InPython in_python;
      return subscription_.ask(method, arguments...).template cast<std::shared_ptr<Value>>();
    });
  }

  // As `Locator.position` does. Gives the phase.
  Word locate() {
    add_stack(thread_.key.restart(plan->may_be_direct), recording_.module_call);
    site_ = ask(recording_.sites, "locate", plan->may_be_direct);
    site_is_direct_ = site_->is_direct;
    bool is_in_node = torch::autograd::get_current_node() != nullptr;
    Word task = torch::autograd::get_current_graph_task_id();
    if (!is_in_node && (site_->has_stack || task < 0)) return PHASE_FORWARD;
    if (is_in_node)
      if (const auto& origin = origin_of_node(subscription_, recording_)) {
        forward_ = origin->event;
        if (!site_->has_stack) site_ = origin->site;
        return PHASE_BACKWARD;
      }
    thread_.key.restart(task);
    if (!site_->has_stack) site_ = ask(recording_.backward_calls, "backward_call");
    return PHASE_BACKWARD;
  }

  std::shared_ptr<Settings> find_settings() {
    if (!plan->computes) return nullptr;
    add_settings(thread_.key.restart(plan->settings), *plan);
    return ask(recording_.settings, "read_settings", plan->python.get());
  }

  at::Tensor generator_state() const {
    if (plan->value_entry.empty()) return {};
    at::Generator generator = at::globalContext().defaultGenerator(plan->device);
    std::lock_guard lock(generator.mutex());
    return generator.get_state();
  }

  // The check of the inputs and the record are one step, since another thread may begin a new segment at any time.
  bool write_begin() {
    if (thread_.named_by != recording_.serial) {
      InPython in_python;
      thread_.name = subscription_.ask("thread_name").cast<std::string>(), thread_.named_by = recording_.serial;
    }
    Word phase = locate();
    auto settings = find_settings();
    at::Tensor random_state = generator_state();
    const Scan& inputs = thread_.inputs;
    Words& key = thread_.key;

    Locked locked;
    if (recording_.route != Route::kNative) return false;
    for (size_t at : plan->reads)
      if (!inputs.states[at]->is_valid(extent_of(*inputs.tensors[at]))) return false;
    log_ = recording_.log, newest_storage_ = recording_.storages.newest;
    if (phase == PHASE_FORWARD && recording_.in_optimizer_step && !c10::GradMode::is_enabled()) phase = PHASE_OPTIMIZER;
    Word site = log_->entry(TABLE_SITE, key.restart(site_->serial), [&] { return site_->entry; });
    if (random_state.defined()) store_generator(random_state, site, phase);

    // A `foreach` op's entry is too large to be written again for each step's learning rate.
    bool amends = !plan->amendment.empty();
    key.restart(plan->serial, thread_.serial).extend(inputs.layouts);
    if (!amends) key.extend(inputs.numbers);
    Word entry =
        log_->entry(TABLE_PLAN, key, [&] { return fill(plan->entry, std::span(key).subspan(2)) + thread_.name + "}"; });
    Word flags =
        settings ? log_->entry(TABLE_FLAGS, key.restart(settings->serial), [&] { return settings->entry; }) : -1;
    Word taken = recording_.events->take();
    write(RECORD_BEGIN,
          thread_.record.restart(taken, entry, site, flags, forward_, stream_, recording_.step, phase, is_marked()),
          inputs);
    if (amends) amend(taken, fill(plan->amendment, inputs.numbers));
    recording_.origins.begun(taken, site_, plan->name, plan->device);
    index = taken, thread_.event = this, recording_.open_events++;
    return true;
  }

  void store_generator(const at::Tensor& state, Word site, Word phase) {
    Words& key = thread_.key;
    Word entry = log_->entry(TABLE_PLAN, key.restart(-1, plan->serial, thread_.serial),
                             [&] { return plan->value_entry + thread_.name + "}"; });
    Word ending = log_->entry(TABLE_OUTPUTS, key.restart(-1), [] { return RETURNED_NOTHING; });
    Word value = recording_.events->take(), length = state.numel();
    log_->write(RECORD_BEGIN,
                thread_.record.restart(value, entry, site, -1, forward_, -1, recording_.step, phase, 0).bytes());
    amend(value, fill(GENERATOR_DETAIL, {&length, 1}));
    log_->write(RECORD_END, thread_.record.restart(value, ending).bytes());
    log_->append_value(value, state.const_data_ptr(), length);
  }

  void write(Word kind, Words& record, const Scan& scan) {
    for (const auto& state : scan.states) record.add(state->id, state->address, state->nbytes);
    log_->write(kind, record.bytes());
  }

  void amend(Word event, const std::string& fields) {
    log_->write(RECORD_AMEND, "[" + std::to_string(event) + ",{" + fields + "}]");
  }

  // The outputs are the mutated arguments, then the results. Null if they are Python's.
  std::shared_ptr<OutputSpec> find_output_spec() {
    Scan& outputs = thread_.outputs;
    outputs.restart();
    for (const auto& tensor : mutated_) outputs.add_tensor(tensor);
    auto values = results();
    for (size_t at = 0; at < values.size(); at++)
      if (plan->fresh[at] && (values[at].isTensor() || values[at].isList())) outputs.add(values[at], true);
    // Others can write memory that cannot be resized, unless the op has only just computed it.
    auto is_torchs = [&](const c10::TensorImpl& tensor) {
      return plan->computes || tensor.unsafe_storage().resizable();
    };
    if (!outputs.is_understood || !find_states(outputs, is_torchs)) return nullptr;
    return plan->outputs.get(outputs.key, [&] {
      InPython in_python;
      return subscription_.ask("plan_outputs", to_python(), results_to_python(values))
          .cast<std::shared_ptr<OutputSpec>>();
    });
  }

  // The number that `item` and its like return. Empty if the result is no number.
  std::string result_as_json() const {
    if (results().size() != 1) return "";
    const c10::IValue& result = results()[0];
    std::string text;
    if (result.isBool()) text = result.toBool() ? "true" : "false";
    else if (result.isInt()) text = std::to_string(result.toInt());
    else if (result.isDouble() && std::isfinite(result.toDouble())) append_float(text, result.toDouble());
    else if (result.isScalar()) text = kNotJson;
    return text;
  }

  // The host's outputs are digested now, and the GPU's are queued. A digest there is the end mark too.
  void digest(const OutputSpec& spec) {
    const Scan& outputs = thread_.outputs;
    thread_.digested.clear();
    for (u32 at = 0; at < spec.outputs.size(); at++) {
      const OutputPlan& output = spec.outputs[at];
      if (output.element < 0) continue;
      const c10::TensorImpl& tensor = *outputs.tensors[at];
      Walk walk(tensor.sizes(), tensor.strides(), output.is_complex);
      Word storage = outputs.states[at]->address, itemsize = tensor.itemsize(),
           offset = tensor.storage_offset() * itemsize;
      if (tensor.is_cpu()) {
        Sums sums = host::digest(output.element, storage + offset, walk);
        thread_.record.restart(index << POSITION_BITS | at).add_bytes(&sums, sizeof sums);
        Locked locked;
        log_->write(RECORD_DIGESTS, thread_.record.bytes());
      } else if (walk.dims.size() <= MAX_DIMS) {
        thread_.digested.push_back(
            {at, u32(output.element), storage, offset, itemsize >> output.is_complex, std::move(walk)});
      }
    }
    if (!thread_.digested.empty()) plan->gpu->digest(thread_.digested, index, stream_, scratch_);
    else if (is_marked()) plan->gpu->mark(index, true, stream_);
  }

  // Note which bytes a replay will get by running this event, and which it will not.
  void update_storages(const OutputSpec& spec) {
    for (size_t at = 0; at < spec.outputs.size(); at++) {
      const OutputPlan& output = spec.outputs[at];
      const c10::TensorImpl& tensor = *thread_.outputs.tensors[at];
      StorageState& state = *thread_.outputs.states[at];
      Word bytes = tensor.numel() * tensor.itemsize();
      if (plan->allocates || log_ != recording_.log)
        state.invalidate(plan->allocates ? SOURCE_UNWRITTEN : SOURCE_OPAQUE);
      else if (state.id > newest_storage_ && bytes && bytes <= output.stored_up_to) state.invalidate(SOURCE_RESULT);
      else if (state.id > newest_storage_) state.all_valid_in = state.memory->epoch;
      else if (output.covers == Covers::kExtent ||
               (output.covers == Covers::kExtentIfDense && tensor.is_non_overlapping_and_dense()))
        state.mark_valid(extent_of(tensor));
    }
  }

  const Subscription& subscription_;
  Recording& recording_;
  const c10::OperatorHandle& op_;
  const c10::Stack& stack_;
  ThreadState& thread_ = this_thread;
  std::shared_ptr<Log> log_;  // that of the segment in which it began
  std::shared_ptr<Site> site_;
  std::vector<at::Tensor> mutated_;
  Word stream_ = -1, scratch_ = 0, forward_ = -1;
  Word newest_storage_ = 0;  // a storage with a higher id was made by this event
  bool site_is_direct_ = false, is_check_due_ = false;
};

}  // namespace dispatchdbg
