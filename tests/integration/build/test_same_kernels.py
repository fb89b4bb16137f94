"""Real projects get the same kernels, symbols and initializers from a fast compile as from a plain one."""

import pytest

from support.command import torchkiln
from support.kernels import exports_in, initializers_in, kernels_in, libraries_of
from support.wheels import only_wheel

CELL = (
    "--variant",
    "cu130",
    "--torch",
    "2.11",
    "--python",
    "3.12",
    "--cuda-arch",
    "9.0",
    "--builder",
    "native",
)


def built(recipe, dist, *flags):
    said = torchkiln(
        "build", recipe, *CELL, "--no-test", "--timings", "--rebuild", "--dist", dist, *flags
    ).stdout
    assert ("(pruned)" in said) == (not flags)
    found = {}
    for name, library in libraries_of(only_wheel(dist)).items():
        (dist / "library").write_bytes(library)
        found[name, "kernels"] = kernels_in(library)
        found[name, "exports"] = exports_in(library)
        found[name, "initializers"] = initializers_in(dist / "library")
    return found


@pytest.mark.kernels
@pytest.mark.parametrize("recipe", ["torchsort", "nerfacc", "causal-conv1d", "torch-scatter"])
def test_each_library_holds_what_a_plain_builds_does(recipe, tmp_path):
    fast, plain = built(recipe, tmp_path / "fast"), built(recipe, tmp_path / "plain", "--no-fast-compile")
    assert fast.keys() == plain.keys()
    for key in plain:
        assert fast[key] == plain[key], key
    assert sum(len(found) for (_, kind), found in plain.items() if kind == "kernels") > 5
    assert any(found for (_, kind), found in plain.items() if kind == "exports")
    assert any(any(found) for (_, kind), found in plain.items() if kind == "initializers")
