"""Build a wheel for one environment's own torch, Python and GPUs."""

from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.build import run
from torchkiln.build.job import Options, cell_archs, for_this_machine
from torchkiln.errors import BadInput
from torchkiln.host import gpu
from torchkiln.host.interpreter import Interpreter
from torchkiln.install import source
from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.model.variant import Variant
from torchkiln.recipes import cells, load
from torchkiln.recipes.schema import Recipe
from torchkiln.toolchain import local, selection


@dataclass(frozen=True)
class LocalBuild:
    recipe: Recipe
    cell: Cell
    options: Options
    interpreter: Interpreter

    def describe(self) -> list[str]:
        cell = self.cell
        lines = [f"build {source.describe(self.recipe)}", f"for {cell.label.local} and Python {cell.python}"]
        stated = [*self.recipe.build.requires, *self.recipe.build.install_requires]
        first = filter(
            None,
            (
                load.recipe_for_requirement(name, self.recipe)
                for name in load.requirements_by_name(stated, cell.python)
            ),
        )
        lines += [f"after {source.describe(recipe)}, which it requires" for recipe in first]
        tools = [f"gcc {cell.torch.gcc}", "Python's headers", "the build requirements"]
        tools += self.recipe.build.conda_requires_for(cell.variant)
        if accelerator := selection.accelerator(cell.torch):
            archs = " ".join(cell_archs(self.recipe, cell, self.options))
            why = "" if gpu.gpus() else "; no GPU is visible here, and TORCH_CUDA_ARCH_LIST can name fewer"
            lines.append(f"with kernels for arch {archs}{why}")
            compiler = accelerator.source(self.recipe.build.cuda_compilers, self.options.cuda_home)
            tools.insert(1, f"{compiler.kind} {compiler.version}")
        if self.options.provider.is_local:
            return [*lines, "use this machine's own compilers; torch stays as it is"]
        return [*lines, f"download what the cache lacks of {', '.join(tools)}; torch stays as it is"]

    def run(self, dist: Path) -> tuple[Artifact, tuple[Artifact, ...]]:
        """Return the wheel, which has passed its smoke test, and the wheels that it requires."""
        results = run.build([(self.recipe, self.cell)], replace(self.options, dist=dist))
        # A requirement's failure is the cause of its dependent's.
        if error := next((result.error for result in reversed(results) if result.error), None):
            raise error
        assert results[0].artifact
        return results[0].artifact, results[0].wheels(results[0].to_run)


def plan(recipe: Recipe, interpreter: Interpreter, variant: Variant | None, options: Options) -> LocalBuild:
    torch, options = local.settle(
        interpreter, variant, options, accepted=recipe.build.cuda_compilers, announce=False
    )
    cell = cells.with_abi(recipe, Cell(recipe.name, torch, interpreter.python))
    listed = [variant for block in recipe.matrix for variant in block.variants or (cell.variant,)]
    if not cell.cuda and listed and all(one.is_cuda for one in listed) and not recipe.source.path:
        raise BadInput(
            f"{recipe.name} has only CUDA builds, and this one would be for the CPU",
            "install a CUDA build of torch first",
        )
    return LocalBuild(recipe, cell, for_this_machine(cell, options), interpreter)
