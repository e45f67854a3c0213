"""Versions of the package, of its file format, and of the torch builds it is tested on."""

VERSION = "0.1.0"
FORMAT_VERSION = 2
OLDEST_TORCH = (2, 11)
NEWEST_TORCH = (2, 14)


def untested_torch(version: str) -> str | None:
    """A warning if this torch version is outside the tested range."""
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if OLDEST_TORCH <= release <= NEWEST_TORCH:
        return None
    oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST_TORCH, NEWEST_TORCH))
    return f"torch {version} is untested; dispatchdbg supports {oldest} to {newest}"
