"""Checks of the native front end that hold on any device."""

from collections import Counter

import pytest
import torch
from torch import nn

import dispatchdbg
from dispatchdbg.ops import flags
from dispatchdbg.record.native.front_end import NativeFrontEnd
from tests import tensors

_OTHER_VALUES = {"default_dtype": "float64", "threads": 3, "blas": "Cublaslt", "linalg": "Cusolver"}


def natively(path, **options):
    return dispatchdbg.trace(path, recorder="native", **options)


def ops_of(path):
    return [event for event in dispatchdbg.load(path).events() if event.kind == "op"]


def assert_new_sizes_and_numbers_call_no_python(path, monkeypatch, device):
    calls = Counter()
    for name in ("record", "plan_call", "plan_outputs", "read_settings", "end"):
        original = getattr(NativeFrontEnd, name)
        monkeypatch.setattr(NativeFrontEnd, name, lambda *given, one=original: calls.update([one]) or one(*given))
    with natively(path):
        model, cache = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(device), torch.zeros(2, 4, device=device)
        for length in range(2, 30):
            if length == 4:
                assert calls
                calls.clear()
            cache = torch.cat([cache, cache.new_ones(1, 4) * torch.tensor(length + 0.25)])
            loss = (model(cache[length // 2 :]) / (length + 0.5)).sum() * 2  # the sum is stored
            loss.backward()
            loss.item()
    assert not calls
    report = dispatchdbg.bisect(path)
    assert (report.verdict, report.coverage.matched) == ("clean", report.coverage.total)


def assert_digests_are_those_of_the_reference(path, dtype, device, tolerance):
    def views(device):
        wholes = [tensors.sample(dtype, special).to(device) for special in (False, True)]
        return [view(whole) for whole in wholes for name, view in tensors.VIEWS.items() if name != "expanded"]

    with natively(path):
        for view in views(device) * 2:
            view.copy_(view.clone())
    copies = [event for event in ops_of(path) if event.op == "aten.copy_.default"]
    for event, view in zip(copies, views("cpu") * 2, strict=True):
        digest, expected = event.outputs[0].digest, tensors.digest(view)
        assert digest[:5] == expected[:5]
        assert digest[5:] == pytest.approx(expected[5:], abs=tolerance * expected.abs_sum)


def assert_a_change_of_setting_is_noticed(path, name, device):
    """A matrix product reads all settings but those of attention. An op with no rule reads those too."""
    before, expected = flags.current(device), []
    if name.endswith("precision"):
        other = "bf16" if device == "cpu" else "ieee" if before[name] == "tf32" else "tf32"
    elif isinstance(value := before[name], list):
        other = value[::-1] if name == "sdp_priority" else [False] * len(value)
    else:
        other = not value if type(value) is bool else _OTHER_VALUES[name]
    x = torch.ones(2, 2, device=device)
    try:
        with natively(path):
            for setting in (before[name], other, before[name]):
                flags.apply({name: setting})
                torch.ops.aten._foobar(x) if "sdp" in name else x @ x
                expected.append(flags.current(device)[name])
    finally:
        flags.apply(before)
    assert [event.settings[name] for event in ops_of(path)] == expected
