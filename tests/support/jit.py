"""A script that compiles at import."""

from support.files import write_files
from support.projects import KERNEL, MODULE

SCRIPT = """
import importlib, sys
from torch.utils.cpp_extension import load
module = load("tiny_native", ["module.cpp", *sys.argv[1:]], verbose=True)
print("answer", module.answer(), importlib.import_module("tiny_native") is module)
"""
# A module of this newer kind does not enter itself in sys.modules, just as pybind11 3's do not.
_IN_TWO_PHASES = MODULE.replace("-1, methods", "0, methods").replace("PyModule_Create", "PyModuleDef_Init")


def jit_project(folder):
    files = {"jit.py": SCRIPT, "module.cpp": _IN_TWO_PHASES, "kernel.cu": KERNEL}
    return write_files(folder, {**files, "answer.h": "#define ANSWER 42\n"})
