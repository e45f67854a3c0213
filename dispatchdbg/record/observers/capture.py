"""The option `capture`: storing the inputs of one op, however large the model is."""

import torch

from dispatchdbg.model.patterns import Call, names_op
from dispatchdbg.record.core import Observer, OpenEvent, Recorder


class Capture(Observer):
    """Counts the calls of the wanted op in the wanted step, until the wanted one comes."""

    def __init__(self, recorder: Recorder, wanted: Call) -> None:
        self._recorder, self._wanted, self._calls = recorder, wanted, 0

    def needs_every_op(self, step: int) -> bool:
        return step == self._wanted.step

    def before(self, event: OpenEvent, inputs: list[torch.Tensor]) -> None:
        if event.plan.op and event.at.step == self._wanted.step and names_op(self._wanted.op, event.work.name):
            self._calls += 1
            if self._calls == self._wanted.nth:
                self._recorder.memory.store_inputs_again(event, inputs)

    def close(self) -> None:
        if self._calls < self._wanted.nth and self._recorder.session.active:
            self._recorder.session.warn(f"nothing was captured: the program never reached {self._wanted}")
