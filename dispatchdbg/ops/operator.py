"""What an operator does to its arguments. It comes from the schema, corrected where schemas are known to lie."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model import traits
from dispatchdbg.model.events import Access, Role
from dispatchdbg.torch_compat import DispatchKey

_BUILT_IN = frozenset({"aten", "prims"})

_ALLOCATES = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|_efficientzerotensor|_empty_\w+_quantized")
# No values move, though the schema declares no view. record_stream is even declared a write.
_TOUCHES_NO_VALUES = re.compile(
    r"_unsafe_view|unsafe_(split|chunk)\w*|record_stream|set_(data)?|resize_(as_)?|_resize_output_|lift(_fresh)?"
    r"|(sym_)?(size|stride|numel|storage_offset|is_contiguous)|(sparse_|dense_)?dim|_dim[IV]|_nnz"
    r"|is_(pinned|same_size|set_to|coalesced|contiguous|strides_like_format|non_overlapping_and_dense)"
    r"|_has_same_storage_numel|_fused_sdp_choice|_use_(cudnn|miopen)_\w+|_assert_(tensor_metadata|scalar)|sym_constrain_\w+"
    r"|_nnpack_available|_batch_norm_impl_index"
)
_READS_SHAPE_ONLY = re.compile(r"\w+_like|new_\w+|_new_zeros_with_same_feature_meta")
_OVERWRITES = re.compile(
    r"(_foreach_)?(copy|zero)_|(fill|normal|uniform|bernoulli|random|exponential|cauchy|geometric|log_normal)_"
    r"|_philox_(normal|uniform)_"
)
_UPDATES_STATISTICS = re.compile(r"(native|cudnn|miopen)_batch_norm|batch_norm_(update_stats|gather_stats\w*)")
_UNDECLARED_WRITES = {("_cudnn_rnn", "dropout_state"), ("_cudnn_rnn_backward", "reserve")}
_ONLY_TENSORS = frozenset({torch.Tensor, type(None)})


class Operator:
    """One overload. Get it from `operator_of`."""

    def __init__(self, func: Any) -> None:
        schema = self.schema = torch_compat.schema_of(func)
        self.func = func
        self.call = torch_compat.entry_point(func)
        self.name = str(func)
        self.namespace, _, self.base = schema.name.partition("::")
        self.overload = self.name.rpartition(".")[2]
        self.parameters = {argument.name: argument for argument in schema.arguments}
        self.role = self._role()
        tags = func.tags
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.pointwise = torch.Tag.pointwise in tags
        self.is_transfer = self.base in traits.TRANSFERS
        self.leaves_unwritten = self.role == Role.ALLOCATE or self.base in ("resize_", "resize_as_")
        self.is_collective = self.namespace in traits.COLLECTIVE_NAMESPACES
        self.family = traits.base_name(self.name)  # its name in the tables of traits and rules
        is_custom = self.role == Role.OPAQUE and not self.is_collective
        self.calls_ops = is_custom or self.family in traits.AUTOCAST_INSIDE
        self.is_composite = self.has_kernel(DispatchKey.CompositeImplicitAutograd)
        self.only_views = self.role == Role.VIEW and func.is_view and not self.is_composite
        # Such an op counts on the ops inside it to bump version counters.
        self.bumps_inside = (
            schema.is_mutable and self.role == Role.COMPUTE and not self.has_kernel(DispatchKey.ADInplaceOrView)
        )
        # A result that is a mutated argument again is listed once, under the argument's name.
        self.fresh = [self.role == Role.VIEW or not _is_written(result) for result in schema.returns]
        self.is_in_place = traits.is_in_place(self.name)
        self._all_fresh = all(self.fresh)
        self._accesses = {name: self._access(parameter) for name, parameter in self.parameters.items()}

    def _role(self) -> Role:
        if self.namespace in ("profiler", "prim") or self.base in ("_coalesced_", "_indices", "_values"):
            return Role.VIEW
        if self.base in traits.TOUCHES_FILES:
            return Role.OPAQUE
        if self.namespace not in _BUILT_IN:
            has_tensors = any("Tensor" in str(value.type) for value in (*self.schema.arguments, *self.schema.returns))
            return Role.OPAQUE if has_tensors else Role.VIEW  # a library may ask for its version through an op
        if _ALLOCATES.fullmatch(self.base):
            return Role.ALLOCATE
        # A composite "view", such as `to` or `reshape`, may copy; it is opened, and its parts say which.
        is_view = self.func.is_view or torch.Tag.inplace_view in self.func.tags
        return Role.VIEW if is_view or _TOUCHES_NO_VALUES.fullmatch(self.base) else Role.COMPUTE

    def has_kernel(self, key: DispatchKey) -> bool:
        try:
            return bool(torch_compat.has_kernel(self.func.name(), key))
        except RuntimeError:  # TorchScript's own ops are not in the dispatcher
            return False

    @property
    def is_replaced(self) -> bool:
        """Whether Python code has replaced its CPU kernel, which then serves every dtype."""
        return replacement_key(self.func.name()) in torch_compat.python_kernels()

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}

    def access(self, name: str, arguments: Mapping[str, Any]) -> Access:
        return self._accesses[name] or (Access.UPDATE if arguments.get("training", True) else Access.READ)

    def _access(self, parameter: Any) -> Access | None:
        """None for running statistics, which only training updates."""
        name = parameter.name
        if self.role in (Role.VIEW, Role.ALLOCATE):
            return Access.NONE
        if self.is_collective:
            return self._collective_access(parameter)
        if _is_written(parameter):
            overwritten = self.role == Role.COMPUTE and (parameter.is_out or _OVERWRITES.fullmatch(self.base))
            return Access.WRITE if overwritten else Access.UPDATE
        if name in ("running_mean", "running_var") and _UPDATES_STATISTICS.fullmatch(self.base):
            return None
        if (self.base, name) in _UNDECLARED_WRITES:
            return Access.UPDATE
        shape_only = self.role == Role.COMPUTE and name == "self" and _READS_SHAPE_ONLY.fullmatch(self.base)
        return Access.NONE if shape_only else Access.READ

    def _collective_access(self, parameter: Any) -> Access:
        """c10d's schemas declare no writes, but its argument names tell."""
        if "barrier" in self.base:
            return Access.NONE
        if parameter.name.startswith("out") or "recv" in self.base:
            return Access.WRITE
        if self.namespace == "c10d":
            only_sent = parameter.name.startswith("input") or self.base in ("send", "check_for_nan")
            return Access.READ if only_sent else Access.UPDATE
        in_place = _is_written(parameter) or self.base.endswith("_") or self.base == "batch_p2p_ops"
        return Access.UPDATE if in_place else Access.READ

    def results(self, result: Any) -> Iterator[tuple[str, Any]]:
        """Each new thing that a call returned, named by its position."""
        returned = (result,) if len(self.fresh) == 1 else result or ()
        for position, (fresh, value) in enumerate(zip(self.fresh, returned, strict=False)):
            if fresh:
                yield from leaves(str(position), value)

    def result_tensors(self, result: Any) -> list[torch.Tensor]:
        """The tensors of `results`, without the cost of naming them."""
        if isinstance(result, torch.Tensor):
            return [result] if self.fresh[0] else []
        if result is None or type(result) is float:
            return []
        if type(result) in (tuple, list) and self._all_fresh and _ONLY_TENSORS.issuperset(map(type, result)):
            return [value for value in result if value is not None]
        return [value for _, value in self.results(result) if isinstance(value, torch.Tensor)]


def replacement_key(qualified_name: str, backend: str = "CPU") -> str:
    """How `torch_compat.python_kernels` names an op's kernel."""
    return f"{qualified_name.replace('::', '/')}/{backend}"


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from leaves(f"{name}[{position}]", item)
    elif value is not None:
        yield name, value


OPERATORS: dict[int, Operator] = {}  # by id: an overload hashes in Python, and its Operator keeps it alive


def operator_of(func: Any) -> Operator:
    known = OPERATORS.get(id(func))
    return known or OPERATORS.setdefault(id(func), Operator(func))
