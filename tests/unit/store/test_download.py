import gzip
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import pytest

from support.files import contents
from support.servers import QuietHandler, running
from torchkiln.errors import BadInput, NotFound, Stalled, Unavailable
from torchkiln.store import download, http, mirrors

pytestmark = pytest.mark.usefixtures("scratch", "pauses")


@contextmanager
def answering(*answers):
    """Serve (status, claimed length, body, headers) in turn. Yields the host, and the requests."""
    seen, queue = [], list(answers)

    class Handler(QuietHandler):
        def do_GET(self):
            seen.append(self)
            status, length, body, *headers = queue.pop(0)
            self.send_response(status)
            for header in (("Content-Length", str(length)), *headers):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with running(Handler) as server:
        yield server.url.removeprefix("http://"), seen


def test_a_download_is_tried_again_until_it_is_whole():
    with answering(*[(503, 0, b""), (200, 5, b"wh"), (200, 5, b"whole")] * 2, *[(500, 0, b"")] * 6) as (
        host,
        _,
    ):
        download.fetch(f"http://{host}/file", Path("file"), sha256=sha256(b"whole").hexdigest())
        assert download.read(f"http://{host}/page") == Path("file").read_bytes() == b"whole"
        with pytest.raises(Unavailable, match="HTTP 500"):
            download.read(f"http://{host}/page")


def test_a_wrong_hash_leaves_no_file():
    with answering(*[(200, 1, b"x")] * 2) as (host, _), pytest.raises(BadInput, match="was expected"):
        download.fetch(f"http://{host}/file", Path("out/file"), sha256="0" * 64)
    assert contents("out") == {}


def test_a_password_follows_a_redirect_only_on_its_own_host():
    with (
        answering((404, 0, b"")) as (other, elsewhere),
        answering((302, 0, b"", ("Location", "/next")), (302, 0, b"", ("Location", f"http://{other}/"))) as (
            host,
            seen,
        ),
        pytest.raises(NotFound),
    ):
        download.read(f"http://me:p%40ss@{host}/page")
    assert [one.headers["Authorization"] for one in seen + elsewhere] == ["Basic bWU6cEBzcw=="] * 2 + [None]


def test_netrc_and_pips_proxy_are_used(monkeypatch):
    Path("netrc").write_text("machine 127.0.0.1 login me password p@ss\n")
    monkeypatch.setenv("NETRC", "netrc")
    with answering((200, 2, b"ok")) as (proxy, seen), answering() as (host, direct):
        monkeypatch.setenv("PIP_PROXY", f"http://{proxy}")
        assert download.read(f"http://{host}/page") == b"ok"
    assert (seen[0].path, seen[0].headers["Authorization"], direct) == (
        f"http://{host}/page",
        "Basic bWU6cEBzcw==",
        [],
    )


def test_pips_certificate_or_trusted_host_admits_a_private_server(monkeypatch):
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key", "-out", "cert", *names]
    subprocess.run(["openssl", *request], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert", "key")
    Path("page").write_text("ok")
    with running(QuietHandler, tls=context) as server:
        with pytest.raises(Unavailable, match="certificate verify failed"):
            download.read(f"{server.url}/page")
        for name, value in (("PIP_CERT", "cert"), ("PIP_TRUSTED_HOST", "127.0.0.1")):
            with monkeypatch.context() as patch:
                patch.setenv(name, value)
                assert download.read(f"{server.url}/page") == b"ok"


def test_a_file_keeps_its_compression_and_a_page_loses_it():
    packed = gzip.compress(b"text")
    with answering(*[(200, len(packed), packed, ("Content-Encoding", "gzip"))] * 2) as (host, _):
        download.fetch(f"http://{host}/a.tar.gz", Path("file"), sha256=sha256(packed).hexdigest())
        assert download.read(f"http://{host}/page") == b"text"


def test_pips_and_condas_mirrors_are_followed(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_bytes(b"\xef\xbb\xbf[global]\r\nindex_url = https://a.example/simple/\r\n")
    (tmp_path / "condarc").write_text("custom_channels:\n  conda-forge: https://b.example/conda\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("CONDARC", str(tmp_path / "condarc"))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://c.example https://d.example")
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    assert mirrors.pip_mirrors().index_url == "https://a.example/simple"
    assert mirrors.pip_mirrors().extra_index_urls == ("https://c.example", "https://d.example")
    assert mirrors.conda_channel() == "https://b.example/conda/conda-forge"


def test_a_corrupt_download_is_tried_again_and_the_hash_is_not_blamed():
    right = sha256(b"x").hexdigest()
    with answering(*((200, 1, body) for body in (b"a", b"x", b"a", b"b", b"a", b"a"))) as (host, _):
        download.fetch(f"http://{host}/file", Path("file"), sha256=right)
        with pytest.raises(Unavailable, match="corrupted on its way"):
            download.fetch(f"http://{host}/file", Path("other"), sha256=right)
        with pytest.raises(BadInput) as error:
            download.fetch(f"http://{host}/file", Path("other"), sha256=right, size=1)
    assert error.value.fix.endswith("may be corrupt: try another mirror")


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_login_is_not_called_a_missing_index(kiln, status):
    with answering(*[(status, 0, b"")] * 3) as (host, _):
        done = kiln("install", "tiny", "--index", f"http://me:hunter2@{host}")
    assert (done.status, f"HTTP {status}" in done.err, "password" in done.err) == (3, True, True)
    assert "hunter2" not in done.err


def test_pauses_grow_and_follow_retry_after(pauses):
    busy = [
        (403, 0, b""),
        (502, 0, b""),
        (429, 0, b"", ("Retry-After", "7")),
        (503, 0, b"", ("Retry-After", "9999")),
    ]
    with answering(*busy, (200, 2, b"ok")) as (host, _):
        assert download.read(f"http://{host}/page") == b"ok"
    assert pauses == [0.5, 1, 7, 60]


@pytest.mark.parametrize("more", [b"", b"x"])
def test_a_server_that_trickles_is_given_up_on_aloud(more, monkeypatch, capsys):
    monkeypatch.setattr(http, "STALL_SECONDS", 0.3)
    over = threading.Event()

    class Trickle(QuietHandler):
        def do_GET(self):
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n")
                while not over.wait(0.02):
                    self.wfile.write(more)

    with running(Trickle) as server:
        with pytest.raises(Stalled, match="too slowly"):
            download.read(f"{server.url}/page", timeout=0.3)
        over.set()
    assert "trying again" in capsys.readouterr().err
