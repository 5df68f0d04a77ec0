"""Finds the reader's files, and converts its weights the first time."""

import json
from dataclasses import dataclass
from pathlib import Path

from pilothouse_judge.engines.local.files import (
    CONFIG_FILE,
    READER_ROLE,
    SAFETENSORS_FILE,
    TOKENIZER_FILE,
    Find,
    cannot_load,
    find_files,
)
from pilothouse_judge.progress import Progress, ignore_progress


@dataclass(frozen=True)
class ReaderFiles:
    config: Path
    tokenizer: Path
    model: Path


def fetch_reader(name: str, base: Path, progress: Progress = ignore_progress) -> ReaderFiles:
    """This may block on a download."""
    from pilothouse_judge.engines.local.weights.conversion import converted, converted_path
    from pilothouse_judge.engines.local.weights.t5 import build_t5, check_t5

    def collect(find: Find) -> tuple[Path, Path, Path | None]:
        def require(file: str) -> Path:
            if path := find(file):
                return path
            raise cannot_load(name, f"it has no {file}", role=READER_ROLE)

        config = require(CONFIG_FILE)
        # Before the large download.
        try:
            settings = dict(json.loads(config.read_bytes()))
        except (ValueError, TypeError):
            raise cannot_load(
                name, f"its {CONFIG_FILE} does not describe a model", role=READER_ROLE
            ) from None
        check_t5(settings)
        tokenizer = require(TOKENIZER_FILE)
        return config, tokenizer, None if converted_path(config).exists() else require(SAFETENSORS_FILE)

    config, tokenizer, weights = find_files(name, base, progress, READER_ROLE, collect)
    model = converted(config, weights, build_t5, progress) if weights else converted_path(config)
    return ReaderFiles(config, tokenizer, model)


def needs_download(name: str, base: Path) -> bool:
    from huggingface_hub import errors, try_to_load_from_cache

    from pilothouse_judge.engines.local.weights.conversion import converted_path

    try:
        if (base / Path(name).expanduser()).is_dir():
            return False
        config, weights = (try_to_load_from_cache(name, file) for file in (CONFIG_FILE, SAFETENSORS_FILE))
    except (errors.HFValidationError, OSError, RuntimeError):  # Loading it will say what is wrong.
        return False
    return not (weights or (isinstance(config, str) and converted_path(Path(config)).exists()))
