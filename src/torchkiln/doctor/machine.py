"""The facts that doctor's checks start from."""

from dataclasses import dataclass

from torchkiln.audit.environment import Environment
from torchkiln.host import conda_prefix, gpu, interpreter, toolkit
from torchkiln.host.interpreter import Interpreter


@dataclass(frozen=True)
class Machine:
    python: Interpreter
    imported: interpreter.TorchImport  # the attempt to import torch
    environment: Environment
    nvidia: gpu.Survey
    cuda_home: toolkit.CudaHome
    nvcc: toolkit.Nvcc | None
    compiler: toolkit.Compiler | None
    conda_cuda: conda_prefix.CondaCuda | None
    torch_is_from_conda: bool

    @property
    def torch_is_missing(self) -> bool:
        return self.python.torch is None and "No module named 'torch'" in (self.imported.error or "")


def examine(python: Interpreter) -> Machine:
    home = toolkit.cuda_home(python.torch)
    imported = interpreter.import_torch(python.executable)
    return Machine(
        python=python,
        imported=imported,
        environment=Environment(python.site_packages, python, lambda: imported),
        nvidia=gpu.survey(),
        cuda_home=home,
        nvcc=toolkit.nvcc(home),
        compiler=toolkit.compiler(),
        conda_cuda=conda_prefix.cuda(python.prefix),
        torch_is_from_conda="pytorch" in conda_prefix.packages(python.prefix),
    )
