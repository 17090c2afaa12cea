"""Resolve the name of a model or a tokenizer (a path, a run or a Hub name) to a local path."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from smokyquartz.core.errors import MissingInputError, QuartzError, suggestion
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import check_relative_paths, read_json
from smokyquartz.core.store.record import is_run, read_record
from smokyquartz.core.store.run import Run

MODEL_CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
GENERATION_CONFIG_FILE = "generation_config.json"
EMBEDDING_WEIGHT, HEAD_WEIGHT = "model.embed_tokens.weight", "lm_head.weight"
_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_MODEL_FILES = ["model*.safetensors", _INDEX_FILE, "*config.json", "tokenizer.json", "*.jinja"]
_MAX_HEADER_BYTES = 10**8  # the limit of the safetensors format
_CHUNK_BYTES = 2**20


class RunPhase(NamedTuple):
    """A phase of a run, and optionally the step of one of its checkpoints."""

    run: Run
    phase: str
    step: int | None


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` as a shell does, which leaves that of an unknown user as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib would raise for that user)


def parse_run_phase(name: str, folder: Path | None = None) -> RunPhase | None:
    """Parse `RUN@PHASE` or `RUN@PHASE:STEP`. Returns None for an existing path or another form."""
    base, match = folder or Path.cwd(), re.fullmatch(r"(.+)@(.+?)(?::([0-9]{1,18}))?", name)
    if not match or (base / user_path(name)).exists():
        return None
    if not is_run(path := base / user_path(match[1])):
        return None
    run, phase = Run(path), match[2]
    if phase not in run.last_phases:
        hint = suggestion(phase, run.last_phases) if run.last_phases else "It has not been trained."
        raise QuartzError(f"{run.folder} has no phase '{phase}'. {hint}")
    return RunPhase(run, phase, int(match[3]) if match[3] else None)


def find_model(name: str, folder: Path | None = None) -> Path:
    """Find the model folder for a path (in `folder`), a Hub name, `RUN@PHASE` or a run.

    A run gives its last finished phase.
    """
    if run_phase := parse_run_phase(name, folder):
        if run_phase.step is None and (model := _finished_model(run_phase.run, run_phase.phase)):
            return model
        raise QuartzError(
            f"{name} is not a finished model. Make one of a checkpoint with `quartz export "
            f"{run_phase.run.folder} --phase {run_phase.phase} --step {run_phase.step or 'N'} "
            "--out FOLDER`."
        )
    folder = folder or Path.cwd()
    path = resolve_path_or_hub(name, folder, _MODEL_FILES, _is_complete_model)
    if not is_run(path):
        # The Hub has not yet given the shards whose names only the index knows.
        names = (str(file.relative_to(path)) for file in weight_files(path))
        if others := [shard for shard in names if not fnmatch(shard, _MODEL_FILES[0])]:
            return resolve_path_or_hub(name, folder, _MODEL_FILES + others, _is_complete_model)
        return path
    run = Run(path)
    for phase in reversed(run.last_phases):
        if model := _finished_model(run, phase):
            return model
    raise QuartzError(f"{name} has no finished model yet. Run `quartz build` to train one.")


def read_model_config(folder: Path) -> Json:
    """Read a model folder's `config.json`, with what the folder's other files say against it.

    As in transformers, generation also stops at the ids of `generation_config.json`, and embeddings
    are not tied if a different LM head was saved.
    """
    try:
        config = {**read_json(folder / MODEL_CONFIG_FILE)}
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError) as error:
        advice = "Give a whole run, or a model folder such as RUN/models/base."
        if folder.suffix == ".gguf" or any(folder.glob("*.gguf")):
            advice = "GGUF runs in llama.cpp. Here, give the run or the folder it was made from."
        elif (folder / "adapter_config.json").exists():
            advice = "It is a LoRA adapter: give the model that it is merged into."
        cause = "" if isinstance(error, OSError) else f" ({error})"
        raise QuartzError(f"{folder} has no usable {MODEL_CONFIG_FILE}{cause}. {advice}") from error
    stated = eos_token_ids(config)
    if added := [eos for eos in _generation_stop_ids(folder) if eos not in stated]:
        config["eos_token_id"] = stated + added
    # Weights that are missing or damaged are reported when they are loaded.
    with suppress(OSError, OverflowError, ValueError, TypeError, KeyError):
        if config.get("tie_word_embeddings"):
            files = tuple((file, file.stat().st_mtime_ns) for file in weight_files(folder))
            if _has_own_head(files):
                config["tie_word_embeddings"] = False
    return config


def eos_token_ids(hf_config: Json) -> list[int]:
    """Read the ids at which generation stops, which a config gives as one id or as a list."""
    ids = hf_config.get("eos_token_id")
    return [eos for eos in (ids if isinstance(ids, list) else [ids]) if isinstance(eos, int)]


def weight_files(folder: Path) -> list[Path]:
    """List the safetensors files that a model folder should have, whether or not they exist."""
    if (folder / WEIGHTS_FILE).exists() or not (folder / _INDEX_FILE).exists():
        return [folder / WEIGHTS_FILE]
    try:
        names = {*read_json(folder / _INDEX_FILE)["weight_map"].values()}
        check_relative_paths(*names)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise QuartzError(
            f"{folder / _INDEX_FILE} is not a list of the weights in its folder ({error}). "
            "Fetch or save the model again."
        ) from error
    return [folder / name for name in sorted(names)]


def resolve_path_or_hub(
    name: str, folder: Path, patterns: list[str], is_complete: Callable[[Path], bool]
) -> Path:
    """Return the path `name` in `folder`, or else download that Hub model's files.

    Only files that match `patterns` are fetched, and none if the cached copy `is_complete`.
    """
    path = folder / user_path(name)
    if path.exists():
        read_record(path)  # which refuses a run of a newer format
        return path
    # `runs/frist` beside a folder `runs` is a typo, and is not sent to the Hub.
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.parent.exists():
        raise MissingInputError(
            f"{path} does not exist. Give a path, or a Hub name such as owner/name."
        )
    return _download(name, patterns, is_complete)


def _generation_stop_ids(folder: Path) -> list[int]:
    """Read the stop ids of a folder's `generation_config.json`, if it has one."""
    file = folder / GENERATION_CONFIG_FILE
    try:
        config = {**read_json(file)} if file.exists() else {}
        ids = eos_token_ids(config)
        if (stated := config.get("eos_token_id")) not in (None, ids, *ids):
            raise ValueError(f"its eos_token_id is {stated!r:.40}")
    except (ValueError, TypeError) as error:
        raise QuartzError(f"Cannot read {file}: {error}. Correct it, or delete it.") from error
    return ids


@lru_cache(8)
def _has_own_head(files: tuple[tuple[Path, int], ...]) -> bool:
    """Tell whether safetensors files, with their mtimes, have an LM head unlike the embeddings.

    The bytes are compared here, since safetensors needs torch to read bf16.
    """
    spans = []
    for file, _ in files:
        with file.open("rb") as opened:
            size = min(int.from_bytes(opened.read(8), "little"), _MAX_HEADER_BYTES)
            header = json.loads(opened.read(size))
        for name in (EMBEDDING_WEIGHT, HEAD_WEIGHT):
            if name in header:
                start, end = header[name]["data_offsets"]
                spans.append((file, 8 + size + start, min(end - start, file.stat().st_size)))
    if len(spans) != 2:
        return False
    (one_file, one_start, length), (other_file, other_start, other_length) = spans
    with one_file.open("rb") as one, other_file.open("rb") as other:
        one.seek(one_start)
        other.seek(other_start)
        sizes = (min(_CHUNK_BYTES, length - at) for at in range(0, length, _CHUNK_BYTES))
        return length != other_length or any(one.read(n) != other.read(n) for n in sizes)


def _finished_model(run: Run, phase: str) -> Path | None:
    model = run.folder / "models" / phase
    return model if (model / MODEL_CONFIG_FILE).exists() else None


def _is_complete_model(folder: Path) -> bool:
    metadata = map(folder.joinpath, [MODEL_CONFIG_FILE, "tokenizer.json", "tokenizer_config.json"])
    return all(file.exists() for file in [*metadata, *weight_files(folder)])


def _download(name: str, patterns: list[str], is_complete: Callable[[Path], bool]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    # Files that are on this machine come first, so that a build does not change when the Hub does.
    try:
        cached = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if is_complete(cached):
            return cached
    except LocalEntryNotFoundError:
        pass
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise MissingInputError(
            f"'{name}' is not a path here, and the Hub did not give it: "
            f"{str(error).strip().splitlines()[0]} Check the name and the connection; "
            "a gated model needs `hf auth login`."
        ) from error
