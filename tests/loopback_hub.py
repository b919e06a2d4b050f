"""A stand-in for the endpoints that the hub's real client reads models and data sets from."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.heads, self.downloaded = {}, {}, []
        self.busy_for = 0
        """How many requests are answered with 429."""
        self.busy_headers = {"Retry_After": 0}
        self.hangs_up_for = 0
        """How many requests get no answer at all."""
        self.stated_size = None
        """What a repository's description gives as the size of each file."""
        self.environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(folder / "hf"),
            "FTLAUNCH_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def commit(self, repo, files):
        sha = self.heads[repo] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repo, sha] = files
        return sha


@contextmanager
def serving(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def answer(self, value, status=200, **headers):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, header in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(header))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if hub.busy_for:
            hub.busy_for -= 1
            return self.answer({"error": "slow down"}, 429, **hub.busy_headers)
        if hub.hangs_up_for:
            hub.hangs_up_for -= 1
            return None
        if api := API.fullmatch(url.path):
            repo, action, revision, path = api.groups("")
        else:
            (repo, revision, path), action = FILE.fullmatch(url.path).groups(), "resolve"
        if repo not in hub.heads:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        sha, path = hub.heads[repo] if revision in ("", "main") else revision, unquote(path)
        if (files := hub.commits.get((repo, sha))) is None:
            return self.answer({}, 404, X_Error_Code="RevisionNotFound")
        entries = _entries(files)
        if action in ("", "revision"):
            siblings = [{"rfilename": name, "size": hub.stated_size or len(data)} for name, data in files.items()]
            return self.answer({"id": repo, "sha": sha, "siblings": siblings})
        if action == "paths-info":
            return self.answer([entries[name] for name in form["paths"] if name in entries])
        if action == "tree" and (not path or entries.get(path, {}).get("type") == "directory"):
            inside = [name for name in entries if name.startswith(f"{path}/".lstrip("/"))]
            is_recursive = "recursive=true" in url.query.lower()
            return self.answer([entries[name] for name in inside if is_recursive or name.rpartition("/")[0] == path])
        if action == "tree" or path not in files:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        hub.downloaded += [path] if self.command == "GET" else []
        return self.answer(files[path], X_Repo_Commit=sha, ETag=f'"{entries[path]["oid"]}"')

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


def _entries(files):
    folders = {name.rpartition("/")[0] for name in files} - {""}
    return {name: {"type": "directory", "path": name, "oid": "0" * 40} for name in folders} | {
        name: {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    }
