"""Would each library load? Every link and symbol is looked up as the loader would, and nothing is run."""

import posixpath
import re
from collections.abc import Collection, Iterator

from packaging.utils import canonicalize_name

from torchkiln.audit import advice, names
from torchkiln.audit.context import AuditContext, LoadFailure, backend_family, links_torch, some
from torchkiln.audit.environment import header
from torchkiln.audit.importing import ImportOutcome, ImportSimulation, LoadRefusal
from torchkiln.audit.load_messages import LoadExplainer
from torchkiln.audit.loader import ORIGIN, LoaderRules
from torchkiln.audit.placement import PlacedPackage
from torchkiln.host import interpreter
from torchkiln.inject import resources
from torchkiln.model import platforms
from torchkiln.model.records import Finding
from torchkiln.model.variant import CPU

# Only the CUDA 11 builds of torch 1.x split libtorch_cuda in two.
_SPLIT_LIBRARIES = ("libtorch_cuda_cu.so", "libtorch_cuda_cpp.so")


def check(audit: AuditContext) -> Iterator[Finding]:
    environment = audit.environment
    if environment.torch is None:
        yield from _split_libraries(audit)
    if not environment.sites:
        return
    placement = PlacedPackage(audit.contents, environment)
    if not placement.libraries:
        return
    elsewhere = _left_to_requirements(audit, placement) if audit.ours else {}
    for name, member in elsewhere.items():
        message = f"needs {name}, which its RPATH seeks in a requirement that the audit does not have"
        yield Finding("unresolved-symbol", "warning", member, message, "check it with audit --interpreter")
    rules = _loader_rules(audit, elsewhere)
    simulation = ImportSimulation(audit, placement, rules)
    outcome = simulation.run()
    explainer = LoadExplainer(audit, placement, rules, outcome)
    served = {backend_family(placement.shown(path)) for path in outcome.loaded}
    # Modules for another Python all have one cause, so the gravest speaks for them.
    strangers = [refusal for refusal in outcome.refusals.values() if refusal.for_another_python]
    spokesman = max(strangers, key=lambda refusal: refusal.is_required, default=None)
    for path, refusal in outcome.refusals.items():
        if refusal.for_another_python and refusal is not spokesman:
            continue
        is_error = audit.ours or refusal.is_required
        if not is_error and backend_family(placement.shown(path)) in served and path not in outcome.loaded:
            continue
        # Plug-ins for FFmpeg, MPI or another GPU are left unloaded on a machine that lacks those.
        rest_works = outcome.imports_a_library if simulation.is_module(path) else bool(outcome.loaded)
        is_error |= not rest_works or (links_torch(placement.elf(path, symbols=True)) and _misfits(refusal))
        for code, message, fix in explainer.faults(refusal):
            yield LoadFailure(code, "error" if is_error else "warning", placement.shown(path), message, fix)
    yield from _other_needs(audit, outcome)


def _split_libraries(audit: AuditContext) -> Iterator[Finding]:
    expected = audit.expected
    release = expected.torch or expected.pin.only
    if not expected.cuda_major or (expected.cuda_major == 11 and (release or "1.").startswith("1.")):
        return
    for file, elf in audit.libraries:
        if needed := [name for name in elf.needed if name in _SPLIT_LIBRARIES and name not in audit.inside]:
            yield Finding(
                "unresolved-symbol",
                "error",
                file.path,
                f"needs {some(needed)}, which only the CUDA 11 builds of torch 1.x have",
                "build it against the torch that its label names, or drop the link if it is unused",
            )


def _left_to_requirements(audit: AuditContext, placement: PlacedPackage) -> dict[str, str]:
    """Libraries that only the package's other requirements can bring, each with the file that needs it."""
    metadata, environment = audit.contents.metadata, audit.environment
    lines = [line for line in metadata.requires if not re.search(r"\bextra *==", line)] if metadata else []
    required = {canonicalize_name(re.split(r"[^\w.-]", line)[0]) for line in lines}
    # conda installs a build's requirements beside it.
    if audit.contents.kind != "wheel" or required <= environment.distributions.keys() | {"torch"}:
        return {}
    own = {"..", ".", "torch", *(file.path.partition("/")[0] for file in audit.contents.files)}
    found = {}
    for file, elf in audit.libraries:
        here = posixpath.dirname(file.path) or "."
        folders = (posixpath.normpath(ORIGIN.sub(here, entry)) for entry in elf.rpath if ORIGIN.match(entry))
        for name in elf.needed if any(folder.partition("/")[0] not in own for folder in folders) else ():
            is_known = name in audit.inside or names.is_system(name) or names.is_driver(name) or "/" in name
            is_here = is_known or environment.find(name) or placement.installed(name)
            if not is_here and not advice.belongs_to_another_torch(audit, name):
                found[name] = file.path
    return found


def _loader_rules(audit: AuditContext, elsewhere: Collection[str]) -> LoaderRules:
    environment, major = audit.environment, audit.expected.cuda_major
    if python := environment.python:
        program = header(python.program)
        return LoaderRules(
            machine=program.machine if program.is_program else platforms.host().machine,
            program=python.program,
            library_path=python.library_path,
            refuses_executable_stack=python.refuses_executable_stack,
            sees_python=program.is_program,
        )

    def is_assumed(name: str) -> bool:
        in_labelled_torch = major and names.is_toolkit(name) and names.cuda_major(name) in (None, major)
        is_plain = audit.is_sibling and names.unhashed(name) == name
        is_outside = names.is_driver(name) or names.is_system(name) or name in elsewhere
        return is_outside or bool(is_plain and in_labelled_torch)

    def only_in_sibling(name: str) -> bool:
        is_private = names.unhashed(name) != name and name not in audit.inside
        return audit.is_sibling and (is_private or (name in _SPLIT_LIBRARIES and major != 11))

    core, prefix = environment.find("libc10.so"), environment.prefix
    return LoaderRules(
        machine=header(core).machine if core else platforms.host().machine,
        program=prefix / "bin" / "python" if prefix and (prefix / "conda-meta").is_dir() else None,
        # What the build machine happens to have is no use to those who install our build.
        trusts_host=not audit.ours,
        is_assumed=is_assumed,
        is_refused=only_in_sibling,
        is_ignored=lambda name: audit.is_sibling and audit.expected.variant == CPU and names.is_cuda(name),
    )


def _misfits(refusal: LoadRefusal) -> bool:
    """It is at odds with torch, CUDA or the C++ runtime, which no package takes for optional."""
    faults = refusal.faults
    lacks_cuda = any(names.is_torch(name) or names.is_toolkit(name) for name in faults.missing)
    return lacks_cuda or bool(faults.too_old or faults.executable_stack or faults.undefined)


def _other_needs(audit: AuditContext, outcome: ImportOutcome) -> Iterator[Finding]:
    environment, name = audit.environment, audit.contents.name
    if environment.python is None:
        return
    present = resources.cpu_features() if outcome.cpu_features else None
    if present and (lacking := sorted(outcome.cpu_features - present)):
        fix = "compile it on this machine, or take a build for an older CPU"
        yield LoadFailure("cpu-too-old", "error", name, f"needs a CPU with {some(lacking)}", fix)
    attempt = environment.torch_import if outcome.imports_torch else None
    if attempt and attempt.error:
        message = f"needs torch, which does not import there: {attempt.error}"
        yield LoadFailure("torch-import-fails", "error", name, message, "run torchkiln doctor for the cause")
    # An installer would add an archive's requirements.
    wanted = outcome.required_packages & (
        {"torch"} if audit.contents.kind != "installed" else outcome.required_packages
    )
    for package in interpreter.lacking_modules(environment.python, wanted):
        fix = (
            advice.other_build(audit)
            if package == "torch"
            else f"install the package that provides {package}"
        )
        yield LoadFailure("missing-package", "error", name, f"imports {package}, which is not installed", fix)
