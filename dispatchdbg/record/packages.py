"""The versions of the packages that a program has imported, which `diff` compares."""

import sys
from functools import cache
from pathlib import Path


def imported_packages() -> dict[str, str]:
    """It asks no module for an attribute, since a lazy one would import more."""
    found = {}
    for name, module in list(sys.modules.items()):
        if "." in name or name.startswith("_") or name in sys.stdlib_module_names or name in ("torch", "dispatchdbg"):
            continue
        members = getattr(module, "__dict__", {})
        version, file = members.get("__version__"), members.get("__file__")
        if not isinstance(version, str) and isinstance(file, str) and file.endswith("__init__.py"):
            version = _installed_in(Path(file).parent.parent).get(name.lower())
        if isinstance(version, str):
            found[name] = str(version)
    return found


@cache
def _installed_in(folder: Path) -> dict[str, str]:
    try:
        names = [entry.stem for entry in folder.glob("*.dist-info")]
    except OSError:
        return {}
    return {name.partition("-")[0].lower(): name.partition("-")[2] for name in names}
