import sys
from pathlib import Path

from setuptools import Extension, setup

# PEP 517 keeps the project's folder off the import path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from diffadam_build.commands import COMMANDS

setup(
    license="Apache-2.0",
    packages=["diffadam"],
    package_dir={"": "src"},
    package_data={"diffadam": ["py.typed"]},
    include_package_data=False,
    ext_modules=[Extension("diffadam.lib", sources=[])],
    cmdclass=COMMANDS,
)
