"""A fake of Google Cloud Storage: the JSON API routes that gcsfs and TensorStore use."""

import base64
import collections
import contextlib
import hashlib
import http.server
import itertools
import json
import os
import random
import re
import threading
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

TIMESTAMP = "2025-01-01T00:00:00.000Z"
# After either timeout the client gets no response, but after the second its request took effect.
FAULTS = (429, 503, "request timeout", "response timeout")


@contextlib.contextmanager
def fake_gcs(choose_fault=lambda method, url: None):
    """Yields environment variables that direct a subprocess to an empty gs://bucket on loopback.

    `choose_fault` returns one of FAULTS for a request, or None to serve it.
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        address = f"127.0.0.1:{server.server_port}"
        server.bucket = _Bucket(f"http://{address}")
        server.choose_fault = choose_fault
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {
                "STORAGE_EMULATOR_HOST": f"http://{address}",
                "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
                "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
                "TENSORSTORE_GCS_BACKEND": "gcs",
                "GOOGLE_AUTH_TOKEN_FOR_TESTING": "fake",
                "FSSPEC_GCS_TOKEN": "anon",
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
                "GCSFS_NO_TELEMETRY": "true",  # Or it probes the metadata server.
                "EPATH_USE_TF": "false",
                # Given any credentials, Orbax asks Google itself for the bucket's layout, by gRPC.
                # A missing file ends the search for them before it reaches gcloud or the network.
                "GOOGLE_APPLICATION_CREDENTIALS": f"{os.devnull}/missing",
                "NO_GCE_CHECK": "true",
                **{f"GCE_METADATA_{suffix}": address for suffix in ("HOST", "ROOT", "IP")},
                "no_proxy": "127.0.0.1," + os.environ.get("no_proxy", ""),
            }
        finally:
            server.shutdown()


class RandomFaults:
    """Fails a fraction of the requests, but no request more than twice in a row."""

    def __init__(self, rate, seed):
        self.rate, self.rng = rate, random.Random(seed)
        self.counts, self._consecutive_counts = collections.Counter(), collections.Counter()

    def __call__(self, method, url):
        if self._consecutive_counts[method, url] == 2 or self.rng.random() >= self.rate:
            self._consecutive_counts[method, url] = 0
            return None
        self._consecutive_counts[method, url] += 1
        fault = FAULTS[self.counts.total() % len(FAULTS)]
        self.counts[fault] += 1
        return fault


class _Bucket:
    """Each handler returns (status, body) or (status, body, headers)."""

    def __init__(self, url):
        self.url, self.objects, self.uploads, self.upload_results = url, {}, {}, {}
        self.generations, self.lock = itertools.count(1), threading.Lock()

    def route_request(self, method, path, query, headers, body):
        if path in self.uploads:
            return self.resume_upload(method, path, headers, body)
        match = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/bucket(/o)?/?(.*)", path)
        if not match or (match[2] and not match[1]):
            return _make_error(404)
        if not match[1]:
            return 200, {"kind": "storage#bucket", "name": "bucket"}
        if path.startswith("/upload"):
            return self.start_upload(query, headers, body)
        if not match[2]:
            return self.list_objects(query)
        name, *operation = map(unquote, match[2].split("/"))
        if name not in self.objects:
            return _make_error(404)
        metadata, data = self.objects[name]
        if operation:
            status, copy = self.write_object(operation[-1], data, query)
            if status == 200 and operation[0] == "moveTo":
                del self.objects[name]
            elif status == 200:  # rewriteTo
                copy = {"done": True, "resource": copy}
            return status, copy
        if not self.meets_precondition(name, query):
            return _make_error(412)
        if method == "DELETE":
            del self.objects[name]
            return 204, b""
        if query.get("ifGenerationNotMatch") == metadata["generation"]:
            return 304, b""
        if query.get("alt") == "media":
            return _read_object(metadata, data, headers["Range"])
        return 200, metadata

    def meets_precondition(self, name, query):
        generation = self.objects[name][0]["generation"] if name in self.objects else "0"
        return query.get("ifGenerationMatch", generation) == generation

    def write_object(self, name, data, query, custom_metadata=None):
        if not self.meets_precondition(name, query):
            return _make_error(412)
        metadata = {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(data)),
            "generation": str(next(self.generations)),
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "timeCreated": TIMESTAMP,
            "updated": TIMESTAMP,
            **({"metadata": custom_metadata} if custom_metadata else {}),
        }
        self.objects[name] = metadata, data
        return 200, metadata

    def start_upload(self, query, headers, body):
        if query["uploadType"] == "media":
            return self.write_object(query["name"], body, query)
        if query["uploadType"] == "multipart":
            _, metadata, data, _ = body.split(b"--" + headers.get_boundary().encode())
            resource, data = json.loads(metadata.partition(b"\n\n")[2]), data.partition(b"\n\n")[2]
            return self.write_object(resource["name"], data[:-1], query, resource.get("metadata"))
        path = f"/resume/{uuid.uuid4()}"
        self.uploads[path] = query, bytearray()
        return 200, b"", {"Location": self.url + path}

    def resume_upload(self, method, path, headers, body):
        """A session accepts a repeated chunk, and repeats its result once it is complete."""
        if path in self.upload_results:
            return self.upload_results[path]
        query, data = self.uploads[path]
        if method == "DELETE":
            self.upload_results[path] = _make_error(499)
            return self.upload_results[path]
        if start := re.match(r"bytes (\d+)-", headers["Content-Range"]):
            data[int(start[1]) :] = body
        if headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        self.upload_results[path] = self.write_object(query["name"], bytes(data), query)
        return self.upload_results[path]

    def list_objects(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for name, (metadata, _) in sorted(self.objects.items()):
            if not name.startswith(prefix) or name < query.get("startOffset", ""):
                continue
            if "endOffset" in query and name >= query["endOffset"]:
                break
            directory, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                prefixes.add(f"{prefix}{directory}/")
            else:
                items.append(metadata)
        listing = {"items": items, "prefixes": sorted(prefixes)}
        return 200, {"kind": "storage#objects"} | {key: x for key, x in listing.items() if x}


def _read_object(metadata, data, range_header):
    headers = {"x-goog-generation": metadata["generation"]}
    if not range_header:
        return 200, data, headers
    first, last = range_header.removeprefix("bytes=").split("-")
    start = int(first) if first else max(0, len(data) - int(last))
    chunk = data[start : int(last) + 1 if first and last else None]
    if not chunk:
        return _make_error(416)
    content_range = f"bytes {start}-{start + len(chunk) - 1}/{len(data)}"
    return 206, chunk, headers | {"Content-Range": content_range}


def _make_error(status):
    message = {404: "Not Found", 412: "Precondition Failed", 416: "Request range not satisfiable"}
    message |= {429: "Too Many Requests", 503: "Service Unavailable"}
    return status, {"error": {"code": status, "message": message.get(status, "Cancelled")}}


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128  # The clients open dozens of connections at once.

    def handle_error(self, request, address):
        with contextlib.suppress(ConnectionError):  # A test may kill a client.
            raise


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url, size = urlsplit(self.path), int(self.headers["Content-Length"] or 0)
        body = self.rfile.read(size)
        if len(body) < size:  # A truncated upload creates no object.
            return
        with self.server.bucket.lock:
            fault = self.server.choose_fault(self.command, unquote(self.path))
            if fault in (None, "response timeout"):
                status, reply, *headers = self.server.bucket.route_request(
                    self.command, url.path, dict(parse_qsl(url.query)), self.headers, body
                )
        if isinstance(fault, str):
            self.rfile.read()  # Until the client closes the connection.
            self.close_connection = True
            return
        if fault:
            status, reply, *headers = _make_error(fault)
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for key, value in dict(*headers, **{"Content-Length": len(reply)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def log_message(self, *_):
        pass
