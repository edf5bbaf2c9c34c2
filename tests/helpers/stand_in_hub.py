"""As much of the Hugging Face Hub's HTTP interface as publishing and loading use, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKEN = "hf_stand_in"


@dataclass
class Repo:
    private: bool = False
    commits: dict = field(default_factory=dict)

    @property
    def head(self):
        return list(self.commits)[-1]

    def commit(self, files, deleted=()):
        earlier = self.commits[self.head] if self.commits else {}
        earlier = {path: content for path, content in earlier.items() if path not in deleted}
        self.commits[hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()] = earlier | files
        return self.head


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large_files, self.downloads = {}, {}, []
        self.refused_cards, self.refused_commits = (), ()

    def add(self, repo_id, folder):
        """Commit a folder's files, as if someone had published them."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.repos.setdefault(repo_id, Repo()).commit(files)

    def environment(self, home):
        """For a process that must know no other Hub."""
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"} | {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
        }


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


class _Missing(Exception):
    pass


class _Handler(BaseHTTPRequestHandler):
    REPO = r"(?P<name>[^/]+/[^/]+)"
    ROUTES = (
        (r"/api/repos/create", "create"),
        (r"/api/repos/delete", "delete"),
        (r"/api/validate-yaml", "validate"),
        (r"/large/(?P<oid>\w+)", "store_large"),
        (rf"/{REPO}\.git/info/lfs/objects/batch", "plan_large"),
        (rf"/api/models/{REPO}/preupload/main", "preupload"),
        (rf"/api/models/{REPO}/commit/main", "commit"),
        (rf"/api/(?:models|datasets)/{REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)", "tree"),
        (rf"/api/(?:models|datasets)/{REPO}(?:/revision/(?P<revision>[^/]+))?", "info"),
        (rf"(?:/datasets)?/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "download"),
    )

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            for pattern, action in self.ROUTES:
                if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                    is_write = self.command in ("POST", "DELETE") and action != "validate"
                    if is_write and self.headers.get("Authorization") != f"Bearer {TOKEN}":
                        return self.reply({"error": "Invalid credentials in Authorization header"}, 401)
                    return getattr(self, action)(**match.groupdict())
            raise _Missing("NotFound", {})
        except _Missing as missing:
            self.reply({"error": "Not found"}, 404, {"X-Error-Code": missing.args[0], **missing.args[1]})

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def snapshot(self, name, revision):
        if name not in self.server.repos:
            raise _Missing("RepoNotFound", {})
        repo = self.server.repos[name]
        commit = repo.head if revision in (None, "main") else revision
        if commit not in repo.commits:
            raise _Missing("RevisionNotFound", {})
        return commit, repo.commits[commit]

    def create(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        exists = name in self.server.repos
        if not exists:
            self.server.repos[name] = Repo(bool(request.get("private")) or request.get("visibility") == "private")
            self.server.repos[name].commit({".gitattributes": b""})
        self.reply({"url": f"{self.server.url}/{name}"}, 409 if exists else 200)

    def validate(self):
        metadata = json.loads(self.body)["content"].split("---\n")[1]
        assert isinstance(yaml.safe_load(metadata), dict)
        errors = [{"message": f"{word} is not allowed"} for word in self.server.refused_cards if word in metadata]
        self.reply({"errors": errors, "warnings": []}, 400 if errors else 200)

    def delete(self):
        request = json.loads(self.body)
        del self.server.repos[f"{request['organization']}/{request['name']}"]
        self.reply({})

    def preupload(self, name):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
        self.reply(
            {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]}
        )

    def plan_large(self, name):
        objects = json.loads(self.body)["objects"]
        upload = [
            each | {"actions": {"upload": {"href": f"{self.server.url}/large/{each['oid']}"}}} for each in objects
        ]
        self.reply({"transfer": "basic", "objects": upload})

    def store_large(self, oid):
        self.server.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
        self.reply({})

    def commit(self, name):
        if name in self.server.refused_commits:
            return self.reply({"error": "Storage limit reached"}, 400)
        files = {}
        deleted = []
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = self.server.large_files[line["value"]["oid"]]
            elif line["key"] == "deletedFile":
                deleted.append(line["value"]["path"])
        commit = self.server.repos[name].commit(files, deleted)
        return self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit})

    def info(self, name, revision):
        commit, files = self.snapshot(name, revision)
        siblings = [{"rfilename": path} for path in files]
        self.reply({"id": name, "sha": commit, "private": self.server.repos[name].private, "siblings": siblings})

    def tree(self, name, revision, folder):
        prefix, entries = f"{folder}/" if folder else "", {}
        for path, content in self.snapshot(name, revision)[1].items():
            if path.startswith(prefix):
                child, _, deeper = path.removeprefix(prefix).partition("/")
                if "recursive=true" in self.path.lower():
                    child, deeper = path.removeprefix(prefix), ""
                kind = "directory" if deeper else "file"
                entries[child] = {
                    "type": kind,
                    "path": prefix + child,
                    "size": len(content),
                    "oid": hashlib.sha1(content).hexdigest(),
                }
        if not entries:
            raise _Missing("EntryNotFound", {})
        self.reply(list(entries.values()))

    def download(self, name, revision, path):
        commit, files = self.snapshot(name, revision)
        if path not in files:
            raise _Missing("EntryNotFound", {"X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(files[path][int(span[1]) : int(span[2]) + 1 if span[2] else None], 206, headers)
        if self.command == "GET":
            self.server.downloads.append(path)
        return self.reply(files[path], headers=headers)
