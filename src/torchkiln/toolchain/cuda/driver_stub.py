"""A libcuda that has every symbol and finds no GPU, for links and for imports on a host with no driver."""

from pathlib import Path

from torchkiln import process
from torchkiln.binary.elf import read_elf
from torchkiln.model.torch import TorchBuild
from torchkiln.store import cache
from torchkiln.toolchain import compilers, conda
from torchkiln.toolchain.cuda import sources

# A newer stub serves an older CUDA.
_FOR_OLD_CUDA = "12.6"
_CUDA_ERROR_STUB_LIBRARY = 34


def fetch(torch: TorchBuild) -> Path:
    assert torch.cuda
    request = sources.nvcc_request(torch.cuda.version if torch.cuda.major >= 12 else _FOR_OLD_CUDA)
    hosts = next(conda.prefix(request).path.glob("targets/*/lib/stubs/libcuda.so"))
    if not torch.platform.is_foreign:
        return hosts

    def compile_again(folder: Path) -> None:
        elf, gcc = read_elf(hosts), compilers.gcc(torch.gcc, torch.glibc, torch.platform)
        names = sorted(name for name in (elf.defined if elf else ()) if name.startswith("cu"))
        source = "".join(f"int {name}(void) {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in names)
        flags = ["-shared", "-nostdlib", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", hosts.name]
        process.run(
            [gcc.programs["gcc"], *flags], cwd=folder, env={"PATH": "/usr/bin:/bin"}, stdin=source.encode()
        )

    return cache.entry("stubs", request.entry_name + torch.platform.suffix, compile_again) / hosts.name
