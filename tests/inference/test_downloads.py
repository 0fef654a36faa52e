"""Downloading models from a hub of our own on loopback."""

import hashlib
import json
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from tests.inference.test_transcribe import recorded
from tests.programs import run
from tests.recipe.train.test_adapting import hugging_face_model

COMMIT = "a" * 40
NAME = "owner/model"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as the model NAME, lists `server.sizes` in place of true sizes, and notes each download."""

    def do_GET(self):
        files = self.server.files
        path = urlparse(self.path).path
        file = path.rpartition("/")[2]
        body = None
        if path == f"/api/models/{NAME}":
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        elif path == f"/api/models/{NAME}/tree/{COMMIT}":
            sizes = {name: len(content) for name, content in files.items()} | self.server.sizes
            body = json.dumps(
                [{"type": "file", "oid": "0", "path": k, "size": v} for k, v in sizes.items()]
            ).encode()
        elif path.startswith(f"/{NAME}/resolve/") and file in files:
            body = files[file]
            if self.command == "GET":
                self.server.downloaded.append(file)
        is_failing = self.command == "GET" and file == self.server.failing
        self.send_response(404 if body is None else 410 if is_failing else 200)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.flush()
            time.sleep(self.server.delay if file.endswith(".safetensors") else 0)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {
            "config.json": b'{"model_type": "whisper", "vocab_size": 51864}',
            "tokenizer.json": b"{}",
        }
        server.sizes, server.downloaded, server.failing, server.delay = {}, [], None, 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.fixture
def client(hub, tmp_path):
    """Return a function that runs Python, or else asrkit, against the hub, and returns the lines that it printed."""

    def call(*words, code=None, port=hub.server_port, succeeds=True):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"), "HF_TOKEN": ""}
        env |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        program = "from asrkit.cli import main; main()"
        if code:
            program = (
                "import sys; from asrkit.core.errors import reported_errors; from asrkit.inference.downloads import *\n"
                f"with reported_errors(): {code}"
            )
        return run(
            sys.executable, "-c", program, *words, env=env, cwd=tmp_path, succeeds=succeeds
        ).splitlines()

    return call


def test_only_the_needed_files_are_downloaded_and_their_size_is_shown(hub, client, tmp_path):
    hugging_face_model(tmp_path / "model")
    needed = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    hub.files = needed | dict.fromkeys(
        ["pytorch_model.bin", "tf_model.h5", "modeling.py", "README.md"], b"no"
    )
    lines = client("transcribe", NAME, recorded(tmp_path / "a.wav", " HI "), "--vad", "false")
    assert sorted(hub.downloaded) == sorted(needed)
    assert (
        f"downloading {len(needed['model.safetensors']) / 1e6:.1f} MB of {NAME} to {tmp_path}/hf/hub" in lines
    )


def test_a_terminal_shows_the_progress_and_a_second_run_needs_no_hub(hub, client, closed_port):
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    names = [*shards, "model.safetensors.index.json", "model.fp32.safetensors"]
    hub.files |= {name: name.encode().ljust(10**6) for name in names}
    hub.delay = 0.3
    code = f"sys.stderr.isatty = lambda: True; print(*(path.name for path in fetch_weights('{NAME}')))"
    lines = client(code=code)
    assert any(f"downloading {shards[0]}: 100%" in line and "1.00M/1.00M" in line for line in lines)
    assert sorted(hub.downloaded) == ["config.json", *shards, "model.safetensors.index.json"]
    assert client(code=code, port=closed_port) == [" ".join(shards)]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"model.safetensors": 10**14}, "needs about 100,000.0 GB of memory, and this machine has"),
        ({"model.safetensors": 1, "vocab.json": 10**16}, "is a download of 10,000,000.0 GB, and "),
        ({"pytorch_model.bin": 1}, "has no model.safetensors"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_before_its_download(hub, client, sizes, message):
    hub.sizes = sizes
    (line,) = client(code=f"fetch_weights('{NAME}', ['vocab.json'])", succeeds=False)
    assert line.startswith(f"error: {NAME} {message}")
    assert hub.downloaded == ["config.json"]


def test_a_failed_download_is_one_line_and_the_next_run_completes_it(hub, client):
    hub.files["model.safetensors"] = b"weights"
    hub.failing = "model.safetensors"
    code = f"print(fetch_weights('{NAME}')[0].read_text())"
    (line,) = client(code=code, succeeds=False)
    assert line.startswith(f"error: {NAME} cannot be downloaded: ") and "410" in line
    hub.failing = None
    assert client(code=code) == ["weights"]


def test_a_wrong_name_and_a_hub_out_of_reach_are_told_apart(client, closed_port, tmp_path):
    audio = recorded(tmp_path / "a.wav", " HI ")
    (line,) = client("transcribe", "owner/other", audio, succeeds=False)
    assert "owner/other is no export" in line and "(HTTP 404). Check the name" in line
    (line,) = client("transcribe", NAME, audio, port=closed_port, succeeds=False)
    assert f"{NAME} cannot be downloaded: " in line and "Connection refused" in line
