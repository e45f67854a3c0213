"""Compiling a kernel with NVRTC, once for each machine, and loading it."""

import contextlib
import ctypes
import os
from functools import cache
from typing import Any

import torch
import xxhash

from dispatchdbg.devices.cuda.driver import Context, DriverError
from dispatchdbg.model.children import cache_folder
from dispatchdbg.model.errors import describe, first_line


def target_for(gpu: int, known: list[int]) -> str:
    """A GPU that NVRTC does not know gets PTX for the newest architecture before it, which the driver compiles."""
    older = [architecture for architecture in known if architecture < gpu]
    return f"compute_{max(older)}" if older and gpu not in known else f"sm_{gpu}"


@cache
def _nvrtc() -> ctypes.CDLL:
    """The copy that every CUDA build of torch brings. A package of bindings would have to match that build."""
    name = f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}"
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        raise DriverError(f"NVRTC is not available, {describe(error)}; add its folder to LD_LIBRARY_PATH") from None
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_nvrtc(), f"nvrtc{function}")(*arguments):
        raise DriverError(f"NVRTC: {_nvrtc().nvrtcGetErrorString(status).decode()}")


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"Get{kind}Size", program, ctypes.byref(size))
    _call(f"Get{kind}", program, output := ctypes.create_string_buffer(size.value))
    return output.raw


def known_architectures() -> list[int]:
    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    _call("GetSupportedArchs", known := (ctypes.c_int * count.value)())
    return list(known)


def compile_image(source: str, major: int, minor: int) -> bytes:
    """A cubin, or PTX with its closing NUL."""
    target, program = target_for(10 * major + minor, known_architectures()), ctypes.c_void_p()
    _call("CreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        options = (f"--gpu-architecture={target}".encode(), b"--device-as-default-execution-space")  # for lambdas
        if _nvrtc().nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DriverError(f"NVRTC: {first_line(log)}")
        return _output(program, "PTX" if target.startswith("compute_") else "CUBIN")
    finally:
        _call("DestroyProgram", ctypes.byref(program))


def _cached_image(source: str, major: int, minor: int) -> bytes:
    """Compiling takes seconds, so it is done once per machine. A cache that cannot be used is only slower."""
    name = xxhash.xxh3_64_hexdigest(f"{source} {major}.{minor} {torch.version.cuda}".encode())
    path = cache_folder() / f"kernel-{name}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            return stored[8:]
    image = compile_image(source, major, minor)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(xxhash.xxh3_64_digest(image) + image)
        unfinished.replace(path)
    return image


def load(index: int, source: str, *names: str) -> list[int]:
    """The handles of some kernels of one source, on one device. Loading may wait for the device."""
    context, image = Context(index), _cached_image(source, *torch.cuda.get_device_capability(index))
    module = context.create(context.driver.cuModuleLoadData, image)
    return [context.create(context.driver.cuModuleGetFunction, module, name.encode()) for name in names]
