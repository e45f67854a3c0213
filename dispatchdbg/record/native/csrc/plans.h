// Call plans, which plans.py makes, and the scan of a call that finds its plan.
//
// A plan is generic in sizes and numbers. Its key holds the op, and each tensor's dtype, device and rank. The rest of
// a call only fills holes in the plan's text, so a new shape costs one entry in the log and no call of Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "gpu.h"
#include "log.h"
#include "storages.h"

namespace dispatchdbg {

enum class Route {
  kUnrecorded,  // go on to the kernel. The ops inside it are seen
  kPython,      // `Recorder.record` records it
  kNative,
};

enum class Covers { kNothing, kExtentIfDense, kExtent };  // the bytes of a mutated output that replay rewrites

struct OutputPlan {
  int element;  // how its digest reads it, as a position in ELEMENTS, or -1 for no digest
  bool is_complex;
  Covers covers;
  Word stored_up_to;  // a result of at most this many bytes may steer the program, so it is stored when it is read
};

struct OutputSpec {
  std::string entry;  // holes: each output's layout
  std::vector<OutputPlan> outputs;
};

struct CallPlan {
  explicit CallPlan(py::object plan) : python(std::move(plan)) {}

  PythonRef python;
  Route route = Route::kPython;
  std::string entry;      // holes: each input's layout, then the numbers. It ends before the thread's name
  std::string amendment;  // if there is one, it has the holes for the numbers, and is written for each event
  c10::Device device = c10::kCPU;
  std::shared_ptr<Gpu> gpu;
  bool computes = false, allocates = false;
  bool draws = false;                  // from its device's default generator, whose state is to be stored
  bool may_be_direct = false;          // whether Python asked for unwritten memory by name is to be recorded
  bool reads_precision = false;        // its settings include those that lie outside at::Context's own bytes
  Word settings = 0;                   // plans with the same number read the same settings
  Word most_written = INT64_MAX;       // a call that writes a tensor of more bytes is Python's
  std::vector<size_t> reads, written;  // positions among the inputs
  std::vector<bool> fresh;             // for each result, whether it is more than a mutated argument again
  Cache<OutputSpec> outputs;
  Word serial = serial_numbers.take();
};

// A plan with its holes filled: one thread's call at one size, with the outputs that it last had.
struct Call {
  std::shared_ptr<CallPlan> plan;
  std::shared_ptr<Entry> entry = {};
  std::string amendment = {};
  Key outputs_key{};
  std::shared_ptr<OutputSpec> spec = {};
  Entry outputs = {};
};

// Whether a tensor is strided memory on the CPU or a GPU, and nothing more.
inline bool is_plain(const c10::TensorImpl& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet plain({Key::CPU, Key::CUDA, Key::ADInplaceOrView, Key::AutogradCPU, Key::AutogradCUDA,
                                       Key::AutocastCPU, Key::AutocastCUDA, Key::Conjugate, Key::Negative});
  return !(tensor.key_set().raw_repr() & ~plain.raw_repr()) && tensor.has_storage() &&
         !tensor.has_symbolic_sizes_strides();
}

inline bool equals_default(const c10::Argument& parameter, const c10::IValue& value) {
  const auto& fallback = parameter.default_value();
  return fallback && !value.isTensor() && *fallback == value;
}

// Of an optional parameter, the kind that it has when it is given.
inline c10::TypeKind kind_of(const c10::Argument& parameter) {
  const c10::Type* type = parameter.real_type().get();
  return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0)->kind() : type->kind();
}

// A dtype, a layout or a memory format is an integer here, and a name in the trace.
inline bool is_enumeration(const c10::Argument& parameter) {
  using Kind = c10::TypeKind;
  Kind kind = kind_of(parameter);
  return kind == Kind::ScalarTypeType || kind == Kind::LayoutType || kind == Kind::MemoryFormatType;
}

// The arguments or the outputs of one call, taken apart. A thread uses its own again and again.
struct Scan {
  Key key;
  Words layouts;  // each tensor's sizes, strides and offset
  Words numbers;  // the integers and the finite floats
  std::vector<c10::TensorImpl*> tensors;
  std::vector<StorageState*> states;  // of the tensors, once they have been looked up
  bool is_understood;                 // if not, the call is Python's

  void restart(auto... first) {
    key = Key(first...), layouts.clear(), numbers.clear(), tensors.clear(), states.clear();
    is_understood = true;
  }

  // The trace leaves out an argument that has its default value, so such an argument is part of the key.
  static bool has_holes(const c10::Argument& parameter, const c10::IValue& value) {
    return !equals_default(parameter, value) && !(value.isInt() && is_enumeration(parameter));
  }

  void add(const c10::IValue& value, bool as_holes) {
    if (value.isTensor()) add_tensor(value.toTensor(), as_holes);
    else if (value.isInt()) add_number(kInteger, value.toInt(), as_holes);
    else if (value.isNone()) key.add(kNone);
    else if (value.isBool()) key.add(kBool, value.toBool());
    else if (value.isDouble()) add_float(value.toDouble(), as_holes);
    else if (value.isList()) add_list(value.toListRef(), as_holes);
    else if (value.isDevice()) add_device(value.toDevice());
    else if (value.isString()) add_text(value.toStringRef());
    else if (value.isObject()) key.add(kObject);
    else is_understood = false;
  }

  void add_tensor(const at::Tensor& tensor, bool as_holes = false) {
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!tensor.defined()) return void(key.add(kNone));
    if (impl.is_wrapped_number()) return add_wrapped(tensor, as_holes);
    if (!is_plain(impl)) return void(is_understood = false);
    key.add(kTensor | Word(tensor.scalar_type()) << 8 | impl.is_conj() << 16 | impl.is_neg() << 17 |
            (impl.device().index() + 1) << 20 | impl.dim() << 32);
    for (auto part : {impl.sizes(), impl.strides()})
      for (Word word : part) layouts.add(word);
    layouts.add(impl.storage_offset());
    tensors.push_back(&impl);
  }

 private:
  enum Tag : Word { kNone, kBool, kInteger, kFloat, kList, kDevice, kText, kTensor, kObject, kHole = 16 };

  void add_number(Tag tag, Word bits, bool as_hole) {
    if (as_hole) key.add(tag | kHole), numbers.add(bits);
    else key.add(tag, bits);
  }

  void add_float(double value, bool as_hole) {
    add_number(kFloat, std::bit_cast<Word>(value), as_hole && std::isfinite(value));
  }

  void add_list(c10::ArrayRef<c10::IValue> items, bool as_holes) {
    key.add(kList | items.size() << 8);
    for (const auto& item : items) add(item, as_holes);
  }

  void add_text(const std::string& text) {
    key.add(kText | text.size() << 8);
    key.add_bytes(text.data(), text.size());
  }

  // "cuda" means the current GPU.
  void add_device(c10::Device device) {
    bool is_current = device.is_cuda() && !device.has_index() && c10::impl::hasDeviceGuardImpl(c10::kCUDA);
    key.add(kDevice, device.type(), device.index(),
            is_current ? c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index() : 0);
  }

  // A Python number that was given for a tensor, as in `x + 1`. The trace has the number.
  void add_wrapped(const at::Tensor& number, bool as_hole) {
    auto type = number.scalar_type();
    if (!is_plain(*number.unsafeGetTensorImpl()) || !number.is_cpu()) is_understood = false;
    else if (type == c10::kLong) add_number(kInteger, *static_cast<const Word*>(number.const_data_ptr()), as_hole);
    else if (type == c10::kDouble) add_float(*static_cast<const double*>(number.const_data_ptr()), as_hole);
    else if (type == c10::kBool) key.add(kBool, *static_cast<const bool*>(number.const_data_ptr()));
    else is_understood = false;
  }
};

}  // namespace dispatchdbg
