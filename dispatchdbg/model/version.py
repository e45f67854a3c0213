"""Versions of the package, of its file format, and of the torch builds it is tested on."""

VERSION = "0.1.0"
FORMAT_VERSION = 3
OLDEST_EAGER_TORCH = (2, 6)  # before OLDEST_TORCH, compiled code runs eager while it is recorded
OLDEST_TORCH = (2, 9)
NEWEST_TORCH = (2, 14)


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def untested_torch(version: str) -> str | None:
    """A warning if this torch version is outside the tested range."""
    if OLDEST_EAGER_TORCH <= release_of(version) <= NEWEST_TORCH:
        return None
    eager, oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST_EAGER_TORCH, OLDEST_TORCH, NEWEST_TORCH))
    return f"torch {version} is untested; dispatchdbg supports {oldest} to {newest}, and eager programs from {eager}"
