"""Print, as JSON, what this interpreter is and where it would find torch.

With the argument `import-torch`, print what importing torch loads and what it says of CUDA, or why it fails.
With `find NAME...`, print which of those modules it lacks.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any


def _mappings() -> list[list[str]]:
    """Each mapped file's fields, roughly in the order of loading: the kernel maps downwards."""
    try:
        with open("/proc/self/maps", "rb") as file:  # noqa: PTH123
            rows = [os.fsdecode(line).rstrip("\n").split(None, 5) for line in file]
    except OSError:
        return []
    return [row for row in reversed(rows) if len(row) == 6]


def _libraries() -> list[str]:
    return list(dict.fromkeys(row[5] for row in _mappings() if ".so" in row[5].rpartition("/")[2]))


def _describe() -> dict[str, Any]:
    libraries = _libraries()
    import sysconfig

    try:
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (AttributeError, OSError, ValueError):
        glibc = None
    torch = importlib.util.find_spec("torch")
    return {
        "python": f"{sys.version_info[0]}.{sys.version_info[1]}"
        + "t" * ("t" in getattr(sys, "abiflags", "")),
        "glibc": glibc,
        "prefix": sys.prefix,
        "path": sys.path,
        "torch": torch.origin if torch else None,
        "program": os.path.realpath(sys.executable),
        "libraries": libraries,
        "library_path": os.environ.get("LD_LIBRARY_PATH", ""),
        "executable_stack": any(row[5] == "[stack]" and "x" in row[1] for row in _mappings()),
        "module_suffixes": importlib.machinery.EXTENSION_SUFFIXES,
        "include": sysconfig.get_path("include"),
        "platlib": sysconfig.get_path("platlib"),
    }


def _import_torch() -> dict[str, Any]:
    try:
        import torch

        # Before CUDA is asked for, which loads the driver.
        libraries = _libraries()
        flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() if torch.version.cuda else None
        available, archs = torch.cuda.is_available(), (flags or "").split()
    except BaseException as error:
        problem = f"{type(error).__name__}: {error}"
        return {"error": problem, "cuda_available": False, "archs": [], "libraries": []}
    return {"error": None, "cuda_available": available, "archs": archs, "libraries": libraries}


def main() -> None:
    # The script's own folder is no part of the environment.
    here = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    if sys.argv[1:2] == ["find"]:
        wanted = (name for name in sys.argv[2:] if name not in sys.modules)
        answer = {"lacking": [name for name in wanted if importlib.util.find_spec(name) is None]}
    else:
        answer = _import_torch() if sys.argv[1:] == ["import-torch"] else _describe()
    print("\n" + json.dumps(answer), flush=True)
    # Tearing torch down takes time, and a broken one may crash in it.
    os._exit(0)


if __name__ == "__main__":
    main()
