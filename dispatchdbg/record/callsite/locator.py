"""Working out an event's position from the Python stack and from autograd's state."""

from collections.abc import Callable
from types import FrameType

import torch

from dispatchdbg import torch_compat
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.callsite.origins import Origins
from dispatchdbg.record.callsite.sites import Sites
from dispatchdbg.record.core import BACKWARD, FORWARD, NOWHERE, OPTIMIZER, Position, Recorder

_current_node = torch_compat.current_autograd_node
_NO_PASS = -2  # no backward pass has this id, and -1 stands for the forward


class Locator:
    """Owns the sites and the links from backward to forward. Each hook asks it for the position of its event."""

    def __init__(self, recorder: Recorder, origins: Origins, model_freed: Callable[[], None] = lambda: None) -> None:
        self._recorder, self._origins = recorder, origins
        self.sites = Sites(lambda stack: recorder.session.add_sources(frames.sources_of(stack)), model_freed)
        self.nodes_made = self._origins.made_inside
        recorder.add_observer(self._origins)

    def event_of(self, node: object) -> int | None:
        """The one that made an autograd node."""
        return origin.event if (origin := self._origins.find(node, _NO_PASS)) else None

    def position(self, frame: FrameType | None) -> Position:
        step = self._recorder.step
        try:
            site, node = self.sites.locate(frame)[0], _current_node()
            if node is not None:
                origin = self._origins.find(node, torch_compat.current_backward_pass())
                if not site.stack:  # no hook or custom backward of the user's is running
                    site = origin.site if origin else self.sites.backward_call()
                return Position(site, BACKWARD, origin.event if origin else -1, step)
            if not site.stack and torch_compat.current_backward_pass() >= 0:  # a callback at its end, as DDP has
                return Position(self.sites.backward_call(), BACKWARD, -1, step)
            # A closure turns grad back on.
            in_step = self._recorder.optimizer_step is not None and not torch.is_grad_enabled()
            return Position(site, OPTIMIZER if in_step else FORWARD, -1, step)
        except Exception as error:
            self._recorder.session.abandon(error)
            return Position(NOWHERE, FORWARD, -1, step)
