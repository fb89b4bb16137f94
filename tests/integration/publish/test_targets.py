"""Publishing to a folder, a bare git repository and a real seaweedfs, read back as a user would."""

import json
import shutil
import signal
import subprocess
import sys
import urllib.request
from urllib.parse import quote

import pytest

from support import artifacts as tiny, s3_servers
from support.files import contents
from support.servers import served
from support.sites import Site, Watched, git, offered, publish_watched
from support.tools import conda_tool
from support.users import User
from torchkiln.build.sources import stage
from torchkiln.cli import main
from torchkiln.errors import Failed
from torchkiln.index import tree
from torchkiln.publish import release, targets

WRITES = ("create", "replace", "commit")

KILLED_AT_FIRST_PAGE = """
import os, signal, sys
from torchkiln.cli import main
from torchkiln.publish.targets import folder, git, s3
for target in (folder.FolderTarget, git.GitTarget, s3.S3Target):
    def replace(*arguments, write=target.replace):
        write(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)
    target.replace = replace
main(sys.argv[1:])
"""


def test_a_second_publish_merges_without_reading_old_artifacts_and_a_third_writes_nothing(new_site, trees):
    first, second, both = trees
    site, calls = new_site(), []
    assert site.publish(first, "--dry-run") == 0 and site.files() == {}
    assert site.publish(first) == 0
    publish_watched(site, second, lambda *call: calls.append(call))
    assert {path for name, path in calls if name in ("read", "sha256")} == {"torchkiln-index.json"}
    assert site.files() == contents(both)
    calls.clear()
    publish_watched(site, both, lambda *call: calls.append(call))
    assert not [call for call in calls if call[0] in ("create", "replace")]


def test_other_bytes_under_a_published_name_are_refused_even_after_a_yank(new_site, tmp_path, capsys):
    site, file = new_site(), tiny.wheel(tmp_path)
    tiny.add_tested(tmp_path / "dist", file, tiny.conda_package(tmp_path))
    assert site.publish(tmp_path / "dist") == 0
    assert main(["yank", site.dest, file.name[:-1]]) == 2
    assert main(["yank", site.dest, file.name, *(one.name for one in tmp_path.glob("*.tar.bz2"))]) == 0
    assert site.publish(tmp_path / "dist") == 0
    yanked = site.files()
    assert offered(yanked) == set() and f"whl/cu116/{file.name}" in yanked
    assert not [path for path, content in yanked.items() if path.endswith(".html") and b"0.1.0" in content]

    tiny.add_tested(tmp_path / "dist", tiny.wheel(tmp_path, body="fixed = True"), tiny.wheel(tmp_path, "cpu"))
    assert site.publish(tmp_path / "dist") == 1
    assert "raise `build.number`" in capsys.readouterr().err
    assert site.files() == yanked


def test_a_stop_before_any_write_leaves_a_sound_index_and_a_rerun_completes_it(new_site, tmp_path):
    old, new = tiny.wheel(tmp_path), tiny.wheel(tmp_path, version="0.2.0")
    tiny.add_tested(tmp_path / "dist", old)
    site = new_site()
    assert site.publish(tmp_path / "dist") == 0
    tiny.add_tested(tmp_path / "dist", new, tiny.conda_package(tmp_path))
    written = []

    def stop_at_a_new_write(name, path):
        if name in WRITES and (name, path) not in written:
            written.append((name, path))
            raise KeyboardInterrupt

    # Each run starts from what the last one left, and gets one write further.
    with targets.opened(site.dest) as target, stage.each_once() as source_of:
        while True:
            try:
                release.publish(tmp_path / "dist", Watched(target, stop_at_a_new_write), source_of)
                break
            except KeyboardInterrupt:
                assert f"whl/cu116/{old.name}" in offered(site.files())
    assert len(written) > 15
    assert site.files() == contents(tmp_path / "dist")


def test_a_killed_publish_still_installs(new_site, trees, tmp_path):
    first, second, both = trees
    site = new_site()
    assert site.publish(first) == 0
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_AT_FIRST_PAGE, "publish", site.dest, "--dist", second]
    )
    assert killed.returncode == -signal.SIGKILL
    for path, content in site.files().items():
        (tmp_path / "copy" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / path).write_bytes(content)
    with served(tmp_path / "copy") as url:
        user = User(tmp_path / "user", url, "1.13.1+cu116")
        user.type("uv", tiny.install_lines(tree.artifacts(first)[-1], url)[-1])
    assert user.has() == "cu116.torch1.13"
    assert site.publish(second) == 0
    assert site.files() == contents(both)


@pytest.mark.parametrize(
    ("method", "suffix"), [("create", ".whl"), ("replace", ""), ("replace", "index.json")]
)
def test_a_publisher_that_gets_in_between_loses_nothing(new_site, trees, method, suffix):
    first, second, both = trees
    site, rivals = new_site(), [second]

    def let_the_other_finish(name, path):
        if rivals and name == method and path.endswith(suffix):
            publish_watched(site, rivals.pop())

    publish_watched(site, first, let_the_other_finish)
    assert not rivals and site.files() == contents(both)


def test_of_two_publishers_with_one_name_the_later_is_refused(new_site, tmp_path):
    site, rivals = new_site(), [tmp_path / "winner"]
    for name in ("winner", "loser"):
        tiny.add_tested(tmp_path / name, tiny.wheel(tmp_path, body=f"{name} = 1"))

    def let_the_other_finish(name, _):
        if rivals and name == "create":
            publish_watched(site, rivals.pop())

    with pytest.raises(Failed, match="other bytes"):
        publish_watched(site, tmp_path / "loser", let_the_other_finish)
    assert site.files() == contents(tmp_path / "winner")


@pytest.mark.slow
def test_four_processes_at_once_lose_nothing(new_site, tmp_path):
    site, files = new_site(), [tiny.wheel(tmp_path, version=f"0.{number}") for number in range(4)]
    tiny.add_tested(tmp_path / "all", *files)
    command = [sys.executable, "-m", "torchkiln", "publish", site.dest, "--dist", tmp_path / "all", "--only"]
    publishers = [subprocess.Popen([*command, file.name]) for file in files]
    assert [publisher.wait() for publisher in publishers] == [0] * 4
    assert site.files() == contents(tmp_path / "all")


def test_emptied_files_are_repaired_and_a_yank_travels_with_its_file(new_site, trees, tmp_path, kiln):
    site, origin, wheel = new_site(), Site("folder", tmp_path), tree.artifacts(trees[0])[-1]
    assert site.publish(trees[0]) == 0
    with targets.opened(site.dest) as target:
        target.refresh()
        for suffix in ("", ".json"):
            target.restore(wheel.path + suffix, b"")
        target.commit("Damage it")
    assert site.publish(trees[1]) == 1
    assert site.publish(trees[0]) == 0 and site.files() == contents(trees[0])

    assert origin.publish(trees[2]) == 0
    assert kiln("yank", origin.dest, *(file.name for file in origin.path.rglob("*.whl"))).status == 0
    assert site.publish(origin.path) == 0 and site.files() == origin.files()


def test_a_lost_catalogue_drops_no_entry(tmp_path, trees):
    first, second, both = trees
    site = Site("folder", tmp_path)
    assert site.publish(first) == 0
    (site.path / "torchkiln-index.json").unlink()
    assert site.publish(second) == 0
    assert site.files() == contents(both)


def test_git_keeps_the_rest_of_the_branch_and_never_fetches_old_wheels(tmp_path, trees, capsys):
    first, second, _ = trees
    site, work = Site("git", tmp_path), tmp_path / "work"
    git("init", "--quiet", work)
    (work / "index.html").write_text("the project's site")
    git("-C", work, "add", ".")
    git("-C", work, "-c", "user.name=a", "-c", "user.email=a@localhost", "commit", "-m", "Add the site")
    git("-C", work, "push", site.path, "HEAD:refs/heads/pages")
    assert site.publish(first) == 2 and "did not write" in capsys.readouterr().err
    site.dest += ":wheels"
    assert site.publish(first) == 0
    assert site.files()["index.html"] == b"the project's site"

    blob = git("hash-object", next(first.rglob("*.whl"))).strip()
    with targets.opened(site.dest) as target, stage.each_once() as source_of:
        release.publish(second, target, source_of)
        assert blob not in git(
            "-C", target._scratch / "git", "cat-file", "--batch-all-objects", "--batch-check"
        )
    assert len(offered({path.removeprefix("wheels/"): data for path, data in site.files().items()})) == 4
    git("-C", site.path, "fsck", "--strict")


def test_git_refuses_a_file_over_githubs_limit_first(tmp_path, capsys):
    site = Site("git", tmp_path)
    tiny.add_tested(tmp_path / "dist", tiny.wheel(tmp_path, "cpu"), tiny.wheel(tmp_path, "cu116"))
    description = next(tmp_path.glob("dist/whl/cu116/*.whl.json"))
    description.write_text(json.dumps(json.loads(description.read_text()) | {"size": (100 << 20) + 1}))
    assert site.publish(tmp_path / "dist") == 1
    assert "this host takes files up to 104.9 MB" in capsys.readouterr().err
    assert site.files() == {}
    assert site.publish(tmp_path / "dist", "--max-file-size", "1GB") == 0
    assert b".nojekyll" in git("-C", site.path, "ls-tree", "pages")


def test_git_refuses_to_outgrow_github_pages_and_warns_on_other_hosts(tmp_path, kiln, monkeypatch):
    site, dist = Site("git", tmp_path), tmp_path / "dist"
    tiny.add_tested(dist, *(tiny.wheel(tmp_path, version=f"0.{number}") for number in range(12)))
    for description in dist.glob("whl/*/*.whl.json"):
        description.write_text(json.dumps(json.loads(description.read_text()) | {"size": 95 * 10**6}))
    # git itself turns this address into the local repository's.
    address = "https://github.com/owner/site.git"
    git("config", "--file", tmp_path / "gitconfig", f"url.{site.path.as_uri()}.insteadOf", address)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    on_github = ("publish", f"{address}#pages", "--dist", dist)
    assert kiln(*on_github, "--only", "tiny-0.?+*").status == 0
    before, refused = site.files(), kiln(*on_github)
    assert refused.status == 1 and "would hold 1.1 GB" in refused.err and "github:OWNER/REPO" in refused.err
    assert site.files() == before
    assert kiln(*on_github, "--max-site-size", "2GB", "--only", "tiny-0.10+*").status == 0
    elsewhere = kiln("publish", site.dest, "--dist", dist)
    assert elsewhere.status == 0 and "more than GitHub Pages serves" in elsewhere.err
    assert kiln(*on_github).status == 0


def test_git_explains_a_missing_or_refusing_repository(tmp_path, trees, capsys):
    site = Site("git", tmp_path)
    git("-C", site.path, "config", "receive.maxInputSize", "10")
    assert site.publish(trees[0]) == 3 and "exceeds maximum allowed size" in capsys.readouterr().err
    shutil.rmtree(site.path)
    assert site.publish(trees[0]) == 3 and "check the URL" in capsys.readouterr().err


def test_s3_serves_types_and_cache_headers_and_pip_uv_and_conda_install(seaweedfs, use_s3, tmp_path):
    use_s3(seaweedfs)
    site = Site("s3", tmp_path, seaweedfs)
    tiny.add_tested(tmp_path / "dist", tiny.wheel(tmp_path), tiny.conda_package(tmp_path, depends=[]))
    assert site.publish(tmp_path / "dist") == 0
    package, wheel = tree.artifacts(tmp_path / "dist")
    forever = "public, max-age=31536000, immutable"
    for path, expected in {
        "index.html": ("text/html", "no-cache"),
        "conda/linux-64/repodata.json": ("application/json", "no-cache"),
        wheel.path: ("application/zip", forever),
        f"{wheel.path}.metadata": ("text/plain", forever),
    }.items():
        headers = urllib.request.urlopen(f"{site.url}/{quote(path)}").headers
        assert (headers.get_content_type(), headers["Cache-Control"]) == expected
    for installer in ("pip", "uv"):
        user = User(tmp_path / installer, f"{site.url}/none", "1.13.1+cu116")
        done = user.type(installer, tiny.install_lines(wheel, site.url)[-1])
        assert user.has() == "cu116.torch1.13", done.stderr
    mamba = [conda_tool("micromamba"), "create", "--no-rc", "-y", "-p", tmp_path / "conda"]
    done = user.run(*mamba, "--override-channels", "-c", f"{site.url}/conda", "tiny")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "conda/share/tiny/label").read_text() == package.repodata["build"]


def test_s3_explains_a_wrong_key_without_showing_it(seaweedfs, use_s3, monkeypatch, tmp_path, trees, capsys):
    use_s3(seaweedfs)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    assert Site("s3", tmp_path).publish(trees[0]) == 3
    said = capsys.readouterr().err
    assert "SignatureDoesNotMatch" in said and "hunter2" not in said


def test_folder_urls_answer_where_a_key_may_end_in_a_slash(use_s3, tmp_path, trees):
    with s3_servers.mock_server() as (endpoint, _):
        use_s3(endpoint)
        site = Site("s3", tmp_path, endpoint)
        assert site.publish(trees[0]) == site.publish(trees[1]) == 0
        assert urllib.request.urlopen(f"{site.url}/").read() == (trees[2] / "index.html").read_bytes()
        for installer, flag in (("pip", "--extra-index-url"), ("uv", "-f")):
            user = User(tmp_path / installer, f"{site.url}/none", "1.13.1+cu116")
            done = user.install(installer, "tiny==0.2.0", flag, f"{site.url}/whl/torch1.13/cu116/")
            assert user.has() == "cu116.torch1.13", done.stderr


def test_a_server_that_ignores_conditions_needs_a_promise(use_s3, tmp_path, trees, capsys):
    with s3_servers.mock_server(conditional=False) as (endpoint, objects):
        use_s3(endpoint)
        site = Site("s3", tmp_path, endpoint)
        assert site.publish(trees[0]) == 3 and "--single-publisher" in capsys.readouterr().err
        assert not [key for key in objects if "tiny" in key]
        assert site.publish(trees[0], "--single-publisher") == 0
        assert len(offered(site.files())) == 2


def test_an_extra_page_anywhere_in_a_site_grows_follows_a_yank_and_replaces_nobodys(new_site, tmp_path, kiln):
    site, page = new_site(), "mm/cpu/torch2.11.0/index.html"
    recipe = {"publish": {"extra-pages": ["mm/{variant}/torch{torch_full}/index.html"]}}
    old, new = (
        tiny.wheel(tmp_path, "cpu", "2.11.0"),
        tiny.wheel(tmp_path, "cpu", "2.11.0", version="2", recipe=recipe),
    )
    tiny.add_tested(tmp_path / "old", old)
    tiny.add_tested(tmp_path / "new", new)
    assert site.publish(tmp_path / "old") == site.publish(tmp_path / "new") == 0
    assert tiny.links(site.files()[page].decode()) == [old.name, new.name] and len(offered(site.files())) == 2
    assert kiln("yank", site.dest, new.name).status == 0
    assert tiny.links(site.files()[page].decode()) == [old.name]

    other = new_site()
    with targets.opened(other.dest) as target:
        target.refresh()
        target.prepare()
        target.create(page, b"the project's own")
        target.commit("Add a page")
    assert other.publish(tmp_path / "new") == 2
    assert other.files() == {page: b"the project's own"}


def test_s3_serves_an_extra_page_whose_name_has_a_plus(use_s3, tmp_path):
    recipe = {"publish": {"extra-pages": ["whl/torch-{torch_full}+{variant}.html"]}}
    with s3_servers.mock_server() as (endpoint, _):
        use_s3(endpoint)
        site = Site("s3", tmp_path, endpoint)
        for version in ("1", "2"):
            tiny.add_tested(
                tmp_path / "dist", tiny.wheel(tmp_path, "cpu", "2.11.0", version=version, recipe=recipe)
            )
            assert site.publish(tmp_path / "dist") == 0
        for plus in ("+", "%2B"):
            page = urllib.request.urlopen(f"{site.url}/whl/torch-2.11.0{plus}cpu.html").read()
            assert len(tiny.links(page.decode())) == 2
