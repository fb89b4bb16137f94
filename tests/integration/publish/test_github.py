"""Publishing to a mock of GitHub: wheels as release assets, and real git for the branch."""

import hashlib
import json
import signal
import subprocess
import time
import urllib.request
from types import SimpleNamespace

import pytest

from support import artifacts as tiny
from support.command import command
from support.files import contents, write_files
from support.github import REPOSITORY, TOKEN, Refusal, mock_github
from support.sites import Site, git
from support.tools import conda_tool
from support.users import User
from torchkiln.index import tree
from torchkiln.publish.targets.github import api, releases

DEST = f"github:{REPOSITORY}#pages"
TAG = "wheels-tiny-0.1.0"


@pytest.fixture
def github(tmp_path, monkeypatch, scratch, kiln):
    branch = Site("git", tmp_path)
    with mock_github(branch.path) as mock:
        for name, value in {**mock.variables, "HOME": tmp_path / "home", "GITHUB_TOKEN": ""}.items():
            monkeypatch.setenv(name, str(value))
        mock.branch, mock.waits = branch, []
        for module in (api, releases):
            monkeypatch.setattr(module, "time", SimpleNamespace(sleep=mock.waits.append))
        mock.publish = lambda dist, *flags: kiln("publish", DEST, "--dist", dist, *flags)
        yield mock


@pytest.fixture
def dist(tmp_path):
    tiny.add_tested(tmp_path / "dist", tiny.wheel(tmp_path))
    return tmp_path / "dist"


def served(github):
    """The paths in the catalogue, after fetching each file as a user would and checking its hash."""
    document = json.loads(github.branch.stored().get("torchkiln-index.json", "{}"))
    rows = document.get("artifacts", [])
    for row in rows:
        url = row.get("url") or f"{github.site}/{row['path']}"
        assert hashlib.sha256(urllib.request.urlopen(url).read()).hexdigest() == row["sha256"]
    return sorted(row["path"] for row in rows)


def paths(dist):
    return [artifact.path for artifact in tree.artifacts(dist)]


def tags(github):
    return {one["tag_name"] + " (draft)" * one["draft"]: len(one["assets"]) for one in github.releases}


def is_upload(request):
    return request.path.startswith("/uploads")


def is_write(request):
    return request.path.endswith("git-receive-pack") or (request.host == "api" and request.method != "GET")


def once(matches, act):
    """A hook that acts on the first request that matches."""
    due = [act]
    return lambda request: due.pop()(request) if due and matches(request) else None


def refuse(*reply):
    def act(_):
        raise Refusal(*reply)

    return act


def publisher(dist):
    return subprocess.Popen(command("publish", DEST, "--dist", dist), stdout=subprocess.DEVNULL)


def test_every_installer_gets_its_files_and_a_yank_withdraws_one(github, dist, tmp_path, kiln):
    tiny.add_tested(dist, tiny.wheel(tmp_path, version="0.2.0"), tiny.conda_package(tmp_path, depends=[]))
    assert github.publish(dist, "--dry-run").status == 0 and not any(map(is_write, github.requests))
    assert github.publish(dist).status == 0
    assert served(github) == paths(dist) and tags(github) == {TAG: 1, "wheels-tiny-0.2.0": 1}
    assert not any(path.endswith(".whl") for path in github.branch.stored())
    assert not any(release["latest"] for release in github.releases)
    assert kiln("yank", DEST, tiny.wheel(tmp_path, version="0.2.0").name).status == 0

    page, kiln_install = (
        f"{github.site}/whl/torch1.13/cu116/",
        (*command("install", "tiny"), "--installer", "uv"),
    )
    ways = [
        lambda user: user.install("pip", "tiny", "-f", page),
        lambda user: user.install("uv", "tiny", "--extra-index-url", page),
        lambda user: user.run(*kiln_install, "--index", github.site),
        lambda user: user.run("env", f"GITHUB_SERVER_URL={github.web}", *kiln_install, "--index", DEST),
    ]
    for number, install in enumerate(ways):
        user = User(tmp_path / f"user{number}", "file:///none", "1.13.1+cu116")
        github.requests.clear()
        done = install(user)
        assert [path.name for path in user.site.glob("tiny-*")] == ["tiny-0.1.0+cu116.torch1.13.dist-info"], (
            done
        )
        assert any(request.host == "cdn" for request in github.requests)

    github.requests.clear()
    assert "0 new" in github.publish(dist).out and not any(map(is_write, github.requests))


@pytest.mark.slow
def test_conda_installs_from_the_branch(github, tmp_path, monkeypatch):
    tiny.add_tested(tmp_path / "dist", tiny.conda_package(tmp_path, depends=[]))
    assert github.publish(tmp_path / "dist").status == 0 and tags(github) == {}
    monkeypatch.undo()
    mamba = [
        conda_tool("micromamba"),
        "create",
        "--no-rc",
        "-y",
        "-p",
        tmp_path / "conda",
        "--override-channels",
    ]
    done = User(tmp_path / "user", "file:///none").run(*mamba, "-c", f"{github.site}/conda", "tiny")
    assert (tmp_path / "conda/share/tiny/label").exists(), done.stderr


def test_the_matrix_leaves_out_what_is_published(github, tmp_path, kiln):
    recipe = '[project]\nname = "tiny"\nversion = "0.1.0"\n[[tool.torchkiln.matrix]]\ntorch = ["1.13.1"]\n'
    write_files(
        tmp_path / "tiny", {"pyproject.toml": recipe + 'variants = ["cpu", "cu116"]\npython = ["3.11"]\n'}
    )

    def left():
        return [
            cell["variant"]
            for cell in kiln("matrix", "./tiny", "--skip-published", DEST, "--json").json["cells"]
        ]

    assert left() == ["cpu", "cu116"]
    tiny.add_tested(tmp_path / "dist", tiny.wheel(tmp_path))
    assert github.publish(tmp_path / "dist").status == 0
    assert left() == ["cpu"]


def test_the_token_goes_to_github_alone(github, dist, tmp_path, monkeypatch):
    """With no digest in the listing, the asset of a stopped run is fetched through the redirect."""
    write_files(
        tmp_path, {"home/.gitconfig": "[credential]\nhelper = store\n", "netrc": "default login a password b"}
    )
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("GIT_TRACE", str(tmp_path / "git.log"))
    github.digests = False
    github.before = once(lambda request: request.method == "PATCH", refuse(403, f"No, {TOKEN}"))
    stopped, finished = github.publish(dist, "--json"), github.publish(dist)
    assert (stopped.status, finished.status) == (3, 0)
    sent = {request.host for request in github.requests if TOKEN in str(request.headers)}
    assert sent == {"api"} and any(request.host == "cdn" for request in github.requests)
    assert TOKEN not in stopped.out + stopped.err + finished.out + finished.err
    written = {**contents(tmp_path), **github.branch.stored()}
    assert "git.log" in written and not [path for path in written if TOKEN.encode() in written[path]]


@pytest.mark.parametrize(
    ("destination", "token", "status", "message"),
    [
        (DEST, "", 3, "needs a token"),
        (DEST, "wrong", 3, "Bad credentials"),
        (DEST, "two\nlines", 2, "no token has"),
        ("github:owner/other", TOKEN, 3, "check the URL"),
        ("github:owner", TOKEN, 2, "github:OWNER/REPO"),
        ("github:owner/..", TOKEN, 2, "github:OWNER/REPO"),
        (f"github:{REPOSITORY}#a..b", TOKEN, 2, "cannot name a git branch"),
    ],
)
def test_a_wrong_address_or_token_changes_nothing(
    github, dist, kiln, monkeypatch, destination, token, status, message
):
    monkeypatch.setenv("GH_TOKEN", token)
    done = kiln("publish", destination, "--dist", dist)
    assert (done.status, message in done.err) == (status, True), done.err
    assert (github.branch.stored(), github.releases) == ({}, [])


@pytest.mark.parametrize("immutable", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("moment", [pytest.param("before", marks=pytest.mark.slow), "after"])
def test_a_kill_at_each_write_loses_nothing(github, dist, tmp_path, moment, immutable):
    """Each run starts from what the last one left, and is killed at the first write that none has reached."""
    tiny.add_tested(dist, tiny.wheel(tmp_path, "cpu"))
    github.immutable, reached, running = immutable, [], []

    def kill(request):
        if (
            is_write(request)
            and (write := (request.method, request.path, str(request.query), len(tags(github))))
            not in reached
        ):
            reached.append(write)
            running[-1].kill()
            if moment == "before":
                raise Refusal(500)

    setattr(github, moment, kill)
    while not running or running[-1].returncode:
        running.append(publisher(dist))
        assert running[-1].wait() in (0, -signal.SIGKILL)
        assert served(github) in ([], paths(dist))
    assert len(reached) == 6
    assert served(github) == paths(dist) and tags(github) == {TAG: 2}


@pytest.mark.parametrize("immutable", [False, True])
@pytest.mark.parametrize(
    "write", [pytest.param(n, marks=() if n in (1, 3) else pytest.mark.slow) for n in range(5)]
)
def test_a_publisher_that_gets_in_before_any_write_loses_nothing(github, dist, tmp_path, write, immutable):
    tiny.add_tested(tmp_path / "rival", tiny.wheel(tmp_path, "cpu"))
    github.immutable, statuses = immutable, []
    github.before = once(
        lambda request: is_write(request) and sum(map(is_write, github.requests)) == write + 1,
        lambda _: statuses.append(publisher(tmp_path / "rival").wait()),
    )
    assert github.publish(dist).status == 0 and statuses == [0]
    assert served(github) == sorted(paths(dist) + paths(tmp_path / "rival"))
    assert sum(tags(github).values()) == 2 and not any(release["draft"] for release in github.releases)


@pytest.mark.slow
@pytest.mark.parametrize("immutable", [False, True])
def test_four_processes_at_once_lose_nothing(github, tmp_path, immutable):
    github.immutable, shared = immutable, tiny.wheel(tmp_path, "cpu")
    variants = ("cu113", "cu115", "cu116", "cu117")
    for variant in variants:
        tiny.add_tested(tmp_path / variant, tiny.wheel(tmp_path, variant), shared)
    assert [one.wait() for one in [publisher(tmp_path / variant) for variant in variants]] == [0] * 4
    assert len(served(github)) == 5


def test_other_bytes_are_refused_whether_the_first_run_finished_or_not(github, dist, tmp_path):
    tiny.add_tested(tmp_path / "other", tiny.wheel(tmp_path, body="other = True"))
    github.before = once(lambda request: request.method == "PATCH", refuse(403, "Stopped"))
    assert github.publish(dist).status == 3
    for _ in ("left in a draft", "published"):
        refused = github.publish(tmp_path / "other", "--dry-run")
        assert refused.status == 1 and "other bytes" in refused.err
        assert github.publish(dist).status == 0
    assert served(github) == paths(dist)


def test_of_two_uploads_with_one_name_the_later_is_refused(github, dist, tmp_path):
    tiny.add_tested(tmp_path / "winner", tiny.wheel(tmp_path, body="winner = True"))
    github.before = once(is_upload, lambda _: publisher(tmp_path / "winner").wait())
    refused = github.publish(dist)
    assert refused.status == 1 and "other bytes" in refused.err
    assert served(github) == paths(dist) and tags(github) == {TAG: 1}


@pytest.mark.parametrize("failures", [1, 6])
def test_a_502_that_leaves_an_empty_asset_is_cleared_up(github, dist, failures):
    def fail(request):
        if is_upload(request) and sum(map(is_upload, github.requests)) <= failures:
            github.add_asset(
                github.releases[0], request.query["name"], request.query["label"], state="starter"
            )
            raise Refusal(502, "Bad Gateway")

    github.before = fail
    if failures == 6:
        assert "when GitHub is back" in github.publish(dist).err and served(github) == []
    assert github.publish(dist).status == 0
    assert served(github) == paths(dist) and tags(github) == {TAG: 1}


@pytest.mark.parametrize("finishes", [True, False])
def test_another_publishers_upload_is_waited_for(github, dist, finishes):
    def compete(request):
        if is_upload(request) and sum(map(is_upload, github.requests)) == 1:
            github.add_asset(
                github.releases[0], request.query["name"], request.query["label"], request.body, "starter"
            )
        if finishes and len(github.waits) == 3:
            github.releases[0]["assets"][0]["state"] = "uploaded"

    github.before = compete
    assert github.publish(dist).status == 0 and served(github) == paths(dist)
    assert any(request.method == "DELETE" for request in github.requests) != finishes
    assert len(github.waits) == 3 if finishes else sum(github.waits) >= 60


def test_a_wheel_that_github_renames_goes_on_the_branch(github, tmp_path, kiln):
    """pip takes a wheel's version from its URL."""
    tiny.add_tested(tmp_path / "dist", tiny.wheel(tmp_path, version="1!2"), tiny.wheel(tmp_path))
    done = github.publish(tmp_path / "dist")
    assert done.status == 0 and "to tiny-1.2+cu116" in done.err
    assert served(github) == paths(tmp_path / "dist") and tags(github) == {TAG: 1}
    for number, index in enumerate((github.site, DEST)):
        user = User(tmp_path / f"user{number}", "file:///none", "1.13.1+cu116")
        done = kiln("install", "tiny", "--index", index, "--interpreter", user.python, "--installer", "uv")
        assert list(user.site.glob("tiny-1!2+*")), done.err


def test_an_asset_that_was_renamed_or_deleted_by_hand_is_put_back(github, dist):
    assert github.publish(dist).status == 0
    before = github.branch.stored()
    for damage in (lambda: github.releases[0]["assets"][0].update(name="a.whl"), github.releases.clear):
        damage()
        assert "1 new" in github.publish(dist).out
        assert served(github) == paths(dist) and github.branch.stored() == before


def test_full_sealed_and_retired_releases_are_passed_over_on_any_page_of_the_listing(github, dist):
    full = github.add_release(TAG)
    for number in range(1000):
        github.add_asset(full, f"{number}.whl")
    github.add_release(f"{TAG}-part2")["immutable"] = True
    github.retired_tags.add(f"{TAG}-part3")
    for number in range(150):
        github.add_release(f"v{number}")
    assert github.publish(dist).status == 0 and served(github) == paths(dist)
    assert tags(github)[f"{TAG}-part4"] == 1 and len(github.releases) == 153


@pytest.mark.slow
def test_1001_files_fill_one_release_and_start_another(github, tmp_path):
    tiny.add_tested(tmp_path / "dist", *(tiny.wheel(tmp_path, number=number) for number in range(1001)))
    assert github.publish(tmp_path / "dist").status == 0
    assert tags(github) == {TAG: 1000, f"{TAG}-part2": 1}
    assert sum(request.host == "api" for request in github.requests) < 1001 + 10
    assert len(served(github)) == 1001 and "0 new" in github.publish(tmp_path / "dist").out


def test_builds_with_one_name_get_a_release_each(github, tmp_path, kiln):
    for torch in ("2.1", "2.2"):
        file = tiny.write_wheel(tmp_path / torch, "mmcv", "2.2.0", {"mmcv.py": f"FOR = {torch!r}"})
        assert kiln("index", "--add", file, "--variant", "cpu", "--torch", torch).status == 0
    assert github.publish("dist", "--allow-untested").status == 0
    assert tags(github) == {"wheels-mmcv-2.2.0-torch2.1-cpu": 1, "wheels-mmcv-2.2.0-torch2.2-cpu": 1}
    user = User(tmp_path / "user", "file:///none", "2.1.0+cpu")
    done = kiln("install", "mmcv", "--index", github.site, "--interpreter", user.python, "--installer", "uv")
    assert user.has("mmcv.FOR") == "2.1", done.err


@pytest.mark.parametrize(
    ("status", "message", "headers", "seconds"),
    [
        (429, "Slow down", lambda: {"Retry-After": "7"}, 7),
        (
            403,
            "API rate limit exceeded",
            lambda: {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time()) + 600},
            600,
        ),
        (403, "You have exceeded a secondary rate limit", dict, 60),
    ],
)
def test_a_rate_limit_is_waited_out(github, dist, status, message, headers, seconds):
    github.before = once(is_upload, lambda request: refuse(status, message, headers())(request))
    done = github.publish(dist)
    assert done.status == 0 and "rate limit" in done.err and served(github) == paths(dist)
    assert github.waits == [pytest.approx(seconds, abs=2)]


def test_a_branch_that_holds_wheels_moves_on_to_assets_and_back(github, dist, tmp_path):
    assert github.branch.publish(dist) == 0
    for version, publish in (
        ("2", lambda: github.publish(dist).status),
        ("3", lambda: github.branch.publish(dist)),
    ):
        tiny.add_tested(dist, tiny.wheel(tmp_path, version=version))
        assert publish() == 0 and served(github) == paths(dist)
    assert tags(github) == {"wheels-tiny-2": 1}
    assert git("-C", github.branch.path, "tag", "--merged", "pages") == b"wheels-tiny-2\n"


def test_only_what_lies_on_the_branch_counts_against_its_limits(github, dist, tmp_path):
    tiny.add_tested(dist, tiny.conda_package(tmp_path))

    def resize(pattern, size):
        [description] = dist.glob(pattern)
        description.write_text(json.dumps(json.loads(description.read_text()) | {"size": size}))
        return github.publish(dist, "--dry-run")

    assert resize("whl/*/*.whl.json", (2 << 30) - 1).status == 0
    assert "up to 2.1 GB" in resize("whl/*/*.whl.json", 2 << 30).err
    assert "up to 104.9 MB" in resize("conda/*/*.bz2.json", 200 << 20).err


def test_releases_too_large_to_list_at_once_are_listed_a_few_at_a_time(github, dist, tmp_path, pauses):
    assert github.publish(dist).status == 0
    for number in range(130):
        release = github.add_release(f"other-{number}")
        for asset in range(900 if number < 6 else 0):
            github.add_asset(release, f"{asset}.whl")
    tiny.add_tested(dist, tiny.wheel(tmp_path, "cpu"))
    assert github.publish(dist).status == 0
    assert served(github) == paths(dist)
    assert [len(one["assets"]) for one in github.releases if one["tag_name"].startswith(TAG)] == [2]
