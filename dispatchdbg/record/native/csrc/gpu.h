// Queueing marks, digests and copies of small values on a GPU. devices/cuda opens it, collects what arrives, and hands
// over the driver's functions as addresses, so that this builds with no CUDA toolkit.
#pragma once

#include <deque>

#include "digest.h"
#include "log.h"

namespace dispatchdbg {

// One tensor to digest.
struct Digested {
  u32 position, element;
  Word storage, offset, itemsize;  // of an element, which is half of a complex number
  Walk walk;
};

struct Gpu {
  explicit Gpu(py::object backend) : python(std::move(backend)) {}

  PythonRef python;
  Word index = 0, context = 0, marker_buffer = 0, full_grid = 0;
  Word digest_few = 0, digest_many = 0;        // the kernel, for up to FEW_ITEMS and for up to MAX_ITEMS tensors
  std::shared_ptr<Counter> issued, collected;  // tickets of the ring of digests
  Word get_stream = 0, is_capturing_at = 0, get_context = 0, push_context = 0, pop_context = 0, write_value = 0,
       launch_kernel = 0, copy_to_host = 0;
  Word values_on_host = 0, values_on_device = 0;  // the ring through which small values leave the device

  Word stream() const {
    Word stream = 0;
    call(get_stream, int32_t(index), &stream);
    return stream;
  }

  bool is_capturing(Word stream) const {
    int status = 0;
    return stream && (call(is_capturing_at, stream, &status) || status);
  }

  // Python looks at each stream once, and gives the digest kernel's scratch memory for it.
  Word scratch_of(Word stream) {
    return *scratch_.get(Key(stream), [&] {
      InPython in_python;
      return std::make_shared<Word>(python.get().attr("meet_stream")(stream).cast<Word>());
    });
  }

  void mark(Word event, bool is_end, Word stream) const {
    queue(write_value, stream, marker_buffer + event % MARK_SLOTS * MARK_BYTES + 4 * is_end, u32(event + 1), 0u);
  }

  bool has_room(Word count) const { return !issued || issued->next + count - collected->next < Word(DIGEST_ROOM); }

  // The first launch is the event's end mark too.
  void digest(std::span<const Digested> all, Word event, Word stream, Word scratch) const {
    for (size_t first = 0; first < all.size(); first += MAX_ITEMS) {
      auto some = all.subspan(first, std::min<size_t>(MAX_ITEMS, all.size() - first));
      if (some.size() <= FEW_ITEMS) launch<FEW_ITEMS>(digest_few, some, event, stream, scratch);
      else launch<MAX_ITEMS>(digest_many, some, event, stream, scratch);
    }
  }

  // As `CaptureRing` in devices/cuda does, with slots of one size. A slot begins with the mark that says it has landed.
  bool has_room_for_values(size_t count) const { return values_on_host && values_.size() + count <= VALUE_SLOTS; }

  // Gives the slot's offset. This and the one above need the lock.
  Word reserve_value(const std::shared_ptr<Log>& log, Word event, Word length) {
    Word slot = values_taken_++ % VALUE_SLOTS * VALUE_SLOT_BYTES;
    landed(slot) = 0;
    values_.push_back({log, event, slot, length});
    return slot;
  }

  void copy_value(Word slot, Word address, Word length, Word stream) const {
    queue(copy_to_host, values_on_host + slot + VALUE_SLOT_BYTES - SMALL_VALUE_BYTES, address, length, stream);
    queue(write_value, stream, values_on_device + slot, 1u, 0u);
  }

  // Write out the values that have landed. At the end, pass over those that never will.
  void collect_values(bool is_final) {
    for (;;) {
      Locked locked;
      if (values_.empty() || !(is_final || landed(values_[0].slot))) return;
      auto [log, event, slot, length] = values_[0];
      values_.pop_front();
      auto* data = reinterpret_cast<const char*>(values_on_host + slot + VALUE_SLOT_BYTES - SMALL_VALUE_BYTES);
      if (landed(slot)) log->append_value(event, data, length);
    }
  }

 private:
  struct Value {
    std::shared_ptr<Log> log;
    Word event, slot, length;
  };

  std::atomic_ref<u32> landed(Word slot) const {
    return std::atomic_ref(*reinterpret_cast<u32*>(values_on_host + slot));
  }

  template <class... Arguments>
  static int call(Word function, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  // Python judges a status. The death of the context is no failure of ours, and torch tells the program of it.
  void queue(Word function, auto... arguments) const {
    Word current = 0;
    call(get_context, &current);
    if (current != context) call(push_context, context);
    int status = call(function, arguments...);
    if (current != context) call(pop_context, &current);
    if (!status) return;
    InPython in_python;
    python.get().attr("check_status")(status);
  }

  // As `Launch` in devices/cuda/kernel.py does.
  template <int N>
  void launch(Word kernel, std::span<const Digested> tensors, Word event, Word stream, Word scratch) const {
    Launch<N> launch{event, u64(issued->take(tensors.size())),      reinterpret_cast<Scratch*>(scratch),
                     {},    reinterpret_cast<char*>(marker_buffer), tensors.size(),
                     {}};
    Word bytes = 1, grid = 0;
    for (const auto& tensor : tensors) bytes += tensor.walk.count * tensor.itemsize;
    for (size_t at = 0; at < tensors.size(); at++) {
      const auto& [position, element, storage, offset, itemsize, walk] = tensors[at];
      Word size = walk.count * itemsize, lanes = 16 / itemsize;
      Word blocks = std::max<Word>(1, std::min<Word>(size / ROUND_BYTES, full_grid * (size + 1) / bytes));
      Item& item = launch.item[at] = {u64(offset), u64(walk.count),
                                      element,     u32(walk.dims.size()),
                                      position,    u32(grid),
                                      u32(blocks), walk.dims[0].stride == 1,
                                      {},          {},
                                      {}};
      for (size_t dim = 0; dim < walk.dims.size(); dim++) {
        item.size[dim] = walk.dims[dim].size, item.stride[dim] = walk.dims[dim].stride;
        item.step[dim] = walk.dims[dim].step();
        if (dim && item.stride[dim] % lanes) item.vectors_fit = false;
      }
      launch.storage[at] = reinterpret_cast<const char*>(storage);
      grid += blocks;
    }
    void* parameters = &launch;
    queue(launch_kernel, kernel, u32(grid), 1u, 1u, u32(THREADS), 1u, 1u, 0u, stream, &parameters, Word(0));
  }

  Cache<Word> scratch_;
  std::deque<Value> values_;  // on their way
  Word values_taken_ = 0;
};

}  // namespace dispatchdbg
