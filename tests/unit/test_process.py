import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import soon

# As ninja does, this gives its child a process group of its own.
BUILD_TOOL = """
import os, subprocess
child = subprocess.Popen(["sleep", "60"], process_group=0)
open("partial", "w").write(str(child.pid))
os.rename("partial", "pid")
child.wait()
"""
CALLER = "import sys; from torchkiln import process; process.run([sys.executable, '-c', sys.argv[1]])"


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL], ids=lambda blow: blow.name)
def test_a_programs_children_end_with_torchkiln_in_whatever_group_they_are(tmp_path, blow):
    # A shell starts background jobs with SIGINT ignored.
    handled = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    words = [sys.executable, "-c", handled + CALLER, BUILD_TOOL]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.DEVNULL) as caller:
        assert soon((tmp_path / "pid").exists)
        compiler = int((tmp_path / "pid").read_text())
        assert not has_ended(compiler)
        os.kill(caller.pid, blow)
    assert soon(lambda: has_ended(compiler))
