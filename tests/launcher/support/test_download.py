"""The first turn on a machine that has no encoder or reader yet."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from pilothouse.config._judge import JudgeConfig
from pilothouse_judge.engines.local.files import find_encoder
from tests.support.servers import free_port

ASK = ("run", "Where is order 1234567890?", "--agent", "support", "--session", "s")


@pytest.fixture
def hub():
    encoder = find_encoder(JudgeConfig().encoder, Path(__file__).parent)
    files = {file.name: file.read_bytes() for file in (encoder.tokenizer, encoder.model)}

    ended = threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if JudgeConfig().encoder not in self.path:
                # The reader's files never come.
                ended.wait()
                return
            name = Path(self.path).name
            self.send_response(200 if name in files else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(files.get(name, b"")).hexdigest())
            self.send_header("Content-Length", str(len(files.get(name, b""))))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(Path(self.path).name, b""))

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        ended.set()
        server.shutdown()


async def test_a_failed_download_is_explained_and_the_next_shows_its_progress(cli, hub):
    cli.environment |= {"HF_HUB_CACHE": str(cli.folder / "cache"), "HF_HUB_OFFLINE": "0"}
    offline = await cli(*ASK, HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert "the download failed" in offline.err
    assert "or set judge.encoder to a folder that holds the model" in offline.err

    ran = await cli(*ASK, "--supersede", HF_ENDPOINT=hub)
    assert ran.out.startswith("Order 1234567890 is being packed."), ran.err
    assert "Downloading the encoder's model_quantized.onnx" in ran.err


async def test_a_first_turn_with_an_effect_does_not_wait_for_the_reader(cli, hub):
    cli.environment |= {
        "HF_HUB_CACHE": str(cli.folder / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_ENDPOINT": hub,
        "PILOTHOUSE_READER": "true",
    }
    request = "Could you have order 1234567890 delivered to 5 High Street, Ely instead?"
    ran = await cli("run", request, "--agent", "support", "--session", "s")
    assert ran.out.startswith("Shall I send order 1234567890 to 5 High Street, Ely"), ran.err
    assert "the reader is not downloaded yet" in (await cli("export", "s")).out
