"""GitHub on loopback, after its REST documentation: one repository with git, releases and Pages.

The API, the website with git, the host that assets redirect to, and Pages each have a port of their own.
"""

import base64
import hashlib
import http.server
import itertools
import json
import os
import re
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from support.servers import running

TOKEN = "ghs_not0a0real0token"
REPOSITORY = "owner/project"


class Refusal(Exception):
    def __init__(self, status, message="", headers=(), **fields):
        self.reply = status, json.dumps({"message": message, **fields}).encode(), dict(headers)


def invalid(field, code="custom", **more):
    return Refusal(422, "Validation Failed", errors=[{"code": code, "field": field, **more}])


class GitHub:
    """`before(request)` and `after(request)` run around each request, and may raise a Refusal."""

    def __init__(self, bare):
        self.bare, self.releases, self.requests = bare, [], []
        self.immutable, self.digests, self.retired_tags = False, True, set()
        self.before = self.after = lambda request: None
        self.stored_name = lambda name: re.sub(r"[^\w.+-]", ".", name)
        self._ids, self._lock = itertools.count(1), threading.RLock()

    @property
    def variables(self):
        return {"GITHUB_API_URL": self.api, "GITHUB_SERVER_URL": self.web, "GH_TOKEN": TOKEN}

    def assets(self):
        return [(release, asset) for release in self.releases for asset in release["assets"]]

    def add_release(self, tag, draft=False):
        number = next(self._ids)
        release = {"id": number, "tag_name": tag, "draft": draft, "immutable": False, "assets": []}
        release["upload_url"] = f"{self.api}/uploads/{number}/assets{{?name,label}}"
        self.releases.append(release)
        return release

    def add_asset(self, release, name, label="", content=b"", state="uploaded"):
        asset = {"id": next(self._ids), "name": name, "label": label, "state": state, "content": content}
        release["assets"].append(asset)
        return asset

    def answer(self, request):
        self.requests.append(request)
        try:
            self.before(request)
            with self._lock:
                reply = getattr(self, f"_{request.host}")(request)
            self.after(request)
            return reply
        except Refusal as refusal:
            return refusal.reply

    def _api(self, request):
        if request.authorization not in (None, f"Bearer {TOKEN}"):
            raise Refusal(401, "Bad credentials")
        if request.method != "GET" and not request.authorization:
            raise Refusal(401, "Requires authentication")
        route = f"{request.method} {request.path.removeprefix(f'/repos/{REPOSITORY}')}"
        number = int(found[0]) if (found := re.search(r"\d+", route)) else None
        visible = [one for one in self.releases if request.authorization or not one["draft"]]
        release = next((one for one in visible if one["id"] == number), None)
        owner, asset = next((pair for pair in self.assets() if pair[1]["id"] == number), (None, None))
        match re.sub(r"\d+", "N", route):
            case "GET ":
                return self._json({"html_url": f"{self.web}/{REPOSITORY}", "private": False})
            case "GET /releases":
                return self._page(request, visible[::-1])
            case "POST /releases":
                return self._create(json.loads(request.body))
            case "GET /releases/N" if release:
                return self._json(release)
            case "PATCH /releases/N" if release:
                return self._update(release, json.loads(request.body))
            case "DELETE /releases/N" if release:
                self.releases.remove(release)
                return 204, b"", {}
            case "GET /releases/N/assets" if release:
                return self._page(request, release["assets"])
            case "POST /uploads/N/assets" if release:
                return self._upload(release, request)
            case "GET /releases/assets/N" if asset:
                return self._redirect(asset) if "octet" in request.headers["Accept"] else self._json(asset)
            case "DELETE /releases/assets/N" if asset and not owner["immutable"]:
                owner["assets"].remove(asset)
                return 204, b"", {}
        raise Refusal(404, "Not Found")

    def _create(self, fields):
        if self._git("rev-parse", "--verify", fields.get("target_commitish", "HEAD")).returncode:
            raise invalid("target_commitish", "invalid")
        release = self.add_release(fields["tag_name"], draft=True)
        release["target"] = fields.get("target_commitish", "HEAD")
        return 201, *self._update(release, {"draft": False, **fields})[1:]

    def _update(self, release, fields):
        if release["draft"] and not fields["draft"]:
            tag = fields["tag_name"]
            if tag in self.retired_tags:
                raise invalid("tag_name", message="tag_name was used by an immutable release")
            if any(one["tag_name"] == tag and not one["draft"] for one in self.releases):
                raise invalid("tag_name", "already_exists")
            self._git("tag", tag, release["target"])
            release |= {
                "draft": False,
                "immutable": self.immutable,
                "latest": fields.get("make_latest") != "false",
            }
        return self._json(release)

    def _upload(self, release, request):
        name = self.stored_name(request.query["name"])
        if release["immutable"]:
            raise Refusal(422, "Cannot upload assets to an immutable release.")
        if any(asset["name"] == name for asset in release["assets"]):
            raise invalid("name", "already_exists")
        if len(release["assets"]) >= 1000:
            raise invalid("file_count", message="file_count limited to 1000 assets per release")
        return 201, *self._json(self.add_asset(release, name, request.query.get("label", ""), request.body))[
            1:
        ]

    def _page(self, request, rows):
        size, number = min(int(request.query.get("per_page", 30)), 100), int(request.query.get("page", 1))
        page = rows[(number - 1) * size : number * size]
        # The real list holds each release's assets, and times out on too many.
        if sum(len(row.get("assets", ())) for row in page) > 3000:
            raise Refusal(504, "We couldn't respond to your request in time.")
        return self._json(page)

    def _json(self, value):
        def shown(row):
            public = {key: item for key, item in row.items() if key not in ("content", "assets")}
            if "content" in row:
                has_digest = self.digests and row["state"] == "uploaded"
                public["digest"] = (
                    f"sha256:{hashlib.sha256(row['content']).hexdigest()}" if has_digest else None
                )
            return public

        body = json.dumps([shown(row) for row in value] if isinstance(value, list) else shown(value))
        return 200, body.encode(), {"Content-Type": "application/json"}

    def _redirect(self, asset):
        return 302, b"", {"Location": f"{self.cdn}/{asset['id']}?name={quote(asset['name'])}"}

    def _web(self, request):
        path = request.path.removeprefix(f"/{REPOSITORY}")
        if path.startswith(".git/"):
            return self._smart_http(request, path.removeprefix(".git"))
        if raw := re.fullmatch(r"/raw/(refs/heads/[^/]+)/(.+)", path):
            return self._file(raw[1], raw[2], "text/plain")
        for release, asset in self.assets():
            is_served = not release["draft"] and asset["state"] == "uploaded"
            if is_served and path == f"/releases/download/{release['tag_name']}/{asset['name']}":
                return self._redirect(asset)
        raise Refusal(404, "Not Found")

    def _cdn(self, request):
        [content] = [asset["content"] for _, asset in self.assets() if request.path == f"/{asset['id']}"]
        return 200, content, {"Content-Type": "application/octet-stream"}

    def _pages(self, request):
        path = request.path.removeprefix("/project/") + "index.html" * request.path.endswith("/")
        return self._file(
            "pages", path, "text/html" if path.endswith(".html") else "application/octet-stream"
        )

    def _file(self, branch, path, kind):
        done = self._git("cat-file", "blob", f"{branch}:{path}")
        return 404 if done.returncode else 200, done.stdout, {"Content-Type": kind}

    def _smart_http(self, request, path):
        login = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
        if "receive-pack" in path + request.query.get("service", "") and request.authorization != login:
            raise Refusal(401, "Log in", {"WWW-Authenticate": 'Basic realm="GitHub"'})
        variables = {
            "GIT_PROJECT_ROOT": str(self.bare),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "token",
            "PATH_INFO": path,
            "REQUEST_METHOD": request.method,
            "QUERY_STRING": "&".join(map("=".join, request.query.items())),
            "CONTENT_TYPE": request.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": request.headers["Content-Encoding"] or "",
            "GIT_PROTOCOL": request.headers["Git-Protocol"] or "",
        }
        filtering = ("-c", "uploadpack.allowFilter=true", "-c", "uploadpack.allowAnySHA1InWant=true")
        output = self._git(*filtering, "http-backend", stdin=request.body, **variables).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), body, headers

    def _git(self, *words, stdin=b"", **variables):
        env = {"PATH": os.environ["PATH"], **variables}
        return subprocess.run(["git", *words], cwd=self.bare, env=env, input=stdin, capture_output=True)


class _Handler(http.server.BaseHTTPRequestHandler):
    def handle_any(self):
        url = urlsplit(self.path)
        request = SimpleNamespace(
            host=self.server.role,
            method=self.command,
            path=unquote(url.path),
            query=dict(parse_qsl(url.query)),
            headers=self.headers,
            authorization=self.headers["Authorization"],
            body=self.rfile.read(int(self.headers["Content-Length"] or 0)),
        )
        if self.command == "HEAD":
            request.method = "GET"
        status, body, headers = self.server.github.answer(request)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_):
        pass


@contextmanager
def mock_github(bare):
    """`bare` is the repository. Pages serves its branch `pages`, at `site`."""
    github = GitHub(bare)
    with ExitStack() as servers:
        for role in ("api", "web", "cdn", "pages"):
            server = servers.enter_context(running(_Handler))
            server.role, server.github = role, github
            # A publisher that is killed leaves its connection half open.
            server.handle_error = lambda *_: None
            setattr(github, role, server.url)
        github.site = f"{github.pages}/project"
        yield github
