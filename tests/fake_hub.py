"""A loopback stand-in for the Hugging Face hub, which serves one directory under any model name.

As on the hub, a weight file redirects to a storage server with another origin.
"""

import contextlib
import dataclasses
import hashlib
import http.server
import json
from pathlib import Path
from urllib.parse import unquote, urlsplit

from helpers import serve_http
from huggingface_hub import constants

from zen_cot.models.hugging_face import hub

COMMIT = "0" * 40


@dataclasses.dataclass
class Server:
    directory: Path
    url: str = ""
    storage_url: str = ""
    storage_requests: list = dataclasses.field(default_factory=list)  # (headers, bytes sent)
    redirect_count: int = 0
    failure_statuses: list = dataclasses.field(default_factory=list)  # For the next storage GETs.


@contextlib.contextmanager
def serve_hub(directory):
    server = Server(directory)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def log_message(self, *args):
            pass

        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            name = path.partition(f"/{COMMIT}/")[2]
            if path.startswith("/api/"):
                value = list_files(directory) if "/tree/" in path else {"id": "", "sha": COMMIT}
                self.respond(200, json.dumps(value).encode())
            elif path.startswith("/storage/"):
                self.send_range(directory / name)
            elif name.endswith(".safetensors"):
                server.redirect_count += 1
                headers = {"Location": f"{server.storage_url}/storage/{COMMIT}/{name}"}
                headers["X-Linked-Size"] = (directory / name).stat().st_size
                self.respond(302, b"", headers | describe_version(name))
            else:
                self.respond(200, (directory / name).read_bytes(), describe_version(name))

        do_HEAD = do_GET

        def send_range(self, file):
            if self.command == "HEAD":
                return self.respond(200, b"")
            if server.failure_statuses:
                return self.respond(server.failure_statuses.pop(0), b"")
            byte_range = self.headers.get("Range", f"bytes=0-{file.stat().st_size - 1}")
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            with file.open("rb") as stream:
                stream.seek(first)
                data = stream.read(last + 1 - first)
            server.storage_requests.append((self.headers, len(data)))
            return self.respond(206 if "Range" in self.headers else 200, data)

        def respond(self, status, body, headers=()):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    with serve_http(Handler) as server.url, serve_http(Handler) as server.storage_url:
        yield server


def use_hub(monkeypatch, server, cache_directory):
    """Directs this process's hub client to `server`."""
    url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setenv("HF_TOKEN", "test-token")
    hub._download_files.cache_clear()


def describe_version(name):
    return {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(name.encode()).hexdigest()}


def list_files(directory):
    return [
        {"type": "file", "path": str(x.relative_to(directory)), "size": x.stat().st_size, "oid": ""}
        for x in directory.rglob("*.*")
    ]
