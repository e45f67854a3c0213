// A boxed call's arguments and results as the Python values that a dispatch mode would get. All of it needs the GIL.
#pragma once

#include <torch/csrc/DynamicTypes.h>

#include "plans.h"

namespace dispatchdbg {

inline py::object to_python(const c10::Argument& parameter, const c10::IValue& value) {
  if (!value.isInt() || !is_enumeration(parameter)) return torch::jit::toPyObject(value);
  c10::TypeKind kind = kind_of(parameter);
  if (kind == c10::TypeKind::MemoryFormatType) return py::cast(value.toMemoryFormat());
  void* named = kind == c10::TypeKind::LayoutType ? static_cast<void*>(torch::getTHPLayout(value.toLayout()))
                                                  : torch::getTHPDtype(value.toScalarType());
  return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(named));
}

// The op, its positional arguments and its keywords. Defaults are left out where a Python call could leave them out.
inline py::tuple call_to_python(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  const auto& parameters = op.schema().arguments();
  size_t given = 0;
  for (size_t at = 0; at < values.size(); at++)
    if (!parameters[at].kwarg_only() && !equals_default(parameters[at], values[at])) given = at + 1;
  py::tuple args(given);
  py::dict kwargs;
  for (size_t at = 0; at < values.size(); at++) {
    if (at < given) args[at] = to_python(parameters[at], values[at]);
    else if (!equals_default(parameters[at], values[at]))
      kwargs[parameters[at].name().c_str()] = to_python(parameters[at], values[at]);
  }
  return py::make_tuple(op.operator_name().name, op.operator_name().overload_name, args, kwargs);
}

// Python gets an alias of a tensor. Its Python object would stay with it, and torch may be about to give it one of
// another class, as for a Parameter. `torch_compat.identity_of` reads the attribute.
inline py::object result_to_python(const c10::IValue& value) {
  if (value.isList()) {
    py::list items;
    for (const auto& item : value.toListRef()) items.append(result_to_python(item));
    return items;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return torch::jit::toPyObject(value);
  py::object alias = py::cast(at::Tensor(value.toTensor().variable_data()));
  alias.attr("_stands_for") = Word(value.unsafeToTensorImpl());
  return alias;
}

inline py::object results_to_python(c10::ArrayRef<c10::IValue> values) {
  py::tuple results(values.size());
  for (size_t at = 0; at < values.size(); at++) results[at] = result_to_python(values[at]);
  return values.empty() ? py::none() : values.size() == 1 ? results[0] : py::object(results);
}

}  // namespace dispatchdbg
