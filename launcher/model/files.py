"""Finds a model's files, pins its revision and fetches its weights."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, IncompleteSnapshotError

from ftlaunch.common.serialization import read_json
from ftlaunch.config.schema import Config, ModelConfig
from ftlaunch.findings import Refusal, nearest, refuse
from ftlaunch.model.hub_retries import BUSY_STATUSES, status_behind, with_retries
from ftlaunch.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ROPE_FILE, WEIGHT_FILES, ModelFiles, weight_files

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
"""The only files in a subfolder that belong to the model. Other folders hold its variants and checkpoints."""
# Without one of these, a model or its tokenizer may load all the same, and differently.
DECIDING_FILES = [
    *("config.json", "generation_config.json", ADAPTER_CONFIG, ROPE_FILE, "chat_template.*", NAMED_TEMPLATES),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
]


def locate_model(model: ModelConfig, key: str = "model.name") -> ModelFiles:
    """Fetches the config and the tokenizer's files, but no weights. `key` is the setting that names the model."""
    with _named_by(key):
        return _locate_with_base(model)


def locate_tokenizer(config: Config, files: ModelFiles) -> str:
    """Returns the folder of the tokenizer: that of `tokenizer.name`, or else the model's."""
    name = config.tokenizer.name
    if not name:
        return files.tokenizer_folder
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder)
    with _named_by("tokenizer.name"):
        return _locate(name, None, config.model.trust_remote_code).folder


@contextmanager
def _named_by(key: str) -> Iterator[None]:
    """Makes refusals speak of this setting."""
    try:
        yield
    except Refusal as refusal:
        renamed = (replace(each, message=each.message.replace("model.name=", f"{key}=")) for each in refusal.findings)
        raise Refusal(*renamed) from refusal.__cause__


def _locate_with_base(model: ModelConfig) -> ModelFiles:
    files = _locate(model.name, model.revision, model.trust_remote_code)
    adapter_config = Path(files.folder) / ADAPTER_CONFIG
    if not adapter_config.exists():
        return files
    if files.revision:
        _download(files.name, files.revision, [ADAPTER_WEIGHTS])
    adapter = read_json(adapter_config)
    name = adapter["base_model_name_or_path"]
    beside = Path(files.folder).parent / "base"
    if Path(name).name == beside.name and beside.with_name("run.json").exists() and beside.exists():
        name = str(beside)  # The adapter's run may have moved, with its own starting weights.
    base = _locate(name, adapter.get("revision"), model.trust_remote_code)
    return ModelFiles(name=base.name, revision=base.revision, folder=base.folder, adapter=files.folder)


def relocate(pinned: ModelFiles, model: ModelConfig) -> ModelFiles:
    """Finds a run's model on this machine, at the revision that the run began with, without the network if it can."""
    if (Path(pinned.folder) / "config.json").exists():
        return pinned
    return replace(pinned, folder=_locate(pinned.name, pinned.revision, model.trust_remote_code).folder)


def fetch_weights(files: ModelFiles) -> None:
    """Downloads the weights, unless they are all here."""
    for patterns in WEIGHT_FILES:
        if files.revision and not _has_all_weights(files.folder):
            _download(files.name, files.revision, patterns)
    if not _has_all_weights(files.folder):
        fix = "name a model that has its model.safetensors files; GGUF and ONNX files cannot be trained"
        raise refuse("access", f"{files.name} has no complete set of weights", fix)


def _has_all_weights(folder: str) -> bool:
    present = {file.name for file in weight_files(folder)}
    for index in Path(folder).glob("*.index.json"):
        shards = set(read_json(index).get("weight_map", {}).values())
        if shards & present:
            return shards <= present
    return bool(present)


def _locate(name: str, revision: str | None, with_code: bool) -> ModelFiles:
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
            meant = nearest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else None  # noqa: PTH208
            fix = f"did you mean {path.parent / meant}?" if meant and not path.exists() else "name the model's folder"
            raise refuse("access", f"model.name={name} is not a folder", fix)
        # A commit cannot change, so one that is in the cache needs no network: compute nodes often have none.
        is_commit = re.fullmatch("[0-9a-f]{40}", revision or "") and not with_code
        cached = is_commit and try_to_load_from_cache(name, "tokenizer_config.json", revision=revision)
        patterns = SMALL_FILES + ["*.py"] * with_code
        is_cached = isinstance(cached, str)
        folder = Path(str(cached)).parent if is_cached else Path(_download(name, revision, patterns, DECIDING_FILES))
        return ModelFiles(name=name, revision=folder.name, folder=str(folder))
    if (path / "run.json").exists() or (path / "events.jsonl").exists():
        path = path / "model"
    if not ((path / "config.json").exists() or (path / ADAPTER_CONFIG).exists()):
        raise refuse("access", f"{path} holds no config.json", "name a model's folder, or a finished run's model/")
    return ModelFiles.local(path.resolve())


def _download(name: str, revision: str | None, patterns: list[str], needed: list[str] | None = None) -> str:
    """Downloads these files and returns their folder. Without the hub, a cached snapshot with the `needed` will do."""
    snapshot = partial(snapshot_download, name, revision=revision, ignore_patterns=_other_folders())

    def download() -> str:
        try:
            return str(snapshot(allow_patterns=patterns))
        except IncompleteSnapshotError:
            with suppress(IncompleteSnapshotError):
                return str(snapshot(allow_patterns=needed or patterns, local_files_only=True))
            raise

    try:
        return with_retries(download)
    except (HfHubHTTPError, HFValidationError, OSError) as problem:
        raise _download_refusal(name, problem) from problem


def _other_folders() -> list[str]:
    """Lists patterns for every subfolder but that of the named templates. The hub's patterns have no negation."""
    kept = NAMED_TEMPLATES.partition("/")[0]
    differing = [f"{kept[:place]}[!{letter}]*/*" for place, letter in enumerate(kept)]
    shorter = [f"{kept[:place]}/*" for place in range(1, len(kept))]
    return [*differing, *shorter, f"{kept}[!/]*/*"]


def _download_refusal(name: str, problem: Exception) -> Refusal:
    status = status_behind(problem)
    if isinstance(problem, HFValidationError) or status in (401, 403, 404):
        fix = (
            "check the spelling and model.revision; if it is gated, accept its terms on the hub and run `hf auth login`"
        )
        return refuse("access", f"model.name={name} is neither a folder nor a hub model that you can read", fix)
    if isinstance(problem, OSError) and problem.errno:
        return refuse("access", f"cannot store {name}: {problem}", "free some space, or point HF_HOME elsewhere")
    lacking = "is only partly" if isinstance(problem, IncompleteSnapshotError) else "is not"
    if status in BUSY_STATUSES:
        message = f"model.name={name} {lacking} on this machine, and the hub keeps answering {status}"
        return refuse("network", message, "try again later; after `hf auth login`, the hub allows more requests")
    fix = "check the name and the connection, or download it on a connected machine and name its folder"
    return refuse("network", f"model.name={name} {lacking} on this machine, and the hub cannot be reached", fix)
