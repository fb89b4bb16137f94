"""CUDA as an `Accelerator`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import settings
from torchkiln.inject import config
from torchkiln.model import archs as arch_lists, gpu_support, platforms
from torchkiln.model.archs import PTX
from torchkiln.model.torch import CudaRelease, TorchBuild
from torchkiln.toolchain.activation import Environment, link_all
from torchkiln.toolchain.cuda import driver_stub, home, sources
from torchkiln.toolchain.providers import DeviceCompiler, DeviceSource

# For `CUDA_ARCHITECTURES native`, CMake runs a program that lists the GPUs. With this it finds our archs.
_CMAKE_GPUS = """#include <cuda_runtime.h>
static const int gpus[] = {ARCHS};
#undef cudaGetDeviceProperties
#define cudaGetDeviceCount(count) (*(count) = sizeof gpus / sizeof *gpus, cudaSuccess)
#define cudaGetDeviceProperties(p, i) ((p)->major = gpus[i] / 10, (p)->minor = gpus[i] % 10, cudaSuccess)
#define cudaDeviceGetAttribute(p, a, i) \\
  (*(p) = (a) == cudaDevAttrComputeCapabilityMajor ? gpus[i] / 10 : gpus[i] % 10, cudaSuccess)
"""


@dataclass(frozen=True)
class Cuda:
    torch: TorchBuild
    release: CudaRelease

    def archs(self, wanted: Sequence[str]) -> tuple[str, ...]:
        if not wanted:
            return arch_lists.with_ptx(self.torch.archs)
        chosen = arch_lists.for_compiler(tuple(wanted), self.release)
        arch_lists.check_compiles(chosen, self.release)
        return chosen

    def archs_for_gpus(self, gpus: Sequence[str]) -> tuple[str, ...]:
        plain = (arch + PTX for arch in self.release.compiler_archs if arch[-1].isdigit())
        possible, chosen = gpu_support.from_archs(plain), []
        for gpu in gpus:
            if target := gpu_support.best(possible, gpu):
                chosen.append(target.arch if target.is_cubin else target.arch + PTX)
            else:
                arch_lists.check_compiles([gpu], self.release)
        return arch_lists.parse(" ".join(chosen))

    def source(self, accepted: Sequence[str], home: Path | None) -> DeviceSource:
        return sources.choose(self.release, accepted, home)

    def newest_gcc(self, source: DeviceSource) -> int | None:
        """NVRTC never calls gcc, so with it a build keeps torch's gcc, and variants share their host code."""
        return self.release.gcc if source.kind == "nvcc" else None

    def activate(
        self, environment: Environment, compiler: DeviceCompiler, archs: Sequence[str], torch_site: Path
    ) -> Environment:
        before, is_cross = environment.config, self.torch.platform.is_foreign
        facts = config.Cuda(
            identity=f"{compiler.identity} {compiler.version}",
            version=self.release.version,
            driver=self.release.driver,
            archs=archs,
            compiler_archs=self.release.compiler_archs,
            folders=[str(folder) for folder in (torch_site / "nvidia", *settings.caches(), compiler.path)],
            # Otherwise nvcc looks for a toolkit of its host compiler's platform.
            flags=[f"--target-directory={Path(platforms.host().cuda_folder).name}"] if is_cross else [],
        )
        environment = environment.configured(cuda=facts, toolchain=[*before.toolchain, str(compiler.path)])
        environment = environment.setting({"TORCH_CUDA_ARCH_LIST": ";".join(archs)})
        if compiler.kind == "nvrtc":
            return environment.setting({"TORCHKILN_BUILD_NVRTC": str(compiler.path)})
        folder = before.layout.cuda_home
        home.assemble(folder, compiler.path, torch_site, self.torch.platform)
        if is_cross:
            link_all(folder / "lib64/stubs", [driver_stub.fetch(self.torch)])
        # There, since projects find the toolkit from where nvcc lies.
        environment.write_wrapper(folder / "bin/nvcc", "nvcc")
        numbers = {arch: arch_lists.bare(arch).replace(".", "") for arch in archs}
        gpus = sorted({int(number.rstrip("af")) for number in numbers.values()})
        before.layout.cmake_gpus.write_text(_CMAKE_GPUS.replace("ARCHS", ", ".join(map(str, gpus))))
        for_cmake = (number if arch.endswith(PTX) else f"{number}-real" for arch, number in numbers.items())
        variables = {
            **dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), str(folder)),
            **dict.fromkeys(("CUDA_TOOLKIT_ROOT_DIR", "CUDA_TOOLKIT_ROOT"), str(folder)),
            "CUDACXX": str(folder / "bin/nvcc"),
            "CUDAARCHS": ";".join(for_cmake),
            "CMAKE_LIBRARY_PATH": f"{folder}/lib64:{folder}/lib64/stubs",
            "CMAKE_INCLUDE_PATH": str(folder / "include"),
            "PATH": f"{folder}/bin:{environment.variables['PATH']}",
        }
        return environment.setting(variables).configured(
            programs={**before.programs, "nvcc": str(compiler.path / "bin/nvcc")},
            cuda=facts._replace(library_folders=[f"{folder}/lib64"]),
            link_flags=[*before.link_flags, f"-L{folder}/lib64", f"-L{folder}/lib64/stubs"],
        )
