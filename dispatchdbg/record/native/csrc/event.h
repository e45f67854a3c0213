// The lifecycle of an op's event: `begin`, and then `end` or `fail`. It writes what core/recorder.py would.
//
// It handles the usual call, and leaves any other to Python before it has written anything: a tensor that is not plain
// memory, a large input that has to be stored, a stream that is being captured.
#pragma once

#include "boxing.h"
#include "context.h"
#include "registry.h"
#include "values.h"

namespace dispatchdbg {

class Event;

// What a thread keeps from op to op, so that an op allocates little.
struct ThreadState {
  const Event* event = nullptr;
  std::string name;    // JSON
  Word named_by = -1;  // a recording
  Word serial = serial_numbers.take();
  Scan inputs, outputs;
  Words record;
  std::vector<Digested> digested;
};
inline thread_local ThreadState this_thread;

class Event {
 public:
  Event(const Subscription& subscription, const c10::OperatorHandle& op, const c10::Stack& stack)
      : subscription_(subscription), recording_(*subscription.recording), op_(op), stack_(stack) {}

  ~Event() {
    if (index_ >= 0) thread_.event = nullptr, recording_.open_events--;
  }

  // Who is to record the op. It writes nothing.
  Route prepare() {
    if (Route route = recording_.route; route != Route::kNative) return route;
    if (!find_call()) return Route::kPython;
    if (plan_->route != Route::kNative) return plan_->route;
    if (Word from = recording_.observed_from;
        from >= 0 && plan_->computes && (is_new_ || recording_.events->next >= from))
      return Route::kPython;
    for (size_t at : plan_->written) {
      c10::TensorImpl* tensor = thread_.inputs.tensors[at];
      if (Word(tensor->numel() * tensor->itemsize()) > plan_->most_written) return Route::kPython;
      mutated_.emplace_back(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
    }
    if (plan_->gpu) stream_ = plan_->gpu->stream();
    if (is_marked() && plan_->gpu->is_capturing(stream_)) return Route::kPython;
    if (is_marked()) scratch_ = plan_->gpu->scratch_of(stream_);
    at_ = locate(subscription_, plan_->may_be_direct);
    return Route::kNative;
  }

  // False if the op is Python's after all.
  bool begin() {
    auto settings = plan_->computes ? settings_of(subscription_, *plan_) : nullptr;
    Values values(subscription_, *plan_, thread_.inputs, thread_.name);
    {
      // The check of the inputs and the record are one step, since another thread may begin a new segment at any time.
      Locked locked;
      if (recording_.route != Route::kNative || !recording_.log || !values.can_store()) return false;
      log_ = recording_.log, newest_storage_ = recording_.storages.newest;
      if (at_.phase == PHASE_FORWARD && recording_.in_optimizer_step && !c10::GradMode::is_enabled())
        at_.phase = PHASE_OPTIMIZER;
      values.store(at_, stream_);
      Word flags = settings ? log_->id_of(TABLE_FLAGS, *settings) : -1;
      Word index = recording_.start_record(thread_.record, *call_->entry, at_, flags, stream_, is_marked());
      write(RECORD_BEGIN, thread_.inputs);
      if (!call_->amendment.empty()) log_->amend(index, call_->amendment);
      recording_.origins.begun(index, at_.site);
      index_ = index, thread_.event = this, recording_.open_events++;
    }
    values.queue_copies(stream_);
    if (is_marked()) plan_->gpu->mark(index_, false, stream_);
    return true;
  }

  void end() {
    bool is_known = find_outputs();
    std::string result = is_known && plan_->computes && call_->spec->outputs.empty() ? result_as_json() : "";
    if (!is_known || result == kNotJson || (is_marked() && !plan_->gpu->has_room(call_->spec->outputs.size()))) {
      InPython in_python;
      subscription_.ask("end", to_python(), results_to_python(results()));
      return;
    }
    if (plan_->computes) digest();
    Locked locked;
    thread_.record.restart(index_, log_->id_of(TABLE_OUTPUTS, call_->outputs));
    write(RECORD_END, thread_.outputs);
    if (!result.empty()) log_->amend(index_, R"("result":)" + result);
    if (at_.is_direct) log_->amend(index_, R"("direct":true)");
    if (!recording_.is_light && (plan_->computes || plan_->allocates)) update_storages();
    needs_sweep = recording_.storages.needs_sweep();
    needs_check = index_ >= recording_.check_at;
    if (needs_check) recording_.check_at = index_ + recording_.check_every;
  }

  void fail(const std::exception_ptr& error) {
    InPython in_python;
    subscription_.ask("fail", to_python(), as_python_error(error));
  }

  Word index() const { return index_; }
  bool draws() const { return plan_->draws; }
  bool needs_sweep = false, needs_check = false;  // once it has ended

  // The fields of `Begun` in recorder.py. Needs the GIL.
  py::tuple to_python() const {
    std::vector<at::Tensor> mutated(mutated_.begin(), mutated_.end());
    return py::make_tuple(plan_->python.get(), log_, index_, at_.site, stream_, newest_storage_, mutated);
  }

 private:
  static constexpr std::string_view kNotJson = "?";

  bool is_marked() const { return plan_->gpu && plan_->computes; }
  c10::ArrayRef<c10::IValue> arguments() const { return torch::jit::last(stack_, op_.schema().arguments().size()); }
  c10::ArrayRef<c10::IValue> results() const { return torch::jit::last(stack_, plan_->fresh.size()); }

  // With no holes, the key is that of this very call, and needs nothing of the op's schema.
  bool scan_inputs(bool with_holes) {
    Scan& inputs = thread_.inputs;
    inputs.restart(std::hash<c10::OperatorHandle>()(op_), registry.generation());
    auto values = arguments();
    for (size_t at = 0; at < values.size(); at++)
      inputs.add(values[at], with_holes && Scan::has_holes(op_.schema().arguments()[at], values[at]));
    return inputs.is_understood && find_states(inputs, false);
  }

  bool find_call() {
    if (!scan_inputs(false)) return false;
    Key key = Key(thread_.inputs.key).extend(thread_.inputs.layouts).add(thread_.serial);
    call_ = recording_.calls.get(key, [&] { return new_call(); }, 8 + 2 * thread_.inputs.tensors.size());
    plan_ = call_->plan.get();
    return true;
  }

  std::shared_ptr<Call> new_call() {
    is_new_ = true;
    if (!scan_inputs(true)) throw std::runtime_error("another thread changed a tensor while an op was given it");
    Scan& inputs = thread_.inputs;
    auto call = std::make_shared<Call>(Call{recording_.plans.get(inputs.key, [&] { return ask_for_plan(); }, 32)});
    const CallPlan& plan = *call->plan;
    if (plan.route != Route::kNative) return call;
    if (thread_.named_by != recording_.serial) {
      InPython in_python;
      thread_.name = subscription_.ask("thread_name").cast<std::string>(), thread_.named_by = recording_.serial;
    }
    Words holes = inputs.layouts;
    if (plan.amendment.empty()) holes.insert(holes.end(), inputs.numbers.begin(), inputs.numbers.end());
    else call->amendment = fill(plan.amendment, inputs.numbers);
    auto filled = [&] { return std::make_shared<Entry>(Entry{fill(plan.entry, holes) + thread_.name + "}"}); };
    // A `foreach` op's entry is too large to be written again for each step's learning rate.
    if (plan.amendment.empty()) call->entry = filled();
    else call->entry = recording_.entries.get(Key(plan.serial, thread_.serial).extend(holes), filled, holes.size());
    return call;
  }

  std::shared_ptr<CallPlan> ask_for_plan() const {
    InPython in_python;
    py::list with_holes;
    auto values = arguments();
    for (size_t at = 0; at < values.size(); at++)
      if (const auto& parameter = op_.schema().arguments()[at]; Scan::has_holes(parameter, values[at]))
        with_holes.append(parameter.name());
    return subscription_.ask("plan_call", call_to_python(op_, values), with_holes).cast<std::shared_ptr<CallPlan>>();
  }

  // False if Python has to look at one of the storages. Nobody else has one that the op has only just computed.
  bool find_states(Scan& scan, bool are_computed) {
    Locked locked;
    for (const c10::TensorImpl* tensor : scan.tensors) {
      auto* state = recording_.storages.find(*tensor);
      if (!state && (are_computed || is_private(*tensor))) state = recording_.storages.adopt(*tensor);
      if (!state || state->is_watched) return false;
      if (state->is_shared) scan.key.add(scan.states.size());
      scan.states.push_back(state);
    }
    return true;
  }

  void write(Word kind, const Scan& scan) {
    for (const auto& state : scan.states) thread_.record.add(state->id, state->address, state->nbytes);
    log_->write(kind, thread_.record);
  }

  // The outputs are the mutated arguments, then the results. False if they are Python's.
  bool find_outputs() {
    Scan& outputs = thread_.outputs;
    outputs.restart();
    for (const auto& tensor : mutated_) outputs.add_tensor(tensor);
    auto values = results();
    for (size_t at = 0; at < values.size(); at++)
      if (plan_->fresh[at] && (values[at].isTensor() || values[at].isList())) outputs.add(values[at], true);
    if (!outputs.is_understood || !find_states(outputs, plan_->computes)) return false;
    Key key = Key(outputs.key).extend(outputs.layouts);
    if (call_->spec && key == call_->outputs_key) return true;
    call_->spec = plan_->outputs.get(outputs.key, [&] {
      InPython in_python;
      return subscription_.ask("plan_outputs", to_python(), results_to_python(values))
          .cast<std::shared_ptr<OutputSpec>>();
    });
    call_->outputs = {fill(call_->spec->entry, outputs.layouts)}, call_->outputs_key = key;
    return true;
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
  void digest() {
    const Scan& outputs = thread_.outputs;
    thread_.digested.clear();
    for (u32 at = 0; at < outputs.tensors.size(); at++) {
      const OutputPlan& output = call_->spec->outputs[at];
      if (output.element < 0) continue;
      const c10::TensorImpl& tensor = *outputs.tensors[at];
      Walk walk(tensor.sizes(), tensor.strides(), output.is_complex);
      Word storage = outputs.states[at]->address, itemsize = tensor.itemsize(),
           offset = tensor.storage_offset() * itemsize;
      if (tensor.is_cpu()) {
        std::pair<Word, Sums> record(index_ << POSITION_BITS | at,
                                     host::digest(output.element, storage + offset, walk));
        Locked locked;
        log_->write(RECORD_DIGESTS, std::string_view(reinterpret_cast<const char*>(&record), sizeof record));
      } else if (walk.dims.size() <= MAX_DIMS) {
        thread_.digested.push_back(
            {at, u32(output.element), storage, offset, itemsize >> output.is_complex, std::move(walk)});
      }
    }
    if (!thread_.digested.empty()) plan_->gpu->digest(thread_.digested, index_, stream_, scratch_);
    else if (is_marked()) plan_->gpu->mark(index_, true, stream_);
  }

  // Note which bytes a replay will get by running this event, and which it will not.
  void update_storages() {
    for (size_t at = 0; at < thread_.outputs.tensors.size(); at++) {
      const OutputPlan& output = call_->spec->outputs[at];
      const c10::TensorImpl& tensor = *thread_.outputs.tensors[at];
      StorageState& state = *thread_.outputs.states[at];
      Word bytes = tensor.numel() * tensor.itemsize();
      bool is_new = state.id > newest_storage_;
      if (plan_->allocates) state.invalidate(SOURCE_UNWRITTEN);
      else if (log_ != recording_.log) state.invalidate(SOURCE_OPAQUE);
      else if (is_new && bytes && bytes <= output.stored_up_to) state.invalidate(SOURCE_RESULT);
      else if (is_new) state.all_valid_in = state.memory->epoch;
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
  std::shared_ptr<Call> call_;
  CallPlan* plan_ = nullptr;
  bool is_new_ = false;  // no call before had the same op, layouts and numbers
  Position at_;
  std::shared_ptr<Log> log_;  // that of the segment in which it began
  c10::SmallVector<at::Tensor, 4> mutated_;
  Word index_ = -1;  // until it has begun
  Word stream_ = -1, scratch_ = 0;
  Word newest_storage_ = 0;  // a storage with a higher id was made by this event
};

}  // namespace dispatchdbg
