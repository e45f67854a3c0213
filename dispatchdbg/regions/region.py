"""What a recording knows of a function that torch.compile made. It needs none of torch's compiler."""

from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType

import torch

from dispatchdbg.model.graph import Graph
from dispatchdbg.ops.arguments import Undecodable
from dispatchdbg.store import limits


@dataclass(eq=False)
class Region:
    """It lives as long as the compiled function, and so serves later recordings too."""

    graph: Graph | None = None
    refusal: str = ""  # why there is no graph
    captured: list[torch.Tensor] = field(default_factory=list)  # inputs that dynamo does not pass
    sources: dict[str, dict[str, str]] = field(default_factory=dict)  # the text of its nodes' lines
    code: CodeType | None = None  # of the Python function
    impurity: str | None = None  # why that function may not be called a second time
    # For each gradient that its backward is given: the output of the autograd node, and the name in the trace.
    tangents: list[tuple[int, str]] | None = None

    @cached_property
    def data(self) -> bytes:
        assert self.graph is not None
        return self.graph.to_bytes()

    def check_size(self) -> None:
        """Raises Undecodable if a reader would refuse the graph."""
        try:
            limits.json_object(self.data.decode(), "its graph")
        except limits.Malformed as refusal:
            raise Undecodable(f"it has {refusal}") from None

    @cached_property
    def device(self) -> torch.device:
        return torch.device(self.graph.device if self.graph else "cpu")

    @cached_property
    def draws(self) -> bool:
        return bool(self.graph and self.graph.draws)

    @cached_property
    def is_built_in(self) -> bool:
        """Whether any replay can run its graph. If not, its results are stored."""
        return bool(self.graph and self.graph.is_built_in)
