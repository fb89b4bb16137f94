"""The variables of the user's shell: `install` and `develop` pass them on, and `build` withholds them."""

import re
from collections.abc import Mapping

from torchkiln import report, settings
from torchkiln.builders.job import Job
from torchkiln.builders.shims import Shims

# They name other compilers or another toolkit than those that fit the torch.
_CHOOSE_TOOLS = re.compile(
    r"CC|CXX|CPP|GCC|GXX|AR|AS|LD|LD(CXX)?SHARED|RANLIB|STRIP|GCC_EXEC_PREFIX|COMPILER_PATH|NVCC_CCBIN"
    r"|PYTORCH_NVCC|CUDA(CXX|HOSTCXX|ARCHS|Toolkit_ROOT|_HOME|_PATH|_ROOT|_BIN_PATH|_TOOLKIT_ROOT(_DIR)?)"
)
_OURS = re.compile(
    r"PATH|TMPDIR|MAX_JOBS|CUDA_VISIBLE_DEVICES|TORCH_CUDA_ARCH_LIST|TORCHKILN_.*|CCACHE_.*"
    r"|PYTHON(HOME|NOUSERSITE|SAFEPATH)|_(CONDA_)?PYTHON_.*"
)
_LISTS = re.compile(r"CMAKE_(PREFIX|LIBRARY|INCLUDE)_PATH|PKG_CONFIG_PATH|LD_LIBRARY_PATH")
# Every build's tools would have read these.
_READ_BY_TOOLS = re.compile(
    r"(C|CPP|CXX|LD|CUDA|NVCC_APPEND_|NVCC_PREPEND_)FLAGS|CPATH|(C|CPLUS)_INCLUDE_PATH|LIBRARY_PATH"
    r"|CMAKE_ARGS|SKBUILD_.*|SETUPTOOLS_SCM_.*"
)


def passed_on(job: Job, ours: Mapping[str, str]) -> dict[str, str]:
    """Return the shell's variables as the build gets them, on top of `ours`."""
    if replaced := sorted(filter(_CHOOSE_TOOLS.fullmatch, job.shell)):
        report.info(f"the compilers that fit torch are used, whatever {', '.join(replaced)} may name")
    return {
        name: f"{ours[name]}:{value}" if name in ours and _LISTS.fullmatch(name) else value
        for name, value in job.shell.items()
        if not _is_the_toolchains(name)
    }


def withheld(job: Job) -> set[str]:
    """Return the names that are set in the shell, and that the build does not get."""
    given = {*job.shell, *job.env, *settings.network_environment()}
    set_anyway = ("HOME", "LANG", "PWD", "SHELL", "SHLVL", "_")
    return {name for name in settings.environment() if not _is_the_toolchains(name)} - {*given, *set_anyway}


def name_what_was_missed(job: Job, shims: Shims) -> None:
    """Warn of each withheld variable that the project read."""
    noted = shims.asked / "variables"
    read = {*job.source.variables, *(noted.read_text().split() if noted.exists() else ())}
    for name in sorted(name for name in withheld(job) if name in read or _READ_BY_TOOLS.fullmatch(name)):
        report.warn(
            f"the project's build reads {name}, which is set here, and `build` withholds it; "
            f'to pass it on, add --env {name}="${name}"'
        )


def _is_the_toolchains(name: str) -> bool:
    return bool(_CHOOSE_TOOLS.fullmatch(name) or _OURS.fullmatch(name))
