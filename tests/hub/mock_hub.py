"""A Hub on loopback, with as much of the real one's HTTP interface as pushing and loading use."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import transformers.utils.hub
import yaml
from huggingface_hub import constants
from huggingface_hub.hf_api import api as shared_api
from huggingface_hub.utils import _http

USER, ORGANISATION = "tester", "lab"
WRITE_TOKEN, READ_TOKEN = "hf_mock_write", "hf_mock_read"
ROLES = {WRITE_TOKEN: "write", READ_TOKEN: "read"}


@dataclass
class Repository:
    files: dict[str, bytes] = field(default_factory=dict)
    private: bool = False
    gated: bool = False
    commits: int = 0
    earlier: dict[str, dict[str, bytes]] = field(default_factory=dict)  # the files of each earlier commit

    @property
    def sha(self):
        return hashlib.sha1(repr((self.commits, sorted(self.files))).encode()).hexdigest()

    def change(self, files):
        """A new commit."""
        self.earlier[self.sha] = dict(self.files)
        self.files |= files
        self.commits += 1

    def at(self, revision):
        """The commit and its files."""
        if revision in (None, "main", self.sha):
            return self.sha, self.files
        if revision not in self.earlier:
            raise Refusal(404, "RevisionNotFound")
        return revision, self.earlier[revision]


class Refusal(Exception):
    """Its arguments are the status, the error code and further headers."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        self.server.requests.append(self.path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.role = ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        try:
            status, (content, headers) = 200, self.route(unquote(urlsplit(self.path).path))
        except Refusal as refusal:
            status, code, *more = refusal.args
            content, headers = {"error": code}, {"X-Error-Code": code, **dict(*more)}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = answer

    def route(self, path):
        name = r"([^/]+/[^/]+)"
        routes = {
            "/api/whoami-v2": self.whoami,
            "/api/repos/create": self.create,
            "/api/validate-yaml": self.validate,
            f"/api/models/{name}(?:/revision/([^/]+))?": self.info,
            f"/api/models/{name}/auth-check/write": self.check_write,
            f"/api/models/{name}/tree/([^/]+)(/.*)?": self.tree,
            f"/api/models/{name}/preupload/main": self.preupload,
            f"/api/models/{name}/commit/main": self.commit,
            f"/{name}/resolve/([^/]+)/(.+)": self.download,
        }
        if self.server.refusing and re.search(self.server.refusing, path):
            raise Refusal(self.server.status, "Refused")
        for pattern, action in routes.items():
            if match := re.fullmatch(pattern, path):
                result = action(*match.groups())
                return result if isinstance(result, tuple) else (result, {})
        raise Refusal(404, "NoSuchRoute")

    def visible(self, name):
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and not self.role):
            raise Refusal(404 if self.role else 401, "RepoNotFound")
        return repository

    def check_write(self, name):
        if self.role != "write" or name.partition("/")[0] not in (USER, ORGANISATION):
            raise Refusal(403 if self.role else 401, "Forbidden")
        return {}

    def whoami(self):
        if not self.role:
            raise Refusal(401, "Unauthorized")
        return {"name": USER, "orgs": [{"name": ORGANISATION}], "auth": {"accessToken": {"role": self.role}}}

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or USER}/{asked['name']}"
        self.check_write(name)
        self.server.repositories.setdefault(name, Repository(private=asked.get("visibility") == "private"))
        return {"url": f"{self.server.address}/{name}"}

    def validate(self):
        yaml.safe_load(json.loads(self.body)["content"].split("\n---\n")[0])
        return {}

    def info(self, name, revision):
        repository = self.visible(name)
        sha, files = repository.at(revision)
        listed = [{"rfilename": file, "size": len(data)} for file, data in files.items()]
        return {"id": name, "sha": sha, "private": repository.private, "siblings": listed}

    def tree(self, name, revision, folder):
        _, files = self.visible(name).at(revision)
        if folder:
            raise Refusal(404, "EntryNotFound")
        return [{"type": "file", "path": file, "size": len(data), "oid": etag(data)} for file, data in files.items()]

    def preupload(self, name):
        self.check_write(name)
        files = json.loads(self.body)["files"]
        return {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}

    def commit(self, name):
        self.check_write(name)
        repository = self.visible(name)
        repository.change({})
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                repository.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repository.files[line["value"]["path"]]
        return {"commitUrl": f"{self.server.address}/{name}/commit/{repository.sha}", "commitOid": repository.sha}

    def download(self, name, revision, file):
        repository = self.visible(name)
        if repository.gated and file != "README.md":
            raise Refusal(403 if self.role else 401, "GatedRepo")
        sha, files = repository.at(revision)
        headers = {"X-Repo-Commit": sha}
        if (data := files.get(file)) is None:
            raise Refusal(404, "EntryNotFound", headers)
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        return data[int(first) : int(last) + 1 if last else None], headers | {"ETag": f'"{etag(data)}"'}


def etag(data):
    return hashlib.sha1(data).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self, patch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.patch = patch
        self.requests = []
        self.timeouts = []  # of each request, as the client set it
        self.refusing = self.status = None
        self.retries = []  # the pauses that the client would have made
        self.closed_port = socket.socket()  # bound, so that it is ours, and refusing, since it does not listen
        self.closed_port.bind(("127.0.0.1", 0))

    def publish(self, name, folder=None, card=None, **options):
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()} if folder else {}
        self.repositories[name] = Repository(files | ({"README.md": card.encode()} if card else {}), **options)
        return self.repositories[name]

    def log_in(self, token):
        self.patch.setenv("HF_TOKEN", token or "")

    def refuse(self, status, paths="/"):
        """Answer with this status wherever the pattern `paths` is found."""
        self.status = status
        self.refusing = paths

    def go_offline(self):
        self.patch.setattr(constants, "HF_HUB_OFFLINE", True)

    def disconnect(self):
        self.direct_clients_to(f"http://127.0.0.1:{self.closed_port.getsockname()[1]}")

    def direct_clients_to(self, address):
        self.endpoint = address
        self.patch.setattr(constants, "ENDPOINT", address)
        self.patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        for api in (shared_api, transformers.utils.hub.hf_api()):
            self.patch.setattr(api, "endpoint", address)

    def client(self):
        """One that can reach nothing else, through no proxy."""

        def only_the_mock(request):
            if not str(request.url).startswith(f"{self.endpoint}/"):
                pytest.fail(f"A request for {request.url} was about to leave the mock Hub.")
            self.timeouts.append(request.extensions["timeout"]["read"])

        hooks = {"request": [only_the_mock, _http.hf_request_event_hook]}
        return huggingface_hub.utils.httpx.Client(event_hooks=hooks, follow_redirects=True, trust_env=False)


@contextmanager
def mock_hub(home):
    """All of this process's Hub traffic goes to the mock, with an empty cache and a token that can write."""
    with pytest.MonkeyPatch.context() as patch, MockHub(patch) as hub, hub.closed_port:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        hub.direct_clients_to(hub.address)
        hub.log_in(WRITE_TOKEN)
        patch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        patch.setattr(constants, "HF_HUB_CACHE", str(home / "cache"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": hub.retries.append}))
        huggingface_hub.set_client_factory(hub.client)
        try:
            yield hub
        finally:
            huggingface_hub.set_client_factory(_http.default_client_factory)
            hub.shutdown()
