"""Where an op was called: the user's stack and the module path.

Modules are found on the stack, not through hooks, which change what `nn.Module` and `torch.compile` do. What lies
outside a module call is worked out once and kept among that call's locals, so an op walks only a few frames.
"""

import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from dispatchdbg import torch_compat
from dispatchdbg.model.events import Frame
from dispatchdbg.record.callsite import frames
from dispatchdbg.record.core import NOWHERE, Site

_USER, _INTERNAL, _MODULE_CALL, _BOUNDARY, _RESUMED = range(1, 6)
_SCOPE = "<dispatchdbg scope>"
_ENGINE = torch_compat.RUN_BACKWARD
_MOST_SITES = 50_000

_Names = dict[tuple[int, type], str]
Resume = Callable[..., Any]  # calls a function with some arguments, as if from where it was made


def _resume(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Sites:
    """Turns a Python stack into a `Site`, and owns the caches that make that cheap."""

    def __init__(self, on_new_frames: Callable[[list[Frame]], None], model_freed: Callable[[], None]) -> None:
        """After `model_freed`, a module's address may be that of one with another path."""
        self._on_new_frames, self._model_freed = on_new_frames, model_freed
        self._kinds = {id(torch_compat.MODULE_CALL): _MODULE_CALL, id(_ENGINE): _BOUNDARY}
        self._codes: dict[int, CodeType] = {}  # keeps the ids above from being reused
        self._frames: dict[tuple[int, int], Frame] = {}
        self._sites: dict[tuple[Any, ...], Site] = {}
        self._roots: dict[int, _Names] = {}
        # It hears of each one's first call, and gives its path if it is a part of a model that was not called itself.
        self.root_called: Callable[[torch.nn.Module], str] = lambda _: ""
        self._resumptions: dict[tuple[Site, int], Resume] = {}
        self._resumed: dict[int, tuple[Site, _Names | None]] = {}  # by the id of a resumption's code
        self._backward_call: tuple[int, Site] = (-1, NOWHERE)

    def stop_at(self, code: CodeType) -> None:
        """Frames from this one outward belong to the launcher, not to the program."""
        self._kinds[id(code)] = _BOUNDARY

    def locate(self, frame: FrameType | None) -> tuple[Site, _Names | None]:
        key: list[Any] = []
        kinds, outer, names = self._kinds, None, None
        while frame is not None:
            code = id(frame.f_code)
            kind = kinds.get(code) or self._classify(frame.f_code)
            if kind == _USER:
                key += (code, frame.f_lasti)
            elif kind == _MODULE_CALL:
                scope = frame.f_locals.get(_SCOPE)
                _, outer, names = scope if scope is not None and scope[0] is self else self._enter(frame)
                break
            elif kind == _RESUMED:
                outer, names = self._resumed[code]
                break
            elif kind == _BOUNDARY:
                break
            frame = frame.f_back
        whole = (outer, *key)
        return self._sites.get(whole) or self._new_site(whole), names

    def resumption(self, frame: FrameType) -> Resume:
        """For a backward or a recomputation, which runs once this stack and its modules are gone.

        Each place gets a code object of its own, since the native front end remembers a site by its frames' code.
        """
        site, names = self.locate(frame)
        names = names if names and len(names) > 1 else None  # a loss module may be made anew at each step
        if (key := (site, id(names))) not in self._resumptions:
            code = _resume.__code__.replace()
            self._codes[id(code)], self._kinds[id(code)], self._resumed[id(code)] = code, _RESUMED, (site, names)
            self._resumptions[key] = FunctionType(code, globals())
        return self._resumptions[key]

    def _classify(self, code: CodeType) -> int:
        self._codes[id(code)] = code
        kind = self._kinds[id(code)] = _INTERNAL if frames.is_internal(code.co_filename) else _USER
        return kind

    def _remember(self, key: tuple[Any, ...], site: Site) -> Site:
        if len(self._sites) > _MOST_SITES:  # deep recursion makes stacks without end
            self._sites.clear()
        self._sites[key] = site
        return site

    def _new_site(self, key: tuple[Any, ...]) -> Site:
        outer, places = key[0], list(zip(key[1::2], key[2::2], strict=True))
        if new := {place: self._frame_at(*place) for place in places if place not in self._frames}:
            self._frames |= new
            self._on_new_frames(list(new.values()))
        stack = frames.shorten([*(self._frames[place] for place in places), *(outer.stack if outer else ())])
        return self._remember(key, Site(stack, outer.module if outer else None))

    def _frame_at(self, code_id: int, offset: int) -> Frame:
        code = self._codes[code_id]
        return frames.frame_of(
            code, next((line for start, end, line in code.co_lines() if start <= offset < end), None)
        )

    def _enter(self, frame: FrameType) -> tuple["Sites", Site, _Names]:
        module = frame.f_locals["self"]
        caller, names = self.locate(frame.f_back)
        if names is None:
            names = self._roots.get(id(module)) or self._new_root(module)
        path = names.get((id(module), type(module)))
        if path is None:  # made after its root was first called, or never registered
            path = f"{caller.module}.{type(module).__name__}"
            names[id(module), type(module)] = path
        key = (path, caller)
        scope = (self, self._sites.get(key) or self._remember(key, Site(caller.stack, path)), names)
        frame.f_locals[_SCOPE] = scope
        return scope

    def _new_root(self, root: torch.nn.Module) -> _Names:
        modules = root.named_modules(prefix=(path := self.root_called(root)))
        names = {(id(module), type(module)): name or type(root).__name__ for name, module in modules}
        self._roots[id(root)] = names
        weakref.finalize(root, self._roots.pop, id(root), None).atexit = False
        if path or len(names) > 1:  # a loss module, which many programs make anew at each step, goes by its type alone
            weakref.finalize(root, self._model_freed).atexit = False
        return names

    def backward_call(self) -> Site:
        """The line that called `backward`. A device's backward thread has to look for it on another thread's stack."""
        task = torch_compat.current_backward_pass()
        if self._backward_call[0] != task:
            site = NOWHERE
            frame: FrameType | None
            # Each walk ends away from this frame. Left in a local, it would be a cycle that keeps the loss alive.
            for frame in (sys._getframe(), *sys._current_frames().values()):
                while frame is not None and frame.f_code is not _ENGINE:
                    frame = frame.f_back
                if frame is not None and not site.stack:
                    site, _ = self.locate(frame.f_back)
            self._backward_call = (task, site)
        return self._backward_call[1]
