import os
import signal
from importlib import metadata
from pathlib import Path

import pytest

from dispatchdbg.model.version import OLDEST_TORCH, release_of

pytest.register_assert_rewrite(
    "tests.mistakes",
    "tests.witnessing",
    "tests.natively",
    "tests.rows",
    "tests.support",
    "tests.small_ops",
    "tests.opinfo",
    "tests.oversized",
    "tests.replaying",
    "tests.training",
)

# A shell starts its background jobs with SIGINT ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Inductor's pool of threads would outlive a test, and a thread from before a trace could have written anything.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# On an older torch, each recording would otherwise warn that it has no native front end.
if release_of(metadata.version("torch")) < OLDEST_TORCH:
    os.environ.setdefault("DISPATCHDBG_RECORDER", "python")

_startup = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _startup]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.arrow"
