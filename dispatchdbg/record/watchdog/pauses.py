"""How long the watcher sleeps between looks. Every rank has one, so an idle watcher must cost next to nothing."""

import time

_SHORTEST_S, _LONGEST_S = 0.015, 0.1
_SHARE_OF_IDLE_TIME = 1 / 16


class Pauses:
    """Owns the time at which a loop last had work."""

    def __init__(self) -> None:
        self._worked = time.monotonic()

    def after(self, *, has_more: bool = False, had_work: bool = False) -> float:
        """The pause after a turn. There is none while more work is waiting."""
        now = time.monotonic()
        if has_more or had_work:
            self._worked = now
        if has_more:
            return 0.0
        return min(max((now - self._worked) * _SHARE_OF_IDLE_TIME, _SHORTEST_S), _LONGEST_S)
