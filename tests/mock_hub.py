"""The Hugging Face Hub as a small server on loopback, which the real client talks to."""

import base64
import hashlib
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace
from unittest.mock import patch

TOKEN = "hf_right"


@contextmanager
def mock_hub():
    "Yields the one repository: whether it is `private` (None until it exists), its `files`, and all the bytes `received`."
    repository = SimpleNamespace(private=None, files={}, received=b"")

    class Handler(BaseHTTPRequestHandler):
        def send(self, body, status=200, **headers):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def do_GET(self):
            if "/resolve/" in self.path:
                content = repository.files[self.path.rpartition("/")[2]]
                return self.send(content, ETag=hashlib.sha1(content).hexdigest(), X_Repo_Commit="0" * 40)
            siblings = [{"rfilename": name} for name in repository.files]
            return self.send({"id": "me/small", "private": repository.private, "siblings": siblings})

        def do_HEAD(self):
            self.do_GET()

        def do_POST(self):
            repository.received += (body := self.rfile.read(int(self.headers["Content-Length"])))
            if "preupload" in self.path:
                files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
                return self.send({"files": files})
            if self.path == "/api/repos/create":
                if repository.private is not None:
                    return self.send({"url": f"{address}/me/small"}, 409)
                asked = json.loads(body)
                repository.private = bool(asked.get("private")) or asked.get("visibility") == "private"
            for line in map(json.loads, body.splitlines()) if "/commit/" in self.path else ():
                if line["key"] == "file":
                    repository.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del repository.files[line["value"]["path"]]
            url = f"{address}/me/small"
            return self.send({"url": url, "commitUrl": f"{url}/commit/1", "commitOid": "1"})

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    address = f"http://127.0.0.1:{server.server_port}"
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": files, "HF_HUB_OFFLINE": False}
        with patch.multiple("huggingface_hub.constants", **settings):
            yield repository
    finally:
        server.shutdown()
        server.server_close()


def uploaded(run):
    "The content of each file that `run.push_to_hub` sends to a new repository."
    with mock_hub() as repository:
        run.push_to_hub("me/small", token=TOKEN)
    return repository.files
