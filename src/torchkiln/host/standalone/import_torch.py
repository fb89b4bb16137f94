"""Import torch, and print as JSON what it says of CUDA, or why it does not import."""

import json
import os
import sys


def main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    try:
        import torch

        flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() if torch.version.cuda else None
        answer = {"error": None, "cuda_available": torch.cuda.is_available(), "archs": (flags or "").split()}
    except BaseException as error:
        answer = {"error": f"{type(error).__name__}: {error}", "cuda_available": False, "archs": []}
    print("\n" + json.dumps(answer), flush=True)
    # Tearing torch down takes time, and a broken one may crash in it.
    os._exit(0)


if __name__ == "__main__":
    main()
