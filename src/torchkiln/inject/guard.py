"""The functions that the stamp copies into a package, where they run at its import."""


def _torchkiln_guard(package: str, built: dict) -> None:  # type: ignore[type-arg]
    """Added by torchkiln: under the wrong torch, say so before the loader says `undefined symbol`."""
    import ctypes
    import os
    import re
    import sys
    from pathlib import Path

    def refuse(problem: str, variant: str, release: str) -> ImportError:
        fix = built["fix"].replace("{variant}", variant).replace("{release}", release)
        return ImportError(f"{built['title']} {problem}.\nfix: {fix}", name=package)

    cpuinfo = Path("/proc/cpuinfo")
    if built["cpu"] and os.access(cpuinfo, os.R_OK):
        with cpuinfo.open() as lines:
            present = next((line.split() for line in lines if line.startswith("flags")), built["cpu"])
        lacking = [feature for feature in built["cpu"] if feature not in present]
        if lacking:
            raise ImportError(
                f"{built['title']} was built for {built['cpu_baseline']}, and this CPU lacks "
                f"{', '.join(lacking)}.\nfix: {built['cpu_fix']}",
                name=package,
            )

    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ImportError(
            f"{built['title']} needs torch, and none is installed.\nfix: {built['torch_fix']}"
        ) from None

    version = str(torch.__version__).partition("+")[0]
    release = ".".join(version.split(".")[:2])
    variant = "cu" + torch.version.cuda.replace(".", "") if torch.version.cuda else "cpu"
    installed = f"torch {version}+{variant}"

    def parts(text: str) -> list:  # type: ignore[type-arg]
        return [int(part) if part.isdigit() else part for part in re.findall(r"\d+|[a-z]+", text.lower())]

    wanted = parts(built["torch"])
    if len(wanted) > 2:
        # No public release, so only this very version will do.
        installed = f"torch {torch.__version__}"
        fits = parts(str(torch.__version__) if "+" in built["torch"] else version) == wanted
    else:
        fits = parts(release) >= wanted if built["or_later"] else parts(release) == wanted
    if not fits:
        torches = built["torch"] + " or later" * built["or_later"]
        raise refuse(f"was built for torch {torches}, but {installed} is installed", variant, release)
    if not built["or_later"] and bool(torch._C._GLIBCXX_USE_CXX11_ABI) != built["cxx11_abi"]:
        ours, theirs = ("new", "old") if built["cxx11_abi"] else ("old", "new")
        raise ImportError(
            f"{built['title']} was built for the {ours} C++ ABI, but {installed} here has the {theirs} one."
            f"\nfix: {built['abi_fix']}"
        )

    def loads(library: str, mode: int) -> bool:
        try:
            ctypes.CDLL(library, mode=mode)
        except OSError:
            return False
        return True

    home = Path(torch.__file__).parent
    for library in built["libraries"]:
        if loads(library, os.RTLD_NOLOAD):
            continue
        # torch loads some of its libraries only on first use.
        sites = [home.parent, *map(Path, filter(None, sys.path))]
        from_nvidia = [place for site in sites for place in site.glob(f"nvidia/*/lib/{library}")]
        places = [*home.glob(f"lib/{library}"), *from_nvidia, library]
        if not any(loads(str(place), os.RTLD_LAZY) for place in places):
            raise refuse(f"needs {library}, which the installed {installed} lacks", variant, release)


def _torchkiln_load(name: str, file: str) -> None:
    """Added by torchkiln: this package outranks the extension module of its name, and gives way to it."""
    import importlib.util
    import sys
    from pathlib import Path

    spec = importlib.util.spec_from_file_location(name, str(Path(__file__).parent.parent / file))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
