"""Two GPUs for a test's processes: the machine's own, or else its one GPU as two contexts (see driver.c)."""

import ctypes
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
PROGRAMS = HERE / "programs.py"


def _loaded_path(name):
    ctypes.CDLL(name)
    mapped = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return next(path for path in mapped if Path(path).name.startswith(name.removesuffix(".1")))


def _wrap(name, source, folder):
    """A library that takes another's name, and leaves to that one whatever it does not define."""
    real, wrapper = folder / f"real-{name}", folder / f"pair-{name}"
    build = ["cc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror"]
    # Linking against the real file would record its own name, which is now the wrapper's.
    subprocess.run([*build, "-xc", "/dev/null", f"-Wl,-soname,{real}", "-o", real], check=True)
    subprocess.run([*build, source, "-Wl,--no-as-needed", real, f"-Wl,-soname,{name}", "-o", wrapper], check=True)
    real.unlink()
    real.symlink_to(_loaded_path(name))
    return str(wrapper)


def two_contexts(folder):
    """The environment under which a process sees cuda:0 and cuda:1."""
    wrappers = [_wrap("libcuda.so.1", HERE / "driver.c", folder), _wrap("libnvidia-ml.so.1", HERE / "nvml.c", folder)]
    return {"LD_PRELOAD": " ".join([*wrappers, os.environ.get("LD_PRELOAD", "")]).strip()}
