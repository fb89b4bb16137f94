"""S3 on loopback: a real seaweedfs, and a mock for the habits of other servers that it lacks."""

import functools
import hashlib
import http.server
import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from urllib.parse import parse_qs, unquote, unquote_plus, urlsplit
from xml.sax.saxutils import escape

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support.servers import running

BUCKET = "wheels"
_KEY, _SECRET, _REGION = "test-key", "test-secret", "us-east-1"


def variables(endpoint, home):
    """With these, boto3 has nothing to look for anywhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": _REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(home / "no-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(home / "no-credentials"),
    }


@contextmanager
def seaweedfs(weed, folder):
    """Yield its URL. Anyone may read the bucket."""
    writer = {"name": "writer", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}]}
    identities = [{**writer, "actions": ["Admin"]}, {"name": "anonymous", "actions": ["Read"]}]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [
        *(weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=20", "-volume.minFreeSpace=0"),
        *(
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3",
            "-filer.localSocket=filer",
        ),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stderr=log) as server:
        try:
            _make_bucket(endpoint, server, folder / "log")
            yield endpoint
        finally:
            server.kill()


@functools.cache
def client(endpoint):
    return boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=_KEY,
        aws_secret_access_key=_SECRET,
        region_name=_REGION,
        config=Config(retries={"total_max_attempts": 1}, defaults_mode="legacy"),
    )


def _make_bucket(endpoint, server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if not client(endpoint).list_buckets()["Buckets"]:
                client(endpoint).create_bucket(Bucket=BUCKET)
            client(endpoint).put_object(Bucket=BUCKET, Key="ready", Body=b"yes")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    raise AssertionError(f"seaweedfs did not start:\n{log.read_text()[-2000:]}")


def _free_ports(count):
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class _MockS3(http.server.BaseHTTPRequestHandler):
    """As Amazon does, it keeps a key that ends in a slash, and reads a bare + as a space.

    It also says that a key is missing only to those who may list the bucket, and 403 to the rest.
    """

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        if "list-type" in url.query:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            rows = "".join(
                f"<Contents><Key>{escape(key)}</Key><ETag>{_etag(body)}</ETag>"
                f"<Size>{len(body)}</Size><LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
                for key, (body, _) in sorted(objects.items())
                if key.startswith(prefix)
            )
            self._answer(200, f"<ListBucketResult>{rows}</ListBucketResult>".encode())
        elif not self._allows("s3:GetObject", unquote_plus(url.path)[1:]):
            self._answer(403)
        elif found := objects.get(unquote_plus(url.path).removeprefix(f"/{BUCKET}/")):
            self._answer(200, *found)
        else:
            self._answer(404 if self._allows("s3:ListBucket", BUCKET) else 403)

    do_HEAD = do_GET

    def _allows(self, action, resource):
        if self.server.policy is None or self.headers["Authorization"]:
            return True
        return any(
            (rule["Effect"], rule["Principal"], rule["Action"]) == ("Allow", "*", action)
            and fnmatchcase(f"arn:aws:s3:::{resource}", rule["Resource"])
            and "Condition" not in rule
            for rule in self.server.policy["Statement"]
        )

    def do_PUT(self):
        key = unquote(self.path).removeprefix(f"/{BUCKET}/")
        body = self.rfile.read(int(self.headers["Content-Length"]))
        before = self.server.objects.get(key)
        taken = before and self.headers["If-None-Match"]
        moved = self.headers["If-Match"] not in (None, before and _etag(before[0]))
        if self.server.conditional and (taken or moved):
            self._answer(412)
        else:
            self.server.objects[key] = body, self.headers["Content-Type"]
            self._answer(200)

    def _answer(self, status, body=b"", kind="application/xml"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_server(*, conditional=True, policy=None):
    """Yield its URL and its objects. Without a bucket policy, anyone may read and list."""
    with running(_MockS3) as server:
        server.objects, server.conditional, server.policy = {}, conditional, policy
        yield server.url, server.objects


def _etag(body):
    return f'"{hashlib.md5(body).hexdigest()}"'
