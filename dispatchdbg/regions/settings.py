"""What a graph's nodes run under, and the options that it was compiled with."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dispatchdbg import compiler_compat
from dispatchdbg.compiler_compat import CONFIGS
from dispatchdbg.ops import flags
from dispatchdbg.ops.arguments import DTYPES, dtype_name

AUTOCAST = {"autocast_cpu": "cpu", "autocast_cuda": "cuda"}
_CUSTOM_PASS = re.compile(r".*custom_(\w+_)?pass")
# These change where code is kept and how it is called, but not what it computes. A replay must not write files either.
_NOT_REPLAYED = re.compile(
    r"trace\.|debug|cudagraph|cache|compile_threads|worker|profil|benchmark_(kernel|harness)|save_|dump|remote|subproc"
    r"|(^|[._])(log|print|static_\w+_launcher)|aot_inductor|freezing|test|wrapper|donated_buffer|^_(?!micro)"
)
# The only options that are replayed as text, since other texts name compilers, flags and paths.
_WORDS = re.compile(r"max_autotune_\w+_(backends|search_space)|activation_memory_budget_\w+|backward_pass_autocast")


def current() -> dict[str, Any]:
    autocast = {
        name: dtype_name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
        for name, device in AUTOCAST.items()
    }
    return flags.current("cpu") | flags.current("cuda") | autocast


def _apply(values: Mapping[str, Any]) -> None:
    flags.apply(values)
    for name in AUTOCAST.keys() & values.keys():
        torch.set_autocast_enabled(AUTOCAST[name], values[name] in DTYPES)
        if values[name] in DTYPES:
            torch.set_autocast_dtype(AUTOCAST[name], DTYPES[values[name]])


def changes(values: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in before and value != before[name]}


@contextlib.contextmanager
def applied(values: Mapping[str, Any]) -> Iterator[None]:
    """Afterwards every setting is as before, whoever changed it. Casts are not cached, as they are not in a graph."""
    before, caches = current(), torch.is_autocast_cache_enabled()
    dtypes = {device: torch.get_autocast_dtype(device) for device in AUTOCAST.values()}  # kept even while it is off
    try:
        torch.set_autocast_cache_enabled(False)
        _apply(changes(values, before))
        yield
    finally:
        _apply(changes(before, current()))
        torch.set_autocast_cache_enabled(caches)
        for device, dtype in dtypes.items():
            torch.set_autocast_dtype(device, dtype)


def without_autocast(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: None if name in AUTOCAST else value for name, value in values.items()}


def _is_replayed(name: str, value: Any) -> bool:
    is_word = isinstance(value, str) and _WORDS.fullmatch(name) and re.fullmatch(r"[\w,]*", value)
    return bool(is_word or value is None or type(value) in (bool, int, float)) and not _NOT_REPLAYED.search(name)


def compiler_options(patches: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Those that a replay may set, as "inductor.NAME" and "aot.NAME", and the names of the program's own passes."""
    found = {part: compiler_compat.options_of(config) for part, config in CONFIGS.items()}
    found["inductor"] |= patches
    options = {
        f"{part}.{name}": value
        for part, values in found.items()
        for name, value in values.items()
        if _is_replayed(name, value)
    }
    return options, custom_passes(found["inductor"])


def custom_passes(options: Mapping[str, Any] | None = None) -> list[str]:
    options = options or compiler_compat.options_of(CONFIGS["inductor"])
    return [name for name, value in options.items() if _CUSTOM_PASS.fullmatch(name) and value]


def differing(options: Mapping[str, Any]) -> dict[str, Any]:
    """The stored options that this process may set, and has otherwise. They come from a file, so each is checked."""
    here = compiler_options({})[0]
    return {
        name: value
        for name, value in changes(options, here).items()
        if _is_replayed(name.partition(".")[2], value) and isinstance(value, str) == isinstance(here[name], str)
    }


@contextlib.contextmanager
def compiler_set_to(options: Mapping[str, Any]) -> Iterator[None]:
    """Also for a backward, which is compiled when it first runs."""
    # AOT autograd's cache could not tell two stored graphs apart, and a CUDA graph would keep outputs in its pool.
    fixed = {"aot.enable_autograd_cache": False, "inductor.triton.cudagraphs": False, "inductor.freezing": False}
    with contextlib.ExitStack() as stack:
        for name, value in (differing(options) | fixed).items():
            part, _, option = name.partition(".")
            stack.enter_context(CONFIGS[part].patch(option, value))
        yield
