"""Answer for one of a toolchain's programs: CONFIG PROGRAM ARGUMENT..."""

import sys

from . import config

toolchain, program, arguments = config.read(sys.argv[1]), sys.argv[2], sys.argv[3:]
if program in toolchain.programs:
    from .compiler import main

    try:
        sys.exit(main.run(toolchain, program, arguments))
    except KeyboardInterrupt:
        import os
        import signal

        # End as a compiler does, so that make and the shell stop too.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
else:
    from . import describe_machine

    print(describe_machine.PROGRAMS[program](toolchain, arguments))
