"""The state of a recording, and the lifecycle of an event. It patches nothing, and looks at no Python frame.

Hooks and observers use only these names, which import-linter enforces.
"""

from dispatchdbg.record.core.events import Observer, OpenEvent
from dispatchdbg.record.core.plans import Launch, Results, Stores
from dispatchdbg.record.core.position import BACKWARD, FORWARD, NOWHERE, OPTIMIZER, Position, Site
from dispatchdbg.record.core.recorder import Recorder
from dispatchdbg.record.core.storages import StorageState
from dispatchdbg.record.core.tensors import TensorMetadata, is_pinned

__all__ = [
    "BACKWARD", "FORWARD", "NOWHERE", "OPTIMIZER", "Launch", "Observer", "OpenEvent", "Position", "Recorder", "Results",
    "Site", "StorageState", "Stores", "TensorMetadata", "is_pinned",
]  # fmt: skip
