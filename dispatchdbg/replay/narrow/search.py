"""The search for the fewest nodes of a region that still go wrong when compiled.

Invariant: `variant` always shows the failure. Each attempt costs a compilation, so large pieces are left out first.
"""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from dispatchdbg.model.findings import FindingKind
from dispatchdbg.replay.ipc.client import OutOfTime
from dispatchdbg.replay.isolate.messages import Symptom
from dispatchdbg.replay.narrow.client import IsolatedRegion
from dispatchdbg.replay.narrow.messages import Variant

_T = TypeVar("_T")


class Narrowing:
    def __init__(self, region: IsolatedRegion, symptom: Symptom) -> None:
        self._region, self.symptom = region, symptom
        self.variant, self.finished = Variant(), False

    @property
    def kept(self) -> list[int]:
        return list(range(self._region.loaded.nodes)) if self.variant.kept is None else self.variant.kept

    def run(self) -> None:
        with contextlib.suppress(OutOfTime):
            if not self._region.loaded.is_dynamic:
                self.variant = Variant(static=True)
            else:
                self._adopt(Variant(static=True))
            _fewest(self.kept, lambda kept: self._adopt(self.variant._replace(kept=kept)))
            if self.variant.kept is not None:
                outputs = self._region.ask("outputs", kept=self.kept)
                _fewest(outputs, lambda fewer: self._adopt(self.variant._replace(outputs=fewer)))
                # Without those outputs, more nodes may be needless.
                if self.variant.outputs is not None:
                    _fewest(self.kept, lambda kept: self._adopt(self.variant._replace(kept=kept)))
            self.finished = True

    def _adopt(self, variant: Variant) -> bool:
        if is_same := self.is_same(symptom := self._region.attempt(variant)):
            self.variant, self.symptom = variant, symptom
        return is_same

    def is_same(self, symptom: Symptom) -> bool:
        """Code that writes out of bounds gives a wrong result or a crash, by chance."""
        kinds = {symptom.kind, self.symptom.kind}
        return symptom == self.symptom or kinds == {FindingKind.CRASH, FindingKind.WRONG_RESULT}


def _fewest(items: list[_T], fails: Callable[[list[_T]], bool]) -> None:
    """Leave out runs of items, each time half as long, from the last to the first."""
    size = len(items)
    while size > 1:
        size, stop = (min(size, len(items)) + 1) // 2, len(items)
        while stop > 0:
            fewer = items[: max(stop - size, 0)] + items[stop:]
            if fewer and fails(fewer):
                items = fewer
            stop -= size
