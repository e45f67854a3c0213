"""Runs torch's OpInfo and ModuleInfo samples with and without the trace, and prints those that then behave differently.

python -m tests.sameness [--device cuda] [--jobs N] [--each N] [SETTING ...]
"""

import argparse
import contextlib
import copy
import io
import random
import re
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import dispatchdbg
from dispatchdbg.model import traits
from tests import crew, opinfo

# Under any dispatch mode torch takes another formula for these, so their rounding differs: see docs/limits.md.
ROUNDS_DIFFERENTLY = ("prod", "cumprod", "masked_fill", "masked.", "linalg.svdvals", "linalg.eigvalsh", "linalg.cond",
                      "linalg.norm", "linalg.matrix_norm", "norm nuc", "linalg.vander")  # fmt: skip
NEVER_REPEATS = ("linalg.lstsq",)
# Under any dispatch mode autograd skips this check of the user's loss. docs/limits.md says so too.
SKIPPED_CHECK = "depends on this quantity, so it is ill-defined"
# With no trace, the first crashes on a nested tensor. The others do not support one, and fail in another way under
# any dispatch mode.
NOT_NESTED = ("select", "isclose", "nn.functional.max_pool1d")
PARTS = 8


@contextlib.contextmanager
def _autocast_and_inference(device):
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        yield


CONTEXTS = {
    "plain": lambda device: contextlib.nullcontext(),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "inference": lambda device: torch.inference_mode(),
    "autocast-inference": _autocast_and_inference,
}
LAYOUTS = {"nested": torch.strided, "jagged": torch.jagged}
SETTINGS = [*CONTEXTS, *LAYOUTS, *(f"{layout}-inference" for layout in LAYOUTS)]


def _modules(device, share, each, part):
    from torch.testing._internal.common_modules import module_db

    chooser = random.Random(device)
    for info in module_db[part[0] :: part[1]]:
        for training in (True, False) if chooser.random() < share else ():
            with warnings.catch_warnings(action="ignore"):
                found = info.module_inputs_func(info, device, torch.float32, requires_grad=True, training=training)
            found = [one for one in found if one.forward_input]
            for one in chooser.sample(found, min(each or len(found), len(found))):
                yield info.name, partial(_run_module, info.module_cls, one, device, training)


def _run_module(kind, sample, device, training, change=lambda first: first):
    torch.manual_seed(0)
    made, (first, *rest) = copy.deepcopy(sample.constructor_input), sample.forward_input.args
    module = kind(*made.args, **made.kwargs).to(device).train(training)
    first, rest = tree_map_only(torch.Tensor, torch.clone, (first, rest))
    with torch.set_grad_enabled(training and not torch.is_inference_mode_enabled()):
        results = tree_leaves(module(change(first), *rest, **sample.forward_input.kwargs))
    roots = [one for one in results if torch.is_tensor(one) and one.requires_grad and not one.is_nested]
    if roots and (weights := [one for one in module.parameters() if one.requires_grad]):
        results += torch.autograd.grad([one.sum() for one in roots], weights, allow_unused=True)
    return results


def _nested(layout, first):
    """A batch of rows of different lengths."""
    return torch.nested.as_nested_tensor([row[: len(row) - at % 2] for at, row in enumerate(first)], layout=layout)


def cases(setting, device, *, share=1.0, each=None, part=(0, 1)):
    """(name, function). A function gives a sample's results, or the type of what it raised."""
    layout = LAYOUTS.get(setting.partition("-")[0])
    context = CONTEXTS[setting if layout is None else setting.partition("-")[2] or "plain"]
    options = {} if layout is None else {"change": partial(_nested, layout)}

    def attempt(name, run):
        try:
            with warnings.catch_warnings(action="ignore"), context(device):
                results = run(**options)
            scratch = traits.scratch(name.removeprefix("torch.ops."))  # such as a seed that no dropout wrote
            results = [one for position, one in enumerate(results) if position not in scratch]
            return [part for one in results for part in (one.unbind() if getattr(one, "is_nested", False) else [one])]
        except Exception as error:
            return [type(error).__name__]

    ops = opinfo.samples(device, torch.float32, share=share, each=each, part=part)
    named = (*ops, *_modules(device, share, each, part))
    return [(name, partial(attempt, name, run)) for name, run in named if layout is None or name not in NOT_NESTED]


def _text(result):
    """Messages hold the ids of jagged dimensions, which count up, and the name of a source file."""
    return re.sub(r"(?s)(\bj\d|\bj$|/).*", "", str(result))


def _difference(left, right, tolerance):
    if len(left) != len(right):
        return f"{str(left)[:150]} became {str(right)[:150]}"
    for one, other in zip(left, right, strict=True):
        if torch.is_tensor(one) and torch.is_tensor(other):
            loose = 0.05 if one.itemsize == 2 else 1e-4
            limit = loose if tolerance else 0
            try:
                torch.testing.assert_close(one, other, equal_nan=True, rtol=limit, atol=limit)
            except AssertionError as error:
                return " ".join(str(error).split())[:150]
        elif _text(one) != _text(other) and SKIPPED_CHECK not in str(one):
            return f"{str(one)[:150]} became {str(other)[:150]}"
    return None


def differences(path, named, tolerance=False):
    """By name. A sample that does not repeat even with no trace is compared with a tolerance."""
    plain = [run() for _, run in named]
    with contextlib.redirect_stderr(io.StringIO()), dispatchdbg.trace(path):
        recorded = [run() for _, run in named]
    assert dispatchdbg.load(path).info.state == "ended", dispatchdbg.load(path).info.notes
    is_native, found = dispatchdbg.load(path).info.environment["recorder"] == "native", {}
    for (name, run), left, right in zip(named, plain, recorded, strict=True):
        is_loose = tolerance or name.startswith(NEVER_REPEATS + (() if is_native else ROUNDS_DIFFERENTLY))
        if _difference(left, right, is_loose):
            varies = any(_difference(left, run(), False) for _ in range(8))
            if text := _difference(left, right, is_loose or varies):
                found[name] = text
    return found


def _part(setting, device, each, number):
    named = cases(setting, device, each=each, part=(number, PARTS))
    with tempfile.TemporaryDirectory() as folder:
        return len(named), differences(Path(folder, "trace.arrow"), named)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", default=SETTINGS, metavar="SETTING", help=", ".join(SETTINGS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--each", type=int, default=4, help="at most this many samples of each op and module")
    parser.add_argument("--jobs", type=int, default=1)
    options, samples, differing = parser.parse_args(), 0, 0
    tasks = [(setting, options.device, options.each, number) for setting in options.settings for number in range(PARTS)]
    for task, result in crew.results(_part, tasks, options.jobs):
        count, found = (0, {"failed": result}) if isinstance(result, str) else result
        samples, differing = samples + count, differing + len(found)
        for name, text in found.items():
            print(f"{task[0]}: {name}: {text}", flush=True)
    print(f"{samples:,} samples; {differing} ops or modules differ")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
