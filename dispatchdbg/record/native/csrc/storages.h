// Which bytes of each storage a replay will have. The fields are those of `StorageState` in core/storages.py,
// and Python reads and writes these very ones.
#pragma once

#include "support.h"

namespace dispatchdbg {

struct Extent {
  Word start = 0, stop = 0;
};

// The first byte of its storage that a tensor covers, and the one after its last.
inline Extent extent_of(const c10::TensorImpl& tensor) {
  if (!tensor.numel()) return {};
  Word last = tensor.storage_offset(), itemsize = tensor.itemsize();
  auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); dim++) last += (sizes[dim] - 1) * strides[dim];
  return {tensor.storage_offset() * itemsize, (last + 1) * itemsize};
}

// Moving to a new epoch invalidates all the storages of a device at once.
struct DeviceMemory {
  Word epoch = 0;
  std::string invalidated_by = SOURCE_OUTSIDE;
};

// Each method needs the lock.
struct StorageState : std::enable_shared_from_this<StorageState> {
  StorageState(Word id, Word address, Word nbytes, const DeviceMemory* memory)
      : id(id), address(address), nbytes(nbytes), memory(memory) {}

  Word id, address, nbytes;
  const DeviceMemory* memory;
  Word epoch = memory->epoch, all_valid_in = -1;
  bool is_digested = false, is_shared = false;
  bool is_watched = false;  // an observer must hear of each op on it
  std::vector<Word> ranges = {};
  std::string source = SOURCE_OUTSIDE;
  std::optional<std::vector<std::pair<std::pair<Word, Word>, uint64_t>>> fingerprints = {};  // only Python uses them

  void invalidate(std::string_view why) {
    all_valid_in = -1, epoch = memory->epoch, source = why, is_digested = false;
    ranges.clear();
  }

  void catch_up() {
    if (epoch != memory->epoch) invalidate(memory->invalidated_by);
  }

  bool is_valid(Extent extent) const {
    if (all_valid_in == memory->epoch || extent.start == extent.stop) return true;
    size_t at = std::ranges::upper_bound(ranges, extent.start) - ranges.begin();
    return epoch == memory->epoch && at % 2 && extent.stop <= ranges[at];
  }

  void mark_valid(Extent extent) {
    if (all_valid_in == memory->epoch) return;
    catch_up();
    is_digested = false;
    auto left = std::ranges::lower_bound(ranges, extent.start), right = std::ranges::upper_bound(ranges, extent.stop);
    bool opens = (left - ranges.begin()) % 2 == 0, closes = (right - ranges.begin()) % 2 == 0;
    auto at = ranges.erase(left, right);
    if (closes) at = ranges.insert(at, extent.stop);
    if (opens) ranges.insert(at, extent.start);
    if (ranges.size() == 2 && ranges[0] == 0 && ranges[1] == nbytes) all_valid_in = epoch;
  }
};

// Whether only torch can write a storage. Memory that is mapped, pinned or another library's has a context.
inline bool is_private(const c10::TensorImpl& tensor) {
  auto* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  const c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
#if TORCH_RELEASE < 210
  if (storage->pyobj_slot()->_unchecked_untagged_pyobj()) return false;  // Python must see to `hand_over`
#endif
  return storage->resizable() && data.get() == data.get_context();
}

// Each method needs the lock, except `sweep`.
class Storages {
 public:
  Word newest = 0;

  const std::shared_ptr<DeviceMemory>& memory_of(c10::Device device) {
    auto& memory = memories_[device];
    return memory ? memory : memory = std::make_shared<DeviceMemory>();
  }

  // Null for a storage that is new to the recording. One that was resized is new.
  // A state lasts as long as its storage does, at that size.
  StorageState* find(const c10::TensorImpl& tensor) const {
    auto* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
    auto found = known_.find(storage);
    if (found == known_.end()) return nullptr;
    const auto& state = found->second.state;
    return state->address == address_of(*storage) && state->nbytes == Word(storage->nbytes()) ? state.get() : nullptr;
  }

  StorageState* adopt(const c10::TensorImpl& tensor) {
    auto* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
    auto state = std::make_shared<StorageState>(++newest, address_of(*storage), storage->nbytes(),
                                                memory_of(tensor.device()).get());
    known_.emplace(storage, Known{tensor.unsafe_storage().getWeakStorageImpl(), state}).first->second.state = state;
    return state.get();
  }

  // Before torch 2.10, a weak pointer keeps a dead storage's Python object alive, which crashes whoever uses that.
  // So such an object takes the pointer's place, and must `forget` its storage. False if it need not.
  bool hand_over(const c10::StorageImpl* storage) {
    auto found = known_.find(storage);
    return found != known_.end() && std::exchange(found->second.storage, std::nullopt);
  }

  void forget(const c10::StorageImpl* storage) { known_.erase(storage); }

  // Forget the storages that are gone. Dropping one may need the GIL, so that happens after the lock is released.
  void sweep() {
    Table all;
    Locked locked;
    if (!needs_sweep()) return;
    all.swap(known_);
    known_.reserve(all.size());
    for (auto& [storage, known] : all)
      if (!known.storage || !known.storage->expired()) known_.emplace(storage, std::move(known));
    sweep_at_ = 2 * known_.size() + 256;
  }

  // The bytes and the ids of a device's storages that the program still holds.
  std::pair<Word, std::vector<Word>> alive(const DeviceMemory* memory) const {
    std::pair<Word, std::vector<Word>> found;
    for (const auto& [storage, known] : known_) {
      const StorageState& state = *known.state;
      if (state.memory != memory || (known.storage && known.storage->expired())) continue;
      if (state.nbytes == Word(storage->nbytes())) found.first += state.nbytes, found.second.push_back(state.id);
    }
    return found;
  }

  bool needs_sweep() const { return known_.size() >= sweep_at_; }

 private:
  // The public accessors would copy a storage that is shared until it is written.
  static Word address_of(c10::StorageImpl& storage) { return Word(storage._mutable_data_ptr_no_checks().get()); }

  struct Known {
    // It lets the memory go, but keeps the key from being used again.
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
    std::shared_ptr<StorageState> state;
  };
  using Table = ska::flat_hash_map<const c10::StorageImpl*, Known>;
  Table known_;
  std::unordered_map<c10::Device, std::shared_ptr<DeviceMemory>> memories_;
  size_t sweep_at_ = 0;
};

}  // namespace dispatchdbg
