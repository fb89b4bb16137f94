"""`import_module.py NAME SECONDS`: import a module after torch, and print where it fails or waits."""

import faulthandler
import os
import signal
import sys
import traceback

_GRACE = 3


def main() -> None:
    del sys.path[0]  # our scripts must not hide the environment's modules
    name, seconds = sys.argv[1], int(sys.argv[2])
    faulthandler.enable()
    __import__("torch")
    # An exception lets torch release the lock of a compile, which a kill would leave behind.
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(seconds)
    faulthandler.dump_traceback_later(seconds + _GRACE, exit=True)  # compiled code hears no signal
    status = 0
    try:
        __import__(name)
    except BaseException as error:
        traceback.print_exc()
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename.endswith("file_baton.py") and frame.f_code.co_name == "wait":
                print("waits for:", frame.f_locals["self"].lock_file_path, file=sys.stderr)
        status = 1
    sys.stderr.flush()
    os._exit(status)  # without waiting for the threads that it started


if __name__ == "__main__":
    main()
