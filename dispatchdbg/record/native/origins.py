"""The links from backward to forward, kept in C++, for the events that Python records and the nodes it asks about."""

import json
from functools import lru_cache
from typing import Any

from dispatchdbg import torch_compat
from dispatchdbg.model.events import Frame
from dispatchdbg.record.callsite.origins import Origin, Origins, name_of_origin
from dispatchdbg.record.core import OpenEvent, Site

_MOST_SITES = 4096


@lru_cache(_MOST_SITES)
def site_to_native(module: Any, site: Site, is_direct: bool = False) -> Any:
    return module.Site(json.dumps({"stack": site.stack, "module": site.module}), bool(site.stack), is_direct)


@lru_cache(_MOST_SITES)
def site_from_native(entry: str) -> Site:
    fields = json.loads(entry)
    return Site([Frame(*frame) for frame in fields["stack"]], fields["module"])


class NativeOrigins(Origins):
    def __init__(self, module: Any, recording: Any) -> None:
        self._module, self._recording = module, recording

    def begun(self, event: OpenEvent) -> None:
        if name_of_origin(event) is not None:
            self._recording.origin_begun(event.index, site_to_native(self._module, event.at.site))

    def made_inside(self, event: OpenEvent, first: int) -> None:
        self._recording.add_origin(first, event.index, site_to_native(self._module, event.at.site))

    def find(self, node: Any, task: int) -> Origin | None:
        found = self._recording.find_origin(torch_compat.sequence_number_of(node), task)
        return Origin(found.number, found.event, site_from_native(found.site.entry), found.task) if found else None
