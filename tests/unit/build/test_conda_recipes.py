import json
import re
import subprocess
from types import SimpleNamespace

import jinja2
import pytest
import yaml
from hypothesis import given, settings, strategies as st

from support.cells import cell_of
from support.command import REPOSITORY
from support.files import write_files
from support.toolchains import config_in
from torchkiln.archives.unpack import unpack
from torchkiln.archives.writer import write_conda
from torchkiln.build.backends.conda_build import activation, generated, recipe_folder
from torchkiln.build.job import Job, Options
from torchkiln.errors import BadInput
from torchkiln.packages.metadata import read_metadata
from torchkiln.recipes import cells, load
from torchkiln.recipes.schema import Recipe, Source, StagedSource
from torchkiln.toolchain import conda_specs, conda_tools
from torchkiln.toolchain.activation import Environment

DIFFADAM = REPOSITORY / "recipes/diffadam"
DIFFADAM_CELLS = cells.select(load.find_recipes([str(DIFFADAM)]), cells.Selection(formats=("conda",)))
CPU = cell_of("tiny", "1.12.1", "cpu", "3.10", format="conda")


def job_in(folder, cell=CPU, project=".", env=None):
    source = StagedSource(folder, folder / project, "0")
    return Job(
        Recipe("Tiny_Ext", folder, Source(path=folder)), cell, source, Options(env=env or {}), folder / "log"
    )


def render(text, **variant):
    functions = {"compiler": "{}-compiler".format, "stdlib": "{}-stdlib".format}
    return yaml.safe_load(
        jinja2.Template(text, undefined=jinja2.StrictUndefined).render(**functions, **variant)
    )


@pytest.mark.parametrize(
    ("torch", "variant", "pins"),
    [
        ("1.12.1", "cpu", ["pytorch 1.12.* cpu*"]),
        ("1.11.0", "cu113", ["pytorch 1.11.* cuda112*", "cudatoolkit 11.3.*"]),
        ("2.5.1", "cu126", ["pytorch 2.5.* cuda126*", "cuda-version >=12.6,<13"]),
    ],
)
def test_pins_name_the_pytorch_build_and_the_toolkit(torch, variant, pins):
    assert conda_specs.run_pins(cell_of("tiny", torch, variant, "3.9", format="conda")) == pins


@pytest.mark.parametrize("cell", [cell for _, cell in DIFFADAM_CELLS], ids=lambda cell: cell.id)
def test_diffadams_meta_yaml_says_by_itself_what_torchkiln_would_add(cell, tmp_path):
    variant = recipe_folder.variant(job_in(tmp_path, cell), gcc=9)
    text = (DIFFADAM / "meta.yaml").read_text()
    meta = render(text, **variant, CONDA_PY=cell.python.replace(".", ""), PYTHON="python")
    assert meta["build"]["string"] == cell.label.build_string(cell.python, 0)
    assert meta["build"].get("track_features", []) == conda_specs.tracked_features(cell)
    assert meta["requirements"]["run"] == ["python", *conda_specs.run_pins(cell)]
    assert set(conda_specs.host_pins(cell)) <= set(meta["requirements"]["host"])
    assert f'\nversion = "{meta["package"]["version"]}"\n' in (REPOSITORY / "pkg/pyproject.toml").read_text()


def test_requirements_become_match_specs():
    lines = [
        "Torch>=1.4",
        "NumPy >=1.20, <2",
        "scipy==1.*",
        "six==1.16.0",
        "torch_scatter",
        "rich[jupyter]~=13.1",
    ]
    lines += [
        "tomli; python_version < '3.11'",
        "dataclasses; python_version < '3.7'",
        "pytest; extra == 'test'",
    ]
    assert conda_specs.from_requirements(lines, "3.10") == [
        *("numpy <2,>=1.20", "scipy 1.*", "six ==1.16.0", "pytorch_scatter", "rich ~=13.1", "tomli")
    ]
    with pytest.raises(BadInput, match="by URL"):
        conda_specs.from_requirements(["six @ https://example.invalid/six.whl"], "3.10")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["{{ 1 }}", "{%", "{#", " # [win]", "]", '"', "'", "\\", "\n", ": "]) | st.text()
    )
)
def test_text_survives_jinja_and_selectors(pieces):
    value = {"about": {"summary": "".join(pieces)}, "commands": pieces or ["3.10"]}
    text = generated.inert_yaml(value)
    assert render(text) == value
    assert not re.search(r"\[[^\]]+\]", text)


def test_a_generated_recipe_quotes_the_projects_folder(tmp_path):
    meta = render(generated.meta_yaml(job_in(tmp_path, project="a {{b}}; c")))
    assert meta["package"]["name"] == "tiny-ext"
    assert "pip install './a {{b}}; c' " in meta["build"]["script"]
    assert meta["requirements"]["build"] == ["c-compiler", "cxx-compiler", "c-stdlib"]
    assert "setuptools <70" in meta["requirements"]["host"]


def test_a_projects_other_files_stay_out_of_its_conda_recipe(tmp_path):
    write_files(tmp_path, dict.fromkeys(["build.sh", "recipe.toml", ".env", "extra/helper.sh"], ""))
    assert recipe_folder.handwritten_files(tmp_path) == []
    write_files(tmp_path, {"meta.yaml": ""})
    assert recipe_folder.handwritten_files(tmp_path) == ["build.sh", "extra/helper.sh", "meta.yaml"]
    write_files(tmp_path, {"setup.py": ""})
    assert recipe_folder.handwritten_files(tmp_path) == ["build.sh", "meta.yaml"]


def test_variables_reach_the_build_as_text(tmp_path):
    value = "a b $(echo no) 'c' \"d\"\n`e`"
    (tmp_path / "conda-meta").mkdir()
    environment = Environment(config_in(tmp_path), {}, tmp_path)
    activation.offer(job_in(tmp_path, env={"MINE": value}), environment, tmp_path / "channel")
    unpack(next(tmp_path.glob("channel/*/*.conda")), tmp_path / "files")
    script = next(tmp_path.glob("files/etc/conda/activate.d/*"))
    words = ["bash", "-ec", '. "$0"; printf %s "$MINE"', script]
    assert (
        subprocess.check_output(words, env={"BUILD_PREFIX": tmp_path, "PREFIX": tmp_path}, text=True) == value
    )


def test_the_same_tree_gives_the_same_package(tmp_path):
    files = {"info/index.json": '{"name": "a", "version": "1"}', "lib/a": "a", "lib/b": "b"}
    written = []
    for name, order in (("one", files), ("two", dict(reversed(files.items())))):
        (write_files(tmp_path / name, order) / "lib/link").symlink_to("a")
        (tmp_path / name / "lib/b").chmod(0o700 if name == "one" else 0o775)
        written.append(write_conda(tmp_path / name, tmp_path / f"{name}.out/a-1-0.conda", level=1))
    assert written[0].read_bytes() == written[1].read_bytes()
    assert set(read_metadata(written[0]).members) == {*files, "lib/link"}


def test_only_whole_downloads_reach_the_shared_cache(tmp_path):
    def record(url):
        return json.dumps({"url": url})

    own = {
        "whole-1-0/info/repodata_record.json": record("https://example.invalid/whole"),
        "raced-1-0/info/repodata_record.json": record("https://example.invalid/raced"),
        "ours-1-0/info/repodata_record.json": record("file:///channel/ours"),
        "half-1-0/info/index.json": "{}",
    }
    shared = write_files(tmp_path / "shared", {"raced-1-0/first": ""})
    conda_tools._share_downloads(write_files(tmp_path / "own", own), shared)
    assert sorted(path.relative_to(shared).as_posix() for path in shared.glob("*/*")) == [
        "raced-1-0/first",
        "whole-1-0/info",
    ]


def test_an_archive_goes_once_it_is_unpacked_unless_it_is_local(tmp_path):
    files = dict.fromkeys(("whole.conda", "old.tar.bz2", "coming.conda", "local.conda"), "")
    for name, url in (("whole", "https://c"), ("old", "https://c"), ("local", "file:///c")):
        files[f"{name}/info/repodata_record.json"] = f'{{"url": "{url}"}}'
    write_files(tmp_path, files)
    is_finished = iter([False, True])
    conda_tools._drop_archives(tmp_path, SimpleNamespace(wait=lambda seconds: next(is_finished)))
    assert {path.name for path in tmp_path.glob("*.*")} == {"coming.conda", "local.conda"}
