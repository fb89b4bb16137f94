"""What counts as a secret, and what only looks like one."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import certifi
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings, strategies as st

from support.command import REPOSITORY
from torchkiln.audit import secrets
from torchkiln.model.records import Secret

BODY = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7"
HEAD = "-----BEGIN RSA " + "PRIVATE KEY-----"
TOKEN = "ghp_" + "a1B2" * 9
quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def search(tmp_path):
    def search(content, name="file", masked=None):
        (tmp_path / "file").write_bytes(content)
        return secrets.in_files({name: tmp_path / "file"}, masked)

    return search


@pytest.mark.parametrize(
    "text",
    [
        f"{HEAD}\n{BODY}",
        f"{HEAD}\r\nProc-Type: 4,ENCRYPTED\r\nDEK-Info: AES-128-CBC,AB12\r\n\r\n{BODY}",
        f'{{"private_key": "{HEAD}\\n{BODY}"}}',
        f'KEY = ("{HEAD}\\n"\n    "{BODY}")',
        f"Private-Lines: 14\n{BODY}",
        "https://me:hunter2@example.org/a",
        "postgres://me:a/b+c@db:5432/x",
        "redis://:hunter2@cache",
        "https://example.org/simple,https://me:hunter2@example.org/private",
        "Requires-Dist: a @ git+https://me:password@example.org/a",
        f"git+https://{TOKEN}@github.com/a/b",
        f"https://example.org/a.whl?private_token={TOKEN}",
        "https://conda.example.org/t/ab-12345678-1234-1234-1234-123456789abc/channel",
    ],
)
def test_a_secret_is_found(search, text):
    assert len(search(text.encode())) == 1


@pytest.mark.parametrize(
    "text",
    [
        f'if line == "{HEAD}": parse()',
        f"-----BEGIN PUBLIC KEY-----\n{BODY}",
        "git+ssh://git@github.com/a/b.git@v1",
        "git+https://example.org:8443/a/b.git@v1",
        "http://[::1]:80/a@b",
        "https://medium.com/@somebody/a-story",
        "set it to https://user:password@proxy:3128",
        "a @ https://me:${TOKEN}@example.org/a",
        'f"https://{user}:{password}@{host}"',
        "https://me:****@example.org",
        "git clone https://oauth2:$token@example.org/a",
        "https://__token__:YOUR_GITLAB_TOKEN@example.org/simple",
        f"https://circleci.com/gh/a/b.svg?circle-token={TOKEN}",
    ],
)
def test_what_only_looks_like_one_is_not(search, text):
    assert search(text.encode()) == []


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        (".env", True),
        ("a/.env.local", True),
        ("a/.env.example", False),
        ("a/.envrc.py", False),
        ("env", False),
    ],
)
def test_a_file_of_variables_is_known_by_its_name(search, name, is_secret):
    assert bool(search(b"A=1", name)) == is_secret


def test_public_certificates_and_our_own_recipes_and_sources_raise_no_alarm():
    assert secrets.in_files({"cacert.pem": REPOSITORY / certifi.where()}) == []
    for folder in ("recipes", "pkg", "csrc", "examples", "src/torchkiln/scaffold", "src/torchkiln/testing"):
        assert secrets.in_folder(REPOSITORY / folder) == []


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner", content)
    return buffer.getvalue()


def tarred(content):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        header = tarfile.TarInfo("inner")
        header.size = len(content)
        archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


PACKERS = st.sampled_from([zipped, tarred, gzip.compress, bz2.compress, lzma.compress, zstandard.compress])


@quick
@given(st.lists(PACKERS, max_size=4), st.integers(0, 3000))
def test_a_value_is_found_at_any_place_in_any_nest_of_archives(search, monkeypatch, packers, offset):
    monkeypatch.setattr(secrets, "_CHUNK", 7)
    content = b" " * offset + TOKEN.encode()
    for pack in packers:
        content = pack(content)
    path = "file" + "/inner" * sum(pack in (zipped, tarred) for pack in packers)
    assert search(content, masked={TOKEN.encode(): "KEY"}) == [Secret(path, "the masked value of KEY")]


@quick
@given(PACKERS, st.integers(8, 200), st.binary(max_size=20))
def test_a_damaged_archive_is_no_crash(search, pack, length, rest):
    assert all(one.path.startswith("file") for one in search(pack(BODY.encode() * 9)[:length] + rest))


def test_an_archive_that_cannot_be_searched_does_not_pass(search):
    assert "too damaged" in search(zipped(BODY)[:-30])[0].kind


def test_a_waiver_matches_whole_names_at_the_end_of_a_path():
    found = [Secret(path, "") for path in ("a.whl/tests/a.key", "a.whl/mytests/a.key", "a.whl/tests/.env")]
    assert secrets.unwaived(found, ["tests/*.key"]) == found[1:]
