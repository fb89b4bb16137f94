"""An S3 bucket as a destination. Credentials, region and endpoint come from boto3's usual settings."""

import base64
import hashlib
import io
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from torchkiln import report
from torchkiln.errors import BadInput, Unavailable
from torchkiln.index import pages
from torchkiln.model import layout
from torchkiln.publish.targets.base import Conflict, Limits, Target, Upload

_FOREVER = "public, max-age=31536000, immutable"
_REVALIDATE = "no-cache"
_HTML = "text/html; charset=utf-8"
_CONTENT_TYPES = {
    "html": _HTML,
    "json": "application/json",
    "yanked": "application/json",
    "uploaded": "application/json",
    "metadata": "text/plain; charset=utf-8",
    "txt": "text/plain; charset=utf-8",
    "whl": "application/zip",
    "bz2": "application/x-bzip2",
    "zst": "application/zstd",
}
_PROBE = ".torchkiln-probe"
_MISSING = "whl/.torchkiln-missing"
_FOLDER_PROBE = "whl/"
_FOLDER_PROBE_PAGE = b'<!DOCTYPE html><title>Wheels</title><a href="../index.html">Choose a build</a>\n'


class S3Target(Target):
    parallel_writes = 8

    def __init__(self, url: str, *, single_publisher: bool = False) -> None:
        self._bucket, _, prefix = url[len("s3://") :].partition("/")
        if not self._bucket:
            raise BadInput(f"{url} names no bucket", "write it like s3://bucket/prefix")
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self._conditional = not single_publisher
        self._serves_folders: bool | None = None
        self._listed: dict[str, dict[str, Any]] = {}
        try:
            import boto3
            from botocore import UNSIGNED
            from botocore.config import Config
        except ImportError as error:
            raise Unavailable("publishing to S3 needs boto3", "pip install boto3") from error
        # Content-MD5 guards each write. Not every server reads boto3's newer checksums.
        config = Config(
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            connect_timeout=10,
            retries={"mode": "standard"},
        )
        with self._explained():
            try:
                session = boto3.session.Session()
                self._client = session.client("s3", config=config)
                self._anonymous = session.client(
                    "s3", config=config.merge(Config(signature_version=UNSIGNED))
                )
            except ValueError as error:
                raise BadInput(str(error), "set AWS_ENDPOINT_URL to a URL like https://host:port") from error

    def limits(self, path: str) -> Limits:
        return Limits(file=5 * 10**9)  # of one PUT

    def listing(self) -> Mapping[str, str]:
        self._listed = self._objects()
        return {
            path: item["ETag"] for path, item in self._listed.items() if not path or layout.is_inside(path)
        }

    def sizes(self, paths: Collection[str]) -> Mapping[str, int]:
        return {path: self._listed[path]["Size"] for path in paths}

    def versions(self, pages: Collection[str]) -> Mapping[str, str]:
        objects = self._objects()
        return {key: objects[key]["ETag"] for path in pages for key in _keys_of(path) if key in objects}

    def arrivals(self, paths: Collection[str]) -> Mapping[str, datetime]:
        objects = self._objects()
        return {path: objects[path]["LastModified"] for path in paths}

    def read(self, path: str) -> bytes:
        with self._explained():
            return bytes(self._client.get_object(**self._address(path))["Body"].read())

    def sha256(self, path: str) -> str:
        with self._explained():
            noted = self._client.head_object(**self._address(path))["Metadata"]
            if known := {name.lower(): value for name, value in noted.items()}.get("sha256"):
                return str(known)
            digest = hashlib.sha256()
            for chunk in self._client.get_object(**self._address(path))["Body"].iter_chunks(1 << 20):
                digest.update(chunk)
            return digest.hexdigest()

    def prepare(self) -> None:
        """Ask the server what it can do: some accept a condition or a folder's page, and ignore it."""
        if self._serves_folders is not None:
            return
        if self._conditional:
            self._put(_PROBE, b"\n", {"IfNoneMatch": "*"})
            if self._put(_PROBE, b"\n", {"IfNoneMatch": "*"}) or self._put(
                _PROBE, b"\n", {"IfMatch": f'"{"0" * 32}"'}
            ):
                raise self._unconditional()
        try:
            self._put(_FOLDER_PROBE, _FOLDER_PROBE_PAGE, {})
            self._serves_folders = self.read(_FOLDER_PROBE) == _FOLDER_PROBE_PAGE
        except Unavailable:
            self._serves_folders = False
        if not self._serves_folders:
            report.warn(
                "this server keeps no page under a folder's URL, which --extra-index-url needs; "
                "the printed `-f .../index.html` commands and conda work"
            )

    def create(self, path: str, content: Upload | bytes) -> bool:
        return self._put(path, content, {"IfNoneMatch": "*"} if self._conditional else {})

    def restore(self, path: str, content: Upload | bytes) -> None:
        self._put(path, content, {})

    def spread(self, pages: dict[str, bytes]) -> dict[str, bytes]:
        return {
            key: content
            for path, content in pages.items()
            for key in _keys_of(path)
            if layout.file_name(key) or (self._serves_folders and self._prefix + key)
        }

    def holds(self, version: str, content: bytes) -> bool:
        return version.strip('"') == hashlib.md5(content, usedforsecurity=False).hexdigest()

    def replace(self, path: str, content: bytes, version: str | None) -> None:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        if not self._put(path, content, condition if self._conditional else {}):
            raise Conflict

    def commit(self, message: str) -> None:
        if self._public_status(layout.CATALOGUE) == 200 and self._public_status(_MISSING) == 403:
            report.warn(
                "this bucket answers 403 for a file that it lacks, which stops pixi, and uv with "
                f'--extra-index-url; allow "s3:ListBucket" on arn:aws:s3:::{self._bucket} in its policy'
            )

    def _public_status(self, path: str) -> int | None:
        """What a user with no credentials is told."""
        from botocore import exceptions

        try:
            self._anonymous.head_object(**self._address(path))
        except exceptions.ClientError as error:
            return int(error.response["ResponseMetadata"]["HTTPStatusCode"])
        except exceptions.BotoCoreError:
            return None
        return 200

    def _objects(self) -> dict[str, dict[str, Any]]:
        with self._explained():
            batches = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix
            )
            return {
                item["Key"].removeprefix(self._prefix): item
                for batch in batches
                for item in batch.get("Contents", ())
            }

    def _put(self, path: str, content: Upload | bytes, condition: dict[str, str]) -> bool:
        is_folder = not layout.file_name(path)
        kind = _HTML if is_folder else _CONTENT_TYPES.get(path.rpartition(".")[2], "application/octet-stream")
        stream = content.source.open("rb") if isinstance(content, Upload) else io.BytesIO(content)
        with self._explained(), stream:
            md5 = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
            stream.seek(0)
            try:
                self._client.put_object(
                    **self._address(path),
                    **condition,
                    Body=stream,
                    ContentMD5=base64.b64encode(md5.digest()).decode(),
                    ContentType=kind,
                    CacheControl=_REVALIDATE if kind == _HTML or pages.is_page(path) else _FOREVER,
                    Metadata={"sha256": content.sha256} if isinstance(content, Upload) else {},
                )
            except self._client.exceptions.ClientError as error:
                status = error.response["ResponseMetadata"].get("HTTPStatusCode") if condition else None
                if status == 412:
                    return False
                if status == 409:
                    raise Conflict from error
                if status == 501:
                    raise self._unconditional() from error
                raise
        return True

    def _address(self, path: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + path}

    def _unconditional(self) -> Unavailable:
        return Unavailable(
            f"the server of s3://{self._bucket} does not honour conditional writes, "
            "so two publishers at once could lose files",
            "if only one ever runs at a time, add --single-publisher",
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore import exceptions

        try:
            yield
        except exceptions.ParamValidationError as error:
            raise BadInput(f"{self._bucket!r} is not a bucket's name", "write s3://bucket/prefix") from error
        except (exceptions.BotoCoreError, exceptions.ClientError) as error:
            raise Unavailable(
                f"s3://{self._bucket}: {error}",
                "check the bucket, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL; "
                "the key must be allowed to list, get and put",
            ) from error


def _keys_of(page: str) -> list[str]:
    """S3 reads a bare + as a space. It does not serve `dir/index.html` for `dir/`, which can be a key."""
    paths = [page.removesuffix(layout.PAGE), page] if layout.file_name(page) == layout.PAGE else [page]
    return list(dict.fromkeys(key for path in paths for key in (path.replace("+", " "), path)))
