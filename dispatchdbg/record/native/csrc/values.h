// Storing what an op is about to read and a replay would lack: small inputs, and its generator's state.
// It writes what `RecordWriter.store` would. A larger input is Python's, since that has the budget.
#pragma once

#include <ATen/Context.h>

#include "recording.h"

namespace dispatchdbg {

class Values {
 public:
  Values(const Subscription& subscription, const CallPlan& plan, const Scan& inputs, const std::string& thread)
      : recording_(*subscription.recording), plan_(plan), inputs_(inputs), thread_(thread) {
    if (!plan.draws || recording_.is_light) return;
    at::Generator generator = at::globalContext().defaultGenerator(plan.device);
    std::lock_guard lock(generator.mutex());
    random_state_ = generator.get_state();
  }

  // This and `store` need the lock.
  bool can_store() {
    size_t from_gpu = 0;
    for (size_t at : plan_.reads) {
      const StorageState& state = *inputs_.states[at];
      if (state.all_valid_in == state.memory->epoch) continue;
      const c10::TensorImpl& tensor = *inputs_.tensors[at];
      Extent extent = extent_of(tensor);
      if (state.is_valid(extent)) continue;
      if (extent.stop - extent.start > SMALL_VALUE_BYTES || extent.stop > state.nbytes || !is_private(tensor))
        return false;
      if (!tensor.is_cpu() && (tensor.device() != plan_.device || !plan_.gpu->has_room_for_values(++from_gpu)))
        return false;
      missing_.push_back({at, extent});
    }
    return true;
  }

  void store(const Position& at, Word stream) {
    for (auto& [input, extent, slot] : missing_) {
      StorageState& state = *inputs_.states[input];
      if (state.is_valid(extent)) continue;  // the op was given it twice
      state.catch_up();
      c10::Device device = inputs_.tensors[input]->device();
      std::string detail =
          describe(state.source, extent) + (state.ranges.empty() ? R"(,"first":true)" : R"(,"first":false)");
      Word event = write(device, &state, at, device.is_cpu() ? -1 : stream, detail),
           length = extent.stop - extent.start;
      if (!device.is_cpu()) slot = plan_.gpu->reserve_value(recording_.log, event, length);
      else recording_.log->append_value(event, reinterpret_cast<const void*>(state.address + extent.start), length);
      state.mark_valid(extent);
    }
    if (!random_state_.defined()) return;
    Word length = random_state_.numel(),
         event = write(plan_.device, nullptr, at, -1, describe(SOURCE_GENERATOR, {0, length}));
    recording_.log->append_value(event, random_state_.const_data_ptr(), length);
  }

  void queue_copies(Word stream) const {
    for (const auto& [input, extent, slot] : missing_)
      if (slot >= 0)
        plan_.gpu->copy_value(slot, inputs_.states[input]->address + extent.start, extent.stop - extent.start, stream);
  }

 private:
  struct Missing {
    size_t input;
    Extent extent;
    Word slot = -1;  // in the GPU's ring
  };

  static std::string describe(const std::string& source, Extent extent) {
    return R"("source":")" + source + R"(","start":)" + std::to_string(extent.start) + R"(,"stop":)" +
           std::to_string(extent.stop);
  }

  // A value's event, of a storage or of none. Gives its index.
  Word write(c10::Device device, const StorageState* state, const Position& at, Word stream,
             const std::string& detail) {
    Word nbytes = state ? state->nbytes : -1;
    Entry& entry = recording_.log->values[Key(device.index(), nbytes).add_bytes(thread_.data(), thread_.size())];
    if (entry.text.empty()) {
      std::string name = '"' + device.str() + '"';
      std::string whole = R"(["storage","none","uint8",1,)" + name + ",[" + std::to_string(nbytes) + R"(],[1],0,""])";
      entry.text = R"({"kind":"value","device":)" + name + R"(,"inputs":[)" + (state ? whole : "") + R"(],"thread":)" +
                   thread_ + "}";
    }
    Log& log = *recording_.log;
    Words record;
    Word event = recording_.start_record(record, entry, at, -1, stream, false);
    if (state) record.add(state->id, state->address, state->nbytes);
    log.write(RECORD_BEGIN, record);
    log.amend(event, detail);
    log.write(RECORD_END, record.restart(event, log.id_of(TABLE_OUTPUTS, recording_.returned_nothing)));
    return event;
  }

  Recording& recording_;
  const CallPlan& plan_;
  const Scan& inputs_;
  const std::string& thread_;  // its name
  at::Tensor random_state_;
  c10::SmallVector<Missing, 4> missing_;
};

}  // namespace dispatchdbg
