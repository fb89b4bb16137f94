"""Build a wheel for one environment's own torch, Python and GPUs."""

from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.host import gpu
from torchkiln.host.interpreter import Interpreter
from torchkiln.install import source
from torchkiln.model.cell import Cell
from torchkiln.model.variant import Variant
from torchkiln.pipeline import jobs, run
from torchkiln.pipeline.result import CellResult
from torchkiln.recipes import cells, needs
from torchkiln.recipes.schema import Recipe
from torchkiln.toolchain import cuda, resolve
from torchkiln.upstream import installed


@dataclass(frozen=True)
class LocalBuild:
    recipe: Recipe
    cell: Cell
    options: jobs.Options

    def describe(self) -> list[str]:
        cell = self.cell
        lines = [f"build {source.describe(self.recipe)}", f"for {cell.label.local} and Python {cell.python}"]
        stated = [*self.recipe.build.requires, *self.recipe.build.install_requires]
        first = filter(
            None, (needs.recipe_of(name, self.recipe) for name in needs.by_name(stated, cell.python))
        )
        lines += [f"after {source.describe(recipe)}, which it requires" for recipe in first]
        tools = [f"gcc {cell.torch.gcc}", "Python's headers", "the build requirements"]
        tools += self.recipe.build.conda_requires_for(cell.variant)
        if cell.cuda:
            archs = " ".join(jobs.cell_archs(self.recipe, cell, self.options))
            why = "" if gpu.gpus() else "; no GPU is visible here, and TORCH_CUDA_ARCH_LIST can name fewer"
            lines.append(f"with kernels for arch {archs}{why}")
            compiler = cuda.choose(cell.cuda, self.recipe.build.cuda_compilers, None)
            tools.insert(1, f"{compiler.kind} {compiler.version}")
        return [*lines, f"download what the cache lacks of {', '.join(tools)}; torch stays as it is"]

    def run(self, dist: Path) -> CellResult:
        """It has the wheel, which has passed its smoke test."""
        results = run.build([(self.recipe, self.cell)], replace(self.options, dist=dist))
        # A requirement's failure is the cause of its dependent's.
        if error := next((result.error for result in reversed(results) if result.error), None):
            raise error
        return results[0]


def plan(recipe: Recipe, interpreter: Interpreter, variant: Variant | None) -> LocalBuild:
    cell = Cell(recipe.name, installed.build_in(interpreter, variant), interpreter.python)
    cell = resolve.resolved(cells.with_abi(recipe, cell), None, announce=False)
    listed = [variant for block in recipe.matrix for variant in block.variants or (cell.variant,)]
    if not cell.cuda and listed and all(one.is_cuda for one in listed) and not recipe.source.path:
        raise BadInput(
            f"{recipe.name} has only CUDA builds, and this one would be for the CPU",
            "install a CUDA build of torch first",
        )
    return LocalBuild(recipe, cell, jobs.for_this_machine(cell, jobs.Options(Path(), quick_tests=True)))
