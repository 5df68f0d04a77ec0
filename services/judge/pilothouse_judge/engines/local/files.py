"""Finds a model's files: in a folder, in the hub's cache, or on the hub."""

import contextlib
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pilothouse._common.http_client import naming_a_bad_proxy
from pilothouse.errors import Refused, one_line, unavailable
from pilothouse_judge.progress import Progress, ignore_progress

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "config.json"
SAFETENSORS_FILE = "model.safetensors"
# In order of preference. Converting the weights to int8 gives a faster model than an unquantised export.
MODEL_FILES = (
    "onnx/model_quantized.onnx",
    "model_quantized.onnx",
    SAFETENSORS_FILE,
    "onnx/model.onnx",
    "model.onnx",
)

T = TypeVar("T")
# Gives the path of one of a model's files, if it has that file.
Find = Callable[[str], Path | None]


@dataclass(frozen=True)
class Role:
    # Also its key in [judge].
    name: str
    # What it must be.
    kind: str
    other_way_out: str = ""


ENCODER_ROLE = Role("encoder", "a sentence encoder, in ONNX or as a BERT model's safetensors")
READER_ROLE = Role("reader", "a Flan-T5 model", ", or to false to answer without reading the question")


@dataclass(frozen=True)
class EncoderFiles:
    name: str
    tokenizer: Path
    model: Path


def find_encoder(name: str, base: Path, progress: Progress = ignore_progress) -> EncoderFiles:
    """This may block on a download, and on converting it."""

    def collect(find: Find) -> EncoderFiles:
        tokenizer = find(TOKENIZER_FILE)
        if tokenizer is None:
            raise cannot_load(name, f"it has no {TOKENIZER_FILE}")
        cause = f"it has none of {', '.join(MODEL_FILES)}"
        for file in MODEL_FILES:
            try:
                if model := _convert(find, progress) if file == SAFETENSORS_FILE else find(file):
                    return EncoderFiles(name, tokenizer, model)
            except _Unconvertible as reason:
                cause = f"it has no ONNX model, and its weights cannot be converted ({reason})"
        raise cannot_load(name, cause)

    return find_files(name, base, progress, ENCODER_ROLE, collect)


class _Unconvertible(Exception):
    pass


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The reader of safetensors has no narrower base class.
        raise _Unconvertible(one_line(error)) from None


def _convert(find: Find, progress: Progress) -> Path | None:
    from pilothouse_judge.engines.local.weights.bert import build_bert, check_bert
    from pilothouse_judge.engines.local.weights.conversion import converted

    if not (config := find(CONFIG_FILE)):
        return None
    # Before the weights are downloaded for nothing.
    with _converting():
        check_bert(json.loads(config.read_bytes()))
    if not (weights := find(SAFETENSORS_FILE)):
        return None
    with _converting():
        return converted(config, weights, build_bert, progress)


def find_files(name: str, base: Path, progress: Progress, role: Role, collect: Callable[[Find], T]) -> T:
    """A folder under `base` wins over a hub model of the same name."""
    try:
        folder = base / Path(name).expanduser()
        if folder.is_dir():
            return collect(lambda file: folder / file if (folder / file).is_file() else None)
    except (OSError, RuntimeError) as error:  # The latter is for an unknown ~user.
        raise cannot_load(name, one_line(error), role=role) from None
    return _find_on_hub(name, folder, progress, role, collect)


def _find_on_hub(name: str, folder: Path, progress: Progress, role: Role, collect: Callable[[Find], T]) -> T:
    from huggingface_hub import errors, get_session, hf_hub_download, try_to_load_from_cache

    def find_cached(file: str) -> Path | None:
        cached = try_to_load_from_cache(name, file)
        return Path(cached) if isinstance(cached, str) else None

    def find(file: str) -> Path | None:
        # The cache also remembers which files a model lacks.
        if try_to_load_from_cache(name, file):
            return find_cached(file)
        with naming_a_bad_proxy():
            get_session()
        try:
            bar = _progress_bar(progress, f"downloading the {role.name}'s {Path(file).name}, in kB")
            return Path(hf_hub_download(name, file, tqdm_class=bar))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # A mirror of the hub may give no more than the status.
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None
            raise

    setting = f"judge.{role.name}"
    try:
        # What is cached serves without the network, even if the hub may have a file that is preferred.
        with contextlib.suppress(Refused):
            return collect(find_cached)
        return collect(find)
    except Refused:
        raise
    except errors.HFValidationError:
        raise cannot_load(name, f"there is no folder {folder}", role=role) from None
    except errors.RepositoryNotFoundError:
        raise cannot_load(
            name,
            f"there is no folder {folder}, and the hub offers no such model",
            f"correct {setting}, or set HF_TOKEN if the model is private",
            role,
        ) from None
    except Exception as error:  # The hub passes on those of its HTTP client, its downloader and the disk.
        raise cannot_load(
            name,
            f"it is not cached, and the download failed ({one_line(error.__cause__ or error)})",
            f"check the network and try again, or set {setting} to a folder that holds the model"
            + role.other_way_out,
            role,
        ) from None


def cannot_load(name: str, cause: str, way_out: str = "", role: Role = ENCODER_ROLE) -> Refused:
    usual = f"set judge.{role.name} to a hub name or a folder with {role.kind}{role.other_way_out}"
    return unavailable(f"cannot load the {role.name} {name!r}: {cause}", way_out or usual)


def _progress_bar(progress: Progress, stage: str) -> Any:
    """In place of the hub's bar, which would draw on the judge's terminal and not on the caller's."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"disable": False, "file": io.StringIO()}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def display(self, *_: Any, **__: Any) -> None:
            if self.total:
                progress(stage, int(self.n) // 1000, int(self.total) // 1000)

    return Bar
