"""Judging one call whose results a test may spoil, and planting a faulty kernel in the dispatcher."""

import contextlib
import warnings
from unittest import mock

import torch

from dispatchdbg.ops import flags, reference, reference_devices, slices, subject
from dispatchdbg.ops.call import Call
from dispatchdbg.ops.check import Check
from dispatchdbg.ops.operator import operator_of
from dispatchdbg.ops.reference_devices import Accelerator, ReferenceDevices

STAND_IN = torch.device("cpu", 0)


def judge(func, *args, spoil=None, gives=None, exhaustive=False, devices=None, reruns=False, claimed=None, **kwargs):
    """`spoil` changes the outputs, by name; `gives` stands for the op's result, so that it need not run.

    `claimed` is the type of device that is said to have run it.
    """
    op = operator_of(func)
    call = Call(op, op.bind(args, kwargs))
    device = call.device.type
    claimed = "cuda" if isinstance(devices, StandInDevices) else claimed or device
    check = Check(call, flags.current(device, op), claimed, exhaustive=exhaustive, devices=devices, reruns=reruns)
    outputs = call.run() if gives is None else call.outputs(gives)
    if spoil:
        spoil(outputs)
    return check.judge(outputs)


def assert_right(judgement):
    assert (judgement.unchecked, judgement.mismatch) == (None, None), judgement


@contextlib.contextmanager
def sliced_above(elements):
    """Small calls are then checked as large ones are."""
    with (
        mock.patch.multiple(slices, MOST_WHOLE=elements, PIECE=elements, _FEWEST_SAMPLED=2),
        mock.patch.object(reference_devices, "_ALLOWANCE", 0),
    ):
        yield


@contextlib.contextmanager
def held_up_to(elements):
    """A larger piece is then too large for float64, whatever memory is free."""
    with mock.patch.object(reference, "MOST_WHOLE", elements), mock.patch.object(subject, "_COPIES", 2**60):
        yield


class StandInDevices(ReferenceDevices):
    """Takes the CPU, under another name, for the accelerator of every call."""

    def __init__(self, piece):
        super().__init__(allowance=0)
        self.accelerator = Accelerator(STAND_IN, piece)

    def _device_of(self, call):
        return STAND_IN

    def _accelerator_of(self, device):
        return self.accelerator


@contextlib.contextmanager
def planted(func, spoil, key="CPU"):
    """`spoil` gets the right result and the arguments, and returns what the kernel gives."""
    original = torch.library.get_kernel(func, key)

    def kernel(keys, *args, **kwargs):
        return spoil(original.call_boxed(keys, *args, **kwargs), *args)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(func, kernel, key, with_keyset=True)
        yield
