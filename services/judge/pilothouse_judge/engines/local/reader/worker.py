"""The reader's process. It fetches, converts and opens the model, and then answers one line with another.

Apart from the judge, its work holds no lock that a taught answer needs, and gives way to it on the CPU.
"""

import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from pilothouse.errors import Refused, one_line
from pilothouse_judge.engines.local.features import Array
from pilothouse_judge.engines.local.files import READER_ROLE, cannot_load
from pilothouse_judge.engines.local.reader.files import fetch_reader
from pilothouse_judge.engines.local.weights.t5 import DECODER_FILE

_NICENESS = 5


class Model:
    def __init__(self, config: Path, model: Path, threads: int) -> None:
        settings = json.loads(config.read_bytes())
        self._buckets: int = settings["relative_attention_num_buckets"]
        self._farthest: int = settings.get("relative_attention_max_distance", 128)
        self._start: int = settings["decoder_start_token_id"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Otherwise its threads spin on after an answer.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._encoder, self._decoder = (
            onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            for path in (model, model.with_name(DECODER_FILE))
        )

    def run(self, inputs: Mapping[str, Any]) -> Array:
        """See Inputs in tokens.py."""
        positions = np.arange(len(inputs["tokens"]))
        offsets = positions - positions[:, None]
        half = self._buckets // 2
        prompt_buckets = self._bucket(np.abs(offsets), half) + half * (offsets > 0)
        (encoded,) = self._encoder.run(
            None, {"prompt": np.array(inputs["tokens"]), "prompt_buckets": prompt_buckets}
        )
        if not (prefixes := inputs["prefixes"]):
            return np.array([encoded[first:last].mean(axis=0) for first, last in inputs["spans"]])
        lengths = np.array([len(prefix) for prefix in prefixes], np.int64)
        answer_buckets = self._bucket(lengths[:, None] - lengths, self._buckets)
        answer_buckets[np.array([[a[: len(b)] != b for b in prefixes] for a in prefixes], bool)] = (
            self._buckets
        )
        feed = {
            "context": encoded,
            "answers": np.array([prefix[-1] if prefix else self._start for prefix in prefixes], np.int64),
            "answer_buckets": answer_buckets,
            "candidates": np.array(inputs["candidates"], np.int64),
        }
        return np.asarray(self._decoder.run(None, feed)[0])

    def _bucket(self, distances: Array, count: int) -> Array:
        """T5 gives each near distance a bucket, and shares the rest on a logarithmic scale."""
        near = count // 2
        far = near * np.log(np.maximum(distances, 1) / near) / np.log(self._farthest / near)
        return np.where(distances < near, distances, np.minimum(near + far.astype(np.int64), count - 1))


def _send(**message: object) -> None:
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


def _listen(requests: queue.SimpleQueue[str]) -> None:
    for line in sys.stdin:
        requests.put(line)
    # The judge has gone, perhaps in the middle of a download.
    os.kill(os.getpid(), signal.SIGTERM)


def _exit(*_: object) -> None:
    """As an exception, so that a download or a conversion removes its unfinished files."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    sys.exit()


def main(name: str, base: str, threads: str) -> None:
    os.nice(_NICENESS)
    signal.signal(signal.SIGTERM, _exit)
    requests = queue.SimpleQueue[str]()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    try:
        files = fetch_reader(name, Path(base), lambda *progress: _send(progress=progress))
        model = Model(files.config, files.model, int(threads))
    except Refused as refused:
        return _send(refused=[refused.message, refused.way_out])
    except Exception as error:  # The libraries have no narrower base class.
        unusable = cannot_load(name, one_line(error), role=READER_ROLE)
        return _send(refused=[unusable.message, unusable.way_out])
    _send(tokenizer=str(files.tokenizer))
    while True:
        _send(rows=model.run(json.loads(requests.get())).tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
