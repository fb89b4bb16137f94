"""Answer for one of a toolchain's programs: CONFIG PROGRAM ARGUMENT..."""

import sys

from . import config

toolchain, program, arguments = config.read(sys.argv[1]), sys.argv[2], sys.argv[3:]
if program in toolchain.programs:
    from .compiler import main

    sys.exit(main.run(toolchain, program, arguments))
else:
    from . import describe_machine

    print(describe_machine.PROGRAMS[program](toolchain, arguments))
