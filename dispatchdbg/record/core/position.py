"""Where in the program an event happens. `callsite` works that out."""

from dispatchdbg.model.events import Frame, Phase


class Site:
    """A stack of the user's frames, and the module that is running. Equal sites are one object."""

    __slots__ = ("module", "stack")

    def __init__(self, stack: list[Frame], module: str | None) -> None:
        self.stack, self.module = stack, module


class Position:
    """A site and a moment. `phase` is one of the three numbers below, and `forward` is an event's index or -1."""

    __slots__ = ("forward", "phase", "site", "step")

    def __init__(self, site: Site, phase: int, forward: int, step: int) -> None:
        self.site, self.phase, self.forward, self.step = site, phase, forward, step


NOWHERE = Site([], None)
FORWARD, BACKWARD, OPTIMIZER = map(list(Phase).index, (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER))
