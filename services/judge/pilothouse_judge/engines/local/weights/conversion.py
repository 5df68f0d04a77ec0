"""Converts a model once, and keeps the result beside the hub's cache."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from huggingface_hub import constants
from safetensors import safe_open

from pilothouse_judge.engines.local.features import Array
from pilothouse_judge.engines.local.weights.graph import MODEL_FILE, WEIGHTS_FILE, Graph, Outputs
from pilothouse_judge.progress import Progress
from pilothouse_judge.questions import digest

# Raise it when a change here or in a builder changes the result.
_FORMAT = 3

# Gives a weight by its name, in single precision.
Weights = Callable[[str], Array]
# Adds a model to the graph, given its config.json.
Builder = Callable[[Graph, Weights, Mapping[str, Any]], Outputs]


def converted_path(config: Path) -> Path:
    """Where the ONNX file is or will be. A hub model's does not depend on its safetensors being kept."""
    # The path of a hub model has its revision.
    identity: list[object] = [_FORMAT, str(config.absolute())]
    if not config.is_relative_to(constants.HF_HUB_CACHE):
        files = [config, *sorted(config.parent.glob("*.safetensors"))]
        identity += [(each.stat().st_size, each.stat().st_mtime_ns) for each in files]
    return Path(constants.HF_ASSETS_CACHE, "pilothouse", digest(json.dumps(identity)), MODEL_FILE)


def converted(config: Path, safetensors: Path, build: Builder, progress: Progress) -> Path:
    """The ONNX file. It blocks, and processes that ask at once share one conversion."""
    folder = converted_path(config).parent
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _convert(json.loads(config.read_bytes()), safetensors, build, progress, folder)
    return folder / MODEL_FILE


def _convert(
    config: Mapping[str, Any], safetensors: Path, build: Builder, progress: Progress, folder: Path
) -> None:
    # Renamed when it is whole, so that a crash or a full disk leaves nothing that looks usable.
    partial = folder.with_suffix(".partial")
    partial.mkdir(exist_ok=True)
    try:
        with safe_open(safetensors, "numpy") as source, (partial / WEIGHTS_FILE).open("wb") as target:
            read, total = set[str](), len(source.keys())

            def weight(name: str) -> Array:
                progress("converting the model's weights", len(read), total)
                read.add(name)
                return np.asarray(source.get_tensor(name), np.float32)

            graph = Graph(target)
            graph.save(partial, build(graph, weight, config))
        partial.rename(folder)
        progress("converting the model's weights", total, total)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
