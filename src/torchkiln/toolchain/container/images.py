"""Choose the image of a build: the one that is named, else the local one, else PyPA's."""

import configparser
import functools
import importlib.util
import re
from pathlib import Path

from torchkiln import process, report, settings
from torchkiln.errors import BadInput, Unavailable
from torchkiln.model import platforms
from torchkiln.store import cache
from torchkiln.toolchain.container import engine
from torchkiln.toolchain.container.engine import Image

LOCAL = "localhost/torchkiln-build"
_MANYLINUX = {"2.17": "manylinux2014", "2.28": "manylinux_2_28"}
_REFERENCE = re.compile(
    r"(?:[A-Za-z0-9][\w.-]*(?::\d+)?/)?[a-z0-9]+(?:(?:[./]|__?|-+)[a-z0-9]+)*"
    r"(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_REGISTRY_SECONDS = 8
_GET_IMAGE = "run `torchkiln image` to make a local one, or set TORCHKILN_IMAGE to one that can be pulled"


def named() -> str | None:
    name = settings.get("TORCHKILN_IMAGE")
    return name and checked(name, "TORCHKILN_IMAGE")


def checked(name: str, origin: str) -> str:
    if len(name) > 512 or not _REFERENCE.fullmatch(name):
        # Not shown, since the likeliest mistake is a URL with a password.
        raise BadInput(
            f"{origin} is not the name of an image",
            "write it like registry.example/team/image:tag, in lower case, with no scheme or password",
        )
    return name


def choose(glibc: str, *, retry: bool) -> Image:
    """Pulls if it must. With `retry`, a registry that failed a short while ago is asked again."""
    name = named()
    image = _obtain((name,) if name else (LOCAL, manylinux(glibc)), bool(name), retry)
    if isinstance(image, Unavailable):
        raise image
    if image.platform != _platform():
        raise Unavailable(f"the image {image.name} is for {image.platform}, not {_platform()}", _GET_IMAGE)
    return image


def manylinux(glibc: str) -> str:
    """PyPA's image, at the digest that the installed cibuildwheel was tested with."""
    # Read without importing cibuildwheel, which a build with nothing to do cannot afford.
    spec = importlib.util.find_spec("cibuildwheel")
    if not spec or not spec.origin:
        raise Unavailable("cibuildwheel is not installed", "reinstall torchkiln")
    pins = configparser.ConfigParser(inline_comment_prefixes="#")
    pins.read(Path(spec.origin).with_name("resources") / "pinned_docker_images.cfg", encoding="utf-8")
    return pins[platforms.host().machine][_MANYLINUX[glibc]]


def first_engine() -> str:
    return _search((LOCAL,))[0]


@functools.cache
def _obtain(names: tuple[str, ...], is_named: bool, retry: bool) -> Image | Unavailable:
    """Returns the error too, so that a process asks once, however many cells it has."""
    try:
        program, image = _search(names)
        if not image and not is_named and settings.registries_only():
            raise Unavailable(
                f"{program} has no build image, and TORCHKILN_REGISTRIES_ONLY forbids a pull", _GET_IMAGE
            )
        if not image:
            settings.require_online("a build image")
        return image or _pull(program, names[-1], retry)
    except Unavailable as error:
        return error


def _search(names: tuple[str, ...]) -> tuple[str, Image | None]:
    """The first of these images that an engine holds, else the first engine that answers."""
    silent: dict[str, str] = {}
    for name in names:
        for program in (program for program in engine.NAMES if program not in silent):
            try:
                if image := engine.find(program, name):
                    return program, image
            except Unavailable as error:
                silent[program] = error.message
    for program in engine.NAMES:
        if program not in silent:
            return program, None
    raise Unavailable(f"no container engine answers: {'; '.join(silent.values())}", engine.INSTALL)


def _pull(program: str, name: str, retry: bool) -> Image:
    failed = ["failed pull", program, name]
    shown = name.partition("@")[0]
    if not retry and cache.noted(failed):
        raise Unavailable(f"{program} could not pull {shown} within the last hour", _GET_IMAGE)
    try:
        # A pull waits minutes for a silent registry. This asks by the same route, and any reply will do.
        process.run([program, "manifest", "inspect", name], timeout=_REGISTRY_SECONDS, check=False)
    except Unavailable:
        cause = "its registry does not answer"
    else:
        with report.step(f"pull {shown}"):
            done = process.run([program, "pull", "--quiet", f"--platform={_platform()}", name], check=False)
        if image := engine.find(program, name):
            return image
        cause = engine.complaint(done)
    cache.note(failed)
    raise Unavailable(f"{program} cannot pull {shown}: {cause}", _GET_IMAGE)


def _platform() -> str:
    return f"linux/{platforms.host().debian}"
