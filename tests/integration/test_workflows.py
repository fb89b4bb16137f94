"""The workflows: linted by the real tools, and their commands run here, job by job."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.command import REPOSITORY
from support.files import published_contents
from support.git import commit_all
from support.github import REPOSITORY as MOCK_REPOSITORY, mock_github
from support.projects import copy_of_repository, plain_project, tiny_project, without_local_version
from support.sites import Site
from support.tools import conda_tool
from torchkiln.host import gpu

WORKFLOWS = sorted((REPOSITORY / ".github/workflows").glob("*.yml"))
RELEASE = yaml.safe_load((REPOSITORY / ".github/workflows/build-and-publish.yml").read_text())
ONE_CELL = """
[tool.torchkiln]
name = "tiny"
matrix = [{torch = ["2.11"], variants = ["cu130"], python = ["3.11"]}]
build.cuda-archs = "9.0"
"""
NO_SECRETS = {f"secrets.{name}": "" for name in RELEASE[True]["workflow_call"]["secrets"]}


def test_actionlint_passes():
    command = [conda_tool("actionlint"), f"-shellcheck={conda_tool('shellcheck')}", *WORKFLOWS]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_zizmor_passes():
    command = [conda_tool("zizmor"), "--offline", "--config", ".github/zizmor.yml", ".github"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda path: path.name)
def test_steps_only_install_and_call_nox_or_torchkiln(workflow):
    document = yaml.safe_load(workflow.read_text())
    assert document.get("permissions") == (None if document == RELEASE else {})
    for job in document["jobs"].values():
        for step in job.get("steps", ()):
            for line in step.get("run", "").splitlines():
                assert re.fullmatch(r"#.*|(pip install|nox|torchkiln|printf|gh api) [^;&|`]+", line)


def test_a_caller_that_grants_only_contents_keeps_working():
    """GitHub refuses the whole call if any job asks for more, even a job that would be skipped."""
    jobs = dict(RELEASE["jobs"])
    attest, pages = jobs.pop("attest"), jobs.pop("pages")
    assert "permissions" not in pages and not any("uses" in step for step in pages["steps"])
    assert {name for job in jobs.values() for name in job["permissions"]} == {"contents"}
    assert RELEASE[True]["workflow_call"]["inputs"]["attest"]["default"] is False
    # It inherits the caller's token, so it runs none of the project's code.
    assert "permissions" not in attest and "inputs.attest &&" in attest["if"]
    assert [step["uses"].partition("@")[0] for step in attest["steps"]] == [
        "actions/download-artifact",
        "actions/attest",
    ]


@pytest.mark.parametrize("origin", ["docs/moving-in.md", "docs/github-actions.md", "init"])
def test_a_caller_fits_todays_workflow_and_lets_it_start_a_pages_build(origin, tmp_path, kiln):
    if origin == "init":
        assert "OWNER and COMMIT" in kiln("init", tmp_path / "my-ops").out
        caller = (tmp_path / "my-ops/.github/workflows/wheels.yml").read_text()
    else:
        caller = re.search(r"```yaml\n(.+?)```", (REPOSITORY / origin).read_text(), re.DOTALL)[1]
    # A tag that is written down here may not exist, or may lack the inputs that the docs show.
    assert set(re.findall(r"OWNER/torchkiln\S*@(\S+)", caller)) == {"COMMIT"}
    assert yaml.safe_load(caller)["jobs"]["wheels"]["permissions"]["pages"] == "write"
    shutil.copytree(REPOSITORY / ".github", tmp_path / ".github")
    (tmp_path / ".git").mkdir()
    # As a local call, whose inputs and outputs actionlint checks.
    (tmp_path / ".github/workflows/release.yml").write_text(
        re.sub(r"OWNER/torchkiln/(\S+)@\S+", r"./\1", caller)
    )
    done = subprocess.run(
        [conda_tool("actionlint"), "-shellcheck="], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_the_schedule_runs_every_slow_test():
    workflow = yaml.safe_load((REPOSITORY / ".github/workflows/slow-tests.yml").read_text())
    slow = [path for path in REPOSITORY.glob("tests/**/test_*.py") if "mark.slow" in path.read_text()]
    parts = {"/".join(path.relative_to(REPOSITORY / "tests").parts[:2]) for path in slow}
    assert set(workflow["jobs"]["nox"]["strategy"]["matrix"]["tests"]) == parts


class Runner:
    """Runs a job's commands in a fresh copy of a project. A folder stands in for GitHub's artifact store."""

    def __init__(self, folder, project, destination):
        self.folder, self.project, self.store = folder, project, folder / "artifacts"
        self.outputs = {}
        self.context = {
            **NO_SECRETS,
            **{
                f"inputs.{name}": spec.get("default", "")
                for name, spec in RELEASE[True]["workflow_call"]["inputs"].items()
            },
            "inputs.destination": destination,
            "github.server_url": "https://127.0.0.1",
            "github.token": "none",
            "runner.environment": "self-hosted",
        }

    def expand(self, text, context):
        def value(expression):
            if "||" in expression:
                first, _, rest = expression.partition("||")
                return value(first) or value(rest)
            if "&&" in expression:
                first, _, rest = expression.partition("&&")
                return value(first) and value(rest)
            if "==" in expression:
                first, _, rest = expression.partition("==")
                return value(first) == value(rest)
            word = expression.strip()
            return word.strip("'") if word.startswith("'") else context[word]

        return re.sub(r"\$\{\{(.+?)\}\}", lambda match: str(value(match[1])), str(text))

    def run(self, job, **context):
        """Returns the first step that fails, or None."""
        temp = self.folder / f"job{len(list(self.folder.glob('job*')))}"
        checkout = shutil.copytree(self.project, temp / "checkout")
        context = {**self.context, "runner.temp": temp, **context}
        (temp / "output").touch()
        (temp / "env").touch()
        for step in RELEASE["jobs"][job]["steps"]:
            action, given = step.get("uses", ""), step.get("with", {})
            if "upload-artifact" in action:
                shutil.copytree(
                    checkout / self.expand(given["path"], context),
                    self.store / self.expand(given["name"], context),
                )
            elif "download-artifact" in action:
                for artifact in self.store.glob(self.expand(given["pattern"], context)):
                    shutil.copytree(artifact, Path(self.expand(given["path"], context), artifact.name))
            elif re.search("torchkiln |printf ", step.get("run", "")):
                settings = {**RELEASE["env"], **step.get("env", {})}
                variables = {
                    **os.environ,
                    **dict(line.split("=", 1) for line in (temp / "env").read_text().splitlines() if line),
                    **{name: self.expand(text, context) for name, text in settings.items()},
                    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
                    "GITHUB_OUTPUT": str(temp / "output"),
                    "GITHUB_ENV": str(temp / "env"),
                    "RUNNER_TEMP": str(temp),
                }
                command = ["bash", "-e", "-c", step["run"]]
                done = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)
                if done.returncode:
                    return done
        self.outputs |= dict(line.split("=", 1) for line in (temp / "output").read_text().splitlines())
        return None


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"inputs.no-substitutions": True}, "needs a substitution"),
        ({"inputs.builder": "a b; c"}, "invalid choice: 'a b; c'"),
        ({"inputs.settings": "MAX_JOBS=1\n\nTORCHKILN_REGISTRIES_ONLY=$(maybe)\n"}, "is '$(maybe)'"),
        ({"secrets.settings": "TORCHKILN_REGISTRIES_ONLY=maybe"}, "is 'maybe'"),
    ],
)
def test_the_inputs_reach_the_build(inputs, complaint, tmp_path):
    runner = Runner(tmp_path, copy_of_repository(tmp_path / "project"), "unused")
    shard = {"join(matrix.shard.cells, ',')": "diffadam-torch1.13.1-cu116-py3.11-linux-64-wheel"}
    runner.context |= {"inputs.builder": "native", "inputs.settings": "TORCHKILN_REGISTRIES_ONLY=1"}
    assert complaint in runner.run("build", **shard, **inputs).stderr


def test_runner_images_are_pinned():
    assert not [workflow.name for workflow in WORKFLOWS if "-latest" in workflow.read_text()]


def without_times(root):
    """A result holds the time of its run, and is named by its content."""
    files = {path: content for path, content in published_contents(root).items() if ".tests/" not in path}
    files["torchkiln-index.json"] = re.sub(rb'"result_files": .*?]', b"", files["torchkiln-index.json"])
    return {path: content for path, content in files.items() if not path.startswith(".")}


@pytest.mark.slow
def test_a_release_shard_by_shard_gives_the_index_of_one_local_run(tmp_path):
    project = tmp_path / "project"
    for name in ("pkg", "csrc", "examples"):
        shutil.copytree(REPOSITORY / name, project / name)
    shutil.copy(REPOSITORY / "LICENSE", project)
    recipe = (REPOSITORY / "recipes/diffadam/recipe.toml").read_text()
    (project / "recipes/diffadam").mkdir(parents=True)
    (project / "recipes/diffadam/recipe.toml").write_text(
        re.sub(r"\[\[matrix\]\]\n(?:.+\n)+", "", recipe)
        + '\n[[matrix]]\ntorch = ["1.12.1"]\nvariants = ["cpu", "cu102"]\n'
    )
    subprocess.run(["git", "init", "--quiet", "--bare", tmp_path / "remote"], check=True)
    runner = Runner(tmp_path, project, f"git+{tmp_path}/remote#gh-pages")

    assert runner.run("plan") is None
    shards = json.loads(runner.outputs["shards"])
    assert (len(shards), runner.outputs["cuda"], runner.outputs["bench"]) == (2, "true", "true")
    for shard in shards:
        cells = {
            "matrix.shard.index": shard["index"],
            "join(matrix.shard.cells, ',')": ",".join(shard["cells"]),
        }
        assert runner.run("build", **cells) is None
    without_gpu = {"needs.gpu.result": "skipped"}
    if not gpu.gpus():
        assert "no usable GPU" in runner.run("gpu", **{"matrix.platform": "linux-64"}).stderr
        assert "needs a pass at level kernels" in runner.run("publish", **without_gpu).stderr
    assert runner.run("publish", **without_gpu, **{"inputs.allow-untested": True}) is None

    for command in ("build", "test"):
        subprocess.run([sys.executable, "-m", "torchkiln", command], cwd=project, check=True)
    subprocess.run(
        ["git", "clone", "-q", "-b", "gh-pages", tmp_path / "remote", tmp_path / "site"], check=True
    )
    assert len(list(tmp_path.glob("site/whl/*/*.whl"))) == 2
    assert without_times(tmp_path / "site") == without_times(project / "dist")
    assert runner.run("plan") is None
    assert runner.outputs["shards"] == "[]"


@pytest.mark.slow
def test_a_release_to_github_leaves_the_files_for_pypi(tmp_path):
    project = without_local_version(tiny_project(tmp_path / "project", files={"pyproject.toml": ONE_CELL}))
    with mock_github(Site("git", tmp_path).path) as github:
        runner = Runner(tmp_path, project, f"github:{MOCK_REPOSITORY}#pages")
        runner.context |= {
            "github.token": github.variables["GH_TOKEN"],
            "inputs.settings": f"GITHUB_API_URL={github.api}\nGITHUB_SERVER_URL={github.web}",
            "inputs.builder": "native",
            "inputs.allow-untested": True,
            "inputs.pypi-torch": "2.11",
            "needs.gpu.result": "skipped",
        }
        assert runner.run("plan") is None
        [shard] = json.loads(runner.outputs["shards"])
        cells = {"matrix.shard.index": 0, "join(matrix.shard.cells, ',')": shard["cells"][0]}
        assert [runner.run("build", **cells), runner.run("publish"), runner.run("pypi")] == [None] * 3
        [(_, asset)] = github.assets()
        assert sorted(file.name for file in runner.store.glob("pypi/*")) == [
            asset["name"].replace("+cu130.torch2.11", ""),
            "tiny-1.0.tar.gz",
        ]
        assert runner.run("plan") is None and runner.outputs["shards"] == "[]"


@pytest.mark.slow
def test_a_pull_request_builds_the_recipes_that_it_changes(tmp_path):
    def add(name, **files):
        matrix = '[[matrix]]\ntorch = "2.11"\nvariants = "cpu"\npython = "3.11"\n'
        plain_project(tmp_path / "recipes" / name, files={"recipe.toml": f'name = "tiny"\n{matrix}', **files})

    add("untouched", **{"answer.h": "#error not this one"})
    add("removed")
    base = commit_all(tmp_path)
    (tmp_path / "recipes/removed/recipe.toml").unlink()
    workflow = yaml.safe_load((REPOSITORY / ".github/workflows/recipes.yml").read_text())
    elsewhere = shlex.join(
        ["nox", "-f", str(REPOSITORY / "noxfile.py"), "--envdir", str(tmp_path.parent / "nox")]
    )
    script = workflow["jobs"]["build"]["steps"][-1]["run"].replace("nox", elsewhere, 1)
    env = {**os.environ, "BASE": base, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for header, status in (("#error broken", 1), ("#define ANSWER 1", 0)):
        add("my ops", **{"answer.h": header})
        commit_all(tmp_path)
        assert subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, env=env).returncode == status
    assert len(list(tmp_path.glob("dist/whl/*/*.whl"))) == 1
