"""Whether Python code asked for unwritten memory by name.

C++ code allocates through the same ops, and then fills the memory through a pointer: `at::tensor` does, and so do
extensions. No op shows that write, so only memory that Python asked for can be taken for unwritten.
"""

import dis
import re
from functools import lru_cache
from types import CodeType, FrameType

_ALLOCATORS = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize_(as_)?|new|\w*Tensor")
_FORWARDERS = frozenset({"__torch_function__", "__torch_dispatch__", "__call__"})
# These run a pass on unwritten tensors, to warm up or to learn shapes, and drop the results.
_DRY_RUNS = ("torch.cuda.graphs", "torch.distributed.pipelining")
_LOADS_A_NAME = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")


def is_direct(frame: FrameType | None) -> bool:
    while frame is not None:
        if _calls_an_allocator(frame.f_code, frame.f_lasti):
            return not str(frame.f_globals.get("__name__")).startswith(_DRY_RUNS)
        frame = frame.f_back if frame.f_code.co_name in _FORWARDERS else None
    return False


@lru_cache(maxsize=4096)
def _calls_an_allocator(code: CodeType, offset: int) -> bool:
    """The callee is the last name that was loaded by an expression which begins where the call does."""
    *earlier, call = (item for item in dis.get_instructions(code) if item.offset <= offset)
    loads = (item for item in reversed(earlier) if item.opname.startswith(_LOADS_A_NAME))
    names = (str(item.argval) for item in loads if _start(item) == _start(call))
    name = next(names, "")
    return bool(_ALLOCATORS.fullmatch(next(names, "") if name in ("default", "memory_format") else name))


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
