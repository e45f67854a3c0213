"""Compiling csrc/ against the torch and the Python of this process."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from dispatchdbg import torch_compat
from dispatchdbg.devices.cuda import digests, kernel
from dispatchdbg.model import digest
from dispatchdbg.model.errors import first_line
from dispatchdbg.model.events import Source, Status
from dispatchdbg.record.callsite import origins
from dispatchdbg.record.core import position
from dispatchdbg.record.native import devices, templates
from dispatchdbg.store import journal, markers

SOURCES = Path(__file__).with_name("csrc")
_SHARED_WITH_CUDA = Path(kernel.__file__).with_name("launch.h")
_LIBRARIES = Path(torch.__file__).parent / "lib"
_TIMEOUT_S = 600


class Unavailable(Exception):
    """The native front end cannot be had. The message is the cause."""


def _torch_headers() -> Path:
    """A wheel keeps them beside its libraries. conda keeps both in its prefix, and links to the libraries."""
    return (_LIBRARIES / "libc10.so").resolve().parents[1] / "include"


def _constants() -> str:
    def named(module: object, names: str) -> dict[str, object]:
        return {name: getattr(module, name) for name in names.split()}

    values = {
        **named(digest, "KEY_STEP KEY_START KEY_SECOND POSITION_BITS"),
        **named(markers, "MARK_SLOTS MARK_BYTES"),
        **named(kernel, "THREADS MAX_DIMS FEW_ITEMS MAX_ITEMS ROUND_BYTES"),
        **named(digests, "DIGEST_ROOM"),
        **named(journal, "LOG_BYTES"),
        **named(devices, "VALUE_SLOTS VALUE_SLOT_BYTES SMALL_VALUE_BYTES"),
        **named(origins, "MOST_ORIGINS MOST_ENDED_THREADS"),
        **{f"PHASE_{name}": value for name, value in named(position, "FORWARD BACKWARD OPTIMIZER").items()},
        **{
            f"{kind.__name__.upper()}_{one.name}": one.value for kind in (journal.Record, journal.Table) for one in kind
        },
        **{f"SOURCE_{source.name}": source.value for source in Source},
        "TABLES": len(journal.Table),
        "TORCH_RELEASE": 100 * torch_compat.RELEASE[0] + torch_compat.RELEASE[1],
        "INTEGER_HOLE": ord(templates.INTEGER),
        "FLOAT_HOLE": ord(templates.FLOAT),
        "RETURNED_NOTHING": json.dumps({"status": Status.RETURNED, "outputs": []}),
    }
    return "".join(
        f"#define {name} {json.dumps(value)}{'u' * name.startswith('KEY_')}\n" for name, value in values.items()
    )


def _interpreter_methods() -> str:
    """An override for each pure virtual method of c10::impl::PyInterpreterVTable."""
    header = re.sub("//.*", "", (_torch_headers() / "c10/core/impl/PyInterpreter.h").read_text())
    methods = re.findall(r"\bvirtual\s([^;{}]*?)=\s*0;", header)
    return "".join(f"{one} override {{ {'std::abort();' * ('trace_gpu_' not in one)} }}\n" for one in methods)


def flags() -> list[str]:
    vectors = ["-mavx2", "-mfma"] if torch.backends.cpu.get_cpu_capability().startswith("AVX") else []
    return [
        "-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-ftree-vectorize", "-fopenmp-simd", *vectors,
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *shlex.split(os.environ.get("DISPATCHDBG_CXXFLAGS", "")),
    ]  # fmt: skip


def inputs() -> bytes:
    """All that decides what is built."""
    build = (torch.__version__, torch.version.git_version, _LIBRARIES.resolve(), sysconfig.get_config_var("EXT_SUFFIX"))
    files = [*sorted(SOURCES.iterdir()), _SHARED_WITH_CUDA]
    return b"\0".join([repr((build, flags(), _constants())).encode(), *map(Path.read_bytes, files)])


def find() -> list[str]:
    """The compiler's command. Raises Unavailable if a build would lack something."""
    given = shlex.split(os.environ.get("CXX", ""))
    if given and not shutil.which(given[0]):
        raise Unavailable(f"CXX names {given[0]}, which is not on the path")
    if not (command := given or list(filter(None, map(shutil.which, ("c++", "g++", "clang++"))))[:1]):
        raise Unavailable("there is no C++ compiler on the path; install g++ 11 or later, or set CXX")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Unavailable("Python's headers are missing; install them, as the package python3-dev does")
    if not (_torch_headers() / "ATen").is_dir():
        raise Unavailable("this torch was installed without its headers")
    return command


def compile_into(library: Path, command: list[str]) -> None:
    """The library's folder gets the generated headers too."""
    (library.parent / "constants.h").write_text(_constants())
    (library.parent / "interpreter.inc").write_text(_interpreter_methods())
    ours = (f"-I{folder}" for folder in (library.parent, _SHARED_WITH_CUDA.parent))
    theirs = (f"-isystem{folder}" for folder in (_torch_headers(), sysconfig.get_path("include")))
    linking = ["-shared", f"-L{_LIBRARIES}", "-lc10", "-ltorch_cpu", "-ltorch_python", "-o", str(library)]
    run([*command, *flags(), *ours, *theirs, str(SOURCES / "module.cpp"), *linking], "the compiler")


def run(command: list[str], what: str) -> None:
    """Raises Unavailable with the line of its output that says most."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S, check=False, errors="replace"
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{what} did not finish in {_TIMEOUT_S} s") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        error = Unavailable(
            f"{what} failed: {first_line(next((line for line in lines if 'error:' in line), lines[-1]))}"
        )
        error.add_note(done.stderr)
        raise error
