"""Downloads, from a mock of the Hub on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from accel_diffusion.errors import ModelError
from accel_diffusion.weights.hub import DEMO, fetch_file
from accel_diffusion.weights.loading import load_checkpoint

COMMIT = "c" * 40
FILES = {path.relative_to(DEMO).as_posix(): path.read_bytes() for path in DEMO.rglob("*") if path.is_file()}
FILES |= {"whole model.safetensors": b"large", "unet/model.onnx": b"large"}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        name = re.sub(r"/someone/model/resolve/\w+/", "", path)
        if "someone/model" not in path:
            return self.reply(401, code="GatedRepo" if "gated" in path else "RepoNotFound")
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": n, "size": len(data), "oid": "0"} for n, data in FILES.items()
            ]
            return self.reply(200, json.dumps(entries).encode())
        if name not in FILES:
            return self.reply(404, code="EntryNotFound")
        if self.command == "GET":
            self.server.sent.append(name)
        return self.reply(200, FILES[name])

    do_GET = do_HEAD

    def reply(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "X-Error-Code": code}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent, address = [], f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path)}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    for _ in range(2):
        assert load_checkpoint("someone/model", vae=DEMO / "vae").family == "sdxl"
    assert len(hub.sent) == len(set(hub.sent))
    assert not [name for name in hub.sent if name.startswith(("vae", "whole", "unet/model"))]
    assert load_checkpoint("someone/model", vae=DEMO / "vae", local_files_only=True).family == "sdxl"


def test_a_lone_file_or_a_link(hub):
    link = "https://huggingface.co/someone/model/blob/main/whole%20model.safetensors?download=true"
    assert fetch_file("someone/model").read_bytes() == fetch_file(link).read_bytes() == b"large"


@pytest.mark.parametrize(
    ("name", "message"),
    [("someone/gated", "is gated"), ("no/such", "nor a model on the Hub"), ("sdxl", "no file or folder")],
)
def test_refusals(hub, name, message):
    with pytest.raises(ModelError, match=message):
        load_checkpoint(name)
