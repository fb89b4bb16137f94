"""Print, as JSON, what this interpreter is and where it would find torch. torch is not imported."""

import importlib.util
import json
import os
import sys


def main() -> None:
    # The script's own folder is no part of the environment.
    here = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    try:
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (AttributeError, OSError, ValueError):
        glibc = None
    torch = importlib.util.find_spec("torch")
    answer = {
        "python": f"{sys.version_info[0]}.{sys.version_info[1]}",
        "glibc": glibc,
        "prefix": sys.prefix,
        "path": sys.path,
        "torch": torch.origin if torch else None,
    }
    print("\n" + json.dumps(answer))


if __name__ == "__main__":
    main()
