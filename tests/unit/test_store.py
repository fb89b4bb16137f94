"""Atomic writes, hashes, downloads, unpacking and the cache."""

import http.server
import io
import os
import random
import subprocess
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import pytest
from tiny_index import contents

from torchkiln.errors import BadInput, Unavailable
from torchkiln.store import atomic, cache, download, hashing, unpack

FILES = {f"top/file{number}": random.Random(number).randbytes(700) for number in range(4)}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    atomic.write(Path("out/file"), "old")
    with pytest.raises(KeyboardInterrupt), atomic.replacing(Path("out/file")) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert contents("out") == {"file": b"old"}


def test_a_trees_hash_follows_names_bytes_and_the_executable_bit_only():
    file = Path("tree/a")
    atomic.write(file, "x")
    seen = [hashing.tree_sha256(file.parent)]
    os.utime(file, (0, 0))
    file.chmod(0o600)
    assert hashing.tree_sha256(file.parent) == seen[0]
    for change in (lambda: file.chmod(0o700), lambda: file.write_text("y"), lambda: file.rename("tree/b")):
        change()
        seen.append(hashing.tree_sha256(file.parent))
    assert len(set(seen)) == 4


def tar(members, mode="w"):
    """A member's value is its bytes, or a link's type and target."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as archive:
        for name, value in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(value, bytes):
                member.size = len(value)
            else:
                member.type, member.linkname = value
            archive.addfile(member, io.BytesIO(value) if member.size else None)
    return stream.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, value in members.items():
            archive.writestr(zipfile.ZipInfo(name), value, method)
    return stream.getvalue()


def unpacked(content):
    Path("archive").write_bytes(content)
    cache.remove_tree(Path("a/out"))
    unpack.unpack(Path("archive"), Path("a/out"))
    return contents("a/out")


def test_padding_after_a_compressed_tar_is_ignored():
    assert unpacked(tar(FILES, "w:gz") + b"\n") == FILES


def test_links_within_the_archive_are_kept():
    members = {"a/file": b"x", "b/soft": (tarfile.SYMTYPE, "../a/file"), "hard": (tarfile.LNKTYPE, "a/file")}
    assert unpacked(tar(members)) == dict.fromkeys(members, b"x")


@pytest.mark.parametrize(
    "content",
    [
        tar({"../escaped": b"x"}),
        zipped({"..\\escaped": b"x"}),
        tar({"up": (tarfile.SYMTYPE, ".."), "up/escaped": b"x"}),
        tar({"here": (tarfile.SYMTYPE, "."), "up": (tarfile.SYMTYPE, "here/..")}),
        tar({"hard": (tarfile.LNKTYPE, "../../archive")}),
    ],
    ids=["dots", "backslash", "through a link", "two links", "hard link"],
)
def test_nothing_leaves_the_folder(content):
    with pytest.raises(BadInput, match="leaves its folder"):
        unpacked(content)
    assert not Path("a/escaped").exists()


@pytest.mark.parametrize(("limit", "value"), [("MAX_MEMBERS", 3), ("MAX_BYTES", 2000)])
@pytest.mark.parametrize("pack", [tar, zipped])
def test_the_limits(monkeypatch, limit, value, pack):
    monkeypatch.setattr(unpack, limit, value)
    with pytest.raises(BadInput, match="more than"):
        unpacked(pack(FILES))


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz", "w:bz2", "zip"])
def test_an_archive_that_is_cut_short_is_never_taken_for_a_smaller_one(mode):
    whole = zipped(FILES) if mode == "zip" else tar(FILES, mode)
    assert unpacked(whole) == FILES
    for length in range(0, len(whole), 64):
        try:
            assert unpacked(whole[:length]) == FILES, length
        except BadInput as error:
            assert "archive" in error.message


@pytest.mark.parametrize(
    "whole", [tar(FILES, "w:gz"), zipped(FILES), zipped(FILES, zipfile.ZIP_LZMA)], ids=["gzip", "zip", "lzma"]
)
def test_a_damaged_archive_gives_the_right_bytes_or_a_message(whole):
    chance = random.Random(0)
    for _ in range(120):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        try:
            assert set(unpacked(damaged).values()) <= set(FILES.values())
        except BadInput as error:
            assert "archive" in error.message


@contextmanager
def answering(*answers):
    """Serve (status, claimed length, body) in turn. Yields the host, and the requests' headers."""
    seen, queue = [], list(answers)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            status, length, body = queue.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def test_a_download_is_tried_again_until_it_is_whole(monkeypatch):
    monkeypatch.setattr(download.time, "sleep", lambda _: None)
    with answering(*[(503, 0, b""), (200, 5, b"wh"), (200, 5, b"whole")] * 2, *[(500, 0, b"")] * 3) as (
        host,
        _,
    ):
        download.fetch(f"http://{host}/file", Path("file"), sha256=sha256(b"whole").hexdigest())
        assert download.read(f"http://{host}/page") == Path("file").read_bytes() == b"whole"
        with pytest.raises(Unavailable, match="HTTP 500"):
            download.read(f"http://{host}/page")


def test_a_wrong_hash_leaves_no_file():
    with answering((200, 1, b"x")) as (host, _), pytest.raises(BadInput, match="was expected"):
        download.fetch(f"http://{host}/file", Path("out/file"), sha256="0" * 64)
    assert contents("out") == {}


def test_a_password_does_not_follow_a_redirect():
    with answering((302, 0, b""), (404, 0, b"")) as (host, seen), pytest.raises(download.NotFound):
        download.read(f"http://me:p%40ss@{host}/page")
    assert [headers["Authorization"] for headers in seen] == ["Basic bWU6cEBzcw==", None]


def test_an_entry_is_filled_once_however_many_ask():
    fills = []
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: cache.entry("kind", "name", fills.append), range(8)))
    assert fills == list(folders) == [cache.path_of("kind", "name")]


def in_another_process(code):
    program = f"import os; from torchkiln.store import cache\n{code}"
    return subprocess.run([sys.executable, "-c", program], check=False).returncode


def test_what_a_killed_process_left_is_made_again_or_cleared():
    code = (
        "with cache.workspace(): cache.entry('kind', 'name', lambda to: ((to / 'half').touch(), os._exit(9)))"
    )
    assert in_another_process(code) == 9
    assert list(contents(cache.entry("kind", "name", lambda folder: (folder / "whole").touch()))) == ["whole"]
    with cache.workspace() as first, cache.workspace() as second:
        assert set(first.parent.iterdir()) == {first, second}


def test_a_damaged_entry_is_made_again():
    assert in_another_process("cache.entry('kind', 'name', lambda to: (to / 'file').write_text('good'))") == 0
    (cache.path_of("kind", "name") / "file").write_text("")
    folder = cache.entry("kind", "name", lambda folder: (folder / "file").write_text("again"))
    assert contents(folder) == {"file": b"again"}


def test_removing_a_link_to_a_folder_leaves_that_folder_alone():
    atomic.write(Path("kept/file"), "x")
    Path("link").symlink_to("kept")
    cache.remove_tree(Path("link"))
    assert not os.path.lexists("link")
    assert contents("kept") == {"file": b"x"}
