// Standing in the dispatcher: one kernel for each op on BackendSelect, a key that every call passes and that lies just
// below that of dispatch modes. An op that is only composite gets none, so its parts are seen.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "support.h"

namespace dispatchdbg {

void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

// There is one in a process. Only `redispatch` and `has_pending` may be called without the GIL.
class Registry {
 public:
  // What the op would have done with no recording.
  void redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const {
    const Chained& chained = *chained_;
    if (auto found = chained.find(op); found != chained.end()) found->second->callBoxed(op, keys, stack);
    else op.redispatchBoxed(keys & kBelow, stack);
  }

  bool has_pending() const { return has_pending_; }

  // It grows whenever an op may have come to mean something else, so plans go by it.
  Word generation() const { return generation_; }

  void install() {
    if (!listening_) listening_ = dispatcher().addRegistrationListener(std::make_unique<Listener>(*this));
    claim_pending();
  }

  void uninstall() {
    listening_.reset();
    claims_.clear();
    Locked locked;
    pending_.clear();
    has_pending_ = false;
  }

  // The ops that were defined or deleted since the last call. The dispatcher is locked while it tells of one.
  void claim_pending() {
    std::vector<c10::OperatorName> names;
    if (Locked locked; has_pending_.exchange(false)) names.swap(pending_);
    for (const auto& name : names) release(name), claim(name);
  }

  void release(const c10::OperatorName& name) { generation_ += claims_.erase(name); }

  void claim(const c10::OperatorName& name) {
    auto op = dispatcher().findSchema(name);
    if (!listening_ || !op) return;
    bool is_composite = op->hasKernelForDispatchKey(Key::CompositeImplicitAutograd);
    if (is_composite && !has_own_kernels(*op)) return release(name);
    generation_ += is_composite;  // a new kernel may have ended its running as parts
    if (claims_.contains(name)) return;
    chain(*op);
    Silence silence;  // of "Overriding a previously registered kernel"
    c10::WarningUtils::WarningHandlerGuard silenced(&silence);
    claims_.emplace(
        name, dispatcher().registerImpl(name, Key::BackendSelect, c10::KernelFunction::makeFromBoxedFunction<&kernel>(),
                                        std::nullopt, nullptr, "dispatchdbg"));
  }

 private:
  using Key = c10::DispatchKey;
  using Chained = ska::flat_hash_map<c10::OperatorHandle, std::shared_ptr<c10::SafeKernelFunction>>;
  static constexpr c10::DispatchKeySet kBelow{c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect};

  struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  };

  struct Listener : c10::OpRegistrationListener {
    explicit Listener(Registry& registry) : registry(registry) {}
    void onOperatorDeregistered(const c10::OperatorHandle& op) override { onOperatorRegistered(op); }
    void onOperatorRegistered(const c10::OperatorHandle& op) override {
      Locked locked;
      registry.pending_.push_back(op.operator_name());
      registry.has_pending_ = true;
    }
    Registry& registry;
  };

  static c10::Dispatcher& dispatcher() { return c10::Dispatcher::singleton(); }

  static bool has_own_kernels(const c10::OperatorHandle& op) {
    return op.hasKernelForAnyDispatchKey(kBelow) || op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
           op.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional) ||
           op.hasKernelForDispatchKey(Key::CompositeImplicitAutogradNestedTensor);
  }

  // A factory op has a kernel on this key already, which picks its device. Ours calls that one.
  // Other threads read the table with no lock, so a change makes a new one, and the old ones stay.
  void chain(const c10::OperatorHandle& op) {
    bool has_kernel = op.hasKernelForDispatchKey(Key::BackendSelect);
    const Chained& current = *chained_;
    auto found = current.find(op);
    if (found == current.end() ? !has_kernel : has_kernel && op.operator_name().name.starts_with("aten::")) return;
    Chained& changed = tables_.emplace_back(current);
    changed.erase(op);
    if (has_kernel)
      changed[op] = std::make_shared<c10::SafeKernelFunction>(op.getComputedKernelForDispatchKey(Key::BackendSelect));
    chained_ = &changed;
  }

  std::list<Chained> tables_{1};
  std::atomic<const Chained*> chained_ = &tables_.front();
  std::optional<c10::RegistrationHandleRAII> listening_;
  std::unordered_map<c10::OperatorName, c10::RegistrationHandleRAII> claims_;
  std::vector<c10::OperatorName> pending_;
  std::atomic<bool> has_pending_ = false;
  std::atomic<Word> generation_ = 0;
};

inline Registry& registry = *new Registry;  // never destroyed: threads may run ops while the process exits

}  // namespace dispatchdbg
