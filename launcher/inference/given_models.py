"""A model that is named without a run: a hub id, a folder, an adapter or an export.

It gets a folder in the cache that is laid out as a run's, with its tokenizer and prepared data. So the commands treat
it as a run whose tuned model it is.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import AutoTokenizer

from ftlaunch.common.files import atomic_directory, cache_root, copy_into, digest_of, link_or_copy
from ftlaunch.common.serialization import from_json, read_json, write_json
from ftlaunch.config.compose import config_to_yaml, load_config, load_stored_config
from ftlaunch.config.paths import with_absolute_paths
from ftlaunch.config.schema import Config, DataConfig, LoraSettings, ModelConfig, TokenizerConfig
from ftlaunch.config.storing import without_secrets
from ftlaunch.data import cache
from ftlaunch.data.checked_files import SUMS
from ftlaunch.data.images.processor import copy_settings
from ftlaunch.data.raw_text import prepare_tokenizer_and_data
from ftlaunch.data.store import MANIFEST, read_manifest, write_manifest
from ftlaunch.findings import refuse
from ftlaunch.hardware.machine import Machine, TorchBuild
from ftlaunch.inference.models import Side, TrainedRun, quiet_libraries, ready
from ftlaunch.inference.placement import best_device, use_threads
from ftlaunch.inference.renamed_columns import with_templates_of
from ftlaunch.model.describe import describe_model
from ftlaunch.model.embeddings import apply_vocabulary
from ftlaunch.model.files import fetch_weights, locate_tokenizer
from ftlaunch.model.identity import Identity, fingerprint
from ftlaunch.model.loading import load_adapter
from ftlaunch.model.rope_scaling import as_trained
from ftlaunch.model.score_models import holds_score_model
from ftlaunch.model.source import ModelFiles
from ftlaunch.run.folder import RunFolder, RunRecord
from ftlaunch.run.known_rows import rows_known_to_model
from ftlaunch.run.outcome import lineage_of, locate_as_trained, result_in
from ftlaunch.run.result import PROMPT_KEYS, Prompting, Result

FILE = "given.json"
NO_MACHINE = Machine(os="linux", host_memory_gib=0, torch=TorchBuild(version=""))
"""A record names the machine of its plan, and nothing is planned here."""


@dataclass(frozen=True)
class _Given:
    name: str
    result: Result
    has_data: bool
    """False where the folder's rows are only the packaged example, which says nothing of the model's answers."""


@dataclass(frozen=True)
class GivenModel(TrainedRun):
    given: _Given
    sides: ClassVar[tuple[Side, ...]] = ("tuned",)

    @property
    def name(self) -> str:
        return self.given.name

    @property
    def has_data(self) -> bool:
        return self.given.has_data

    @property
    def known_answers(self) -> Prompting | None:
        own = self.result.prompting or Prompting()
        return own if own.labels or own.schema or not self.given.has_data else None

    @classmethod
    def open(cls, run: RunFolder, config: Config, step: int | None = None) -> Self:
        given = from_json(_Given, read_json(run.path / FILE))
        if step is not None:
            raise refuse("usage", f"{given.name} is a model, which has no checkpoints", "leave --step out")
        tokenizer = AutoTokenizer.from_pretrained(run.tokenizer, trust_remote_code=config.model.trust_remote_code)
        return cls(run, config, run.record(), tokenizer, given.result, given)

    def _load(self, side: Side, export_as: torch.dtype | None) -> Any:
        files = self.record.model
        fetch_weights(files)
        use_threads(self.config)
        device = best_device(self.config)
        model = self._load_weights(files.folder, device, export_as)
        apply_vocabulary(model, self.record.vocabulary)
        return ready(load_adapter(model, Path(files.adapter)) if files.adapter else model, device)


def open_weights(run: RunFolder, config: Config, step: int | None = None) -> TrainedRun:
    """Opens a run, or the folder that `folder_for` has made."""
    return (GivenModel if (run.path / FILE).exists() else TrainedRun).open(run, config, step)


def folder_for(name: str, overrides: Sequence[str], like: RunFolder | None = None) -> RunFolder:
    """Prepares a model's folder in the cache. With `like`, it gets that run's data, task and wording of prompts."""
    quiet_libraries()
    model = load_config([("model.name", name), *(word for word in overrides if word.startswith("model."))]).model
    files = locate_as_trained(model)
    own = result_in(Path(files.adapter or files.folder))
    prompting = own.prompting if own else None
    config = _config(as_trained(model, files), files, prompting, overrides, like)
    shape = describe_model(config, files.folder)
    if shape.stored_quantization in ("4bit", "8bit"):
        stored = replace(config.model, quantization="4bit" if shape.stored_quantization == "4bit" else "8bit")
        config = replace(config, model=stored)

    has_data = bool(config.data.path or config.data.sources or like)
    known, _ = rows_known_to_model(files)
    prepared = config if has_data else replace(config, data=DataConfig())
    tokenizer_folder = locate_tokenizer(config, files)
    tokenizer, vocabulary, data, _ = prepare_tokenizer_and_data(prepared, tokenizer_folder, shape, earlier=known)
    if not has_data:
        longest = prompting.longest_answer if prompting else 0
        data = replace(data, columns=prompting.columns if prompting else [], longest_labels=longest, has_tools=False)

    weights = fingerprint(files)
    key = digest_of([cache.code_hash(), name, weights, asdict(files), asdict(config), data.folder, own and asdict(own)])
    run = RunFolder(cache_root() / "models" / key)
    if run.exists():
        return run
    result = Result(step=0, last_step=0, total_steps=0, lineage=lineage_of(files))
    result = replace(own or result, is_checkpoint=False, checksums={"weights": weights})
    record = RunRecord(
        model=files,
        identity=Identity(weights),
        shape=shape,
        vocabulary=vocabulary,
        data=data,
        machine=NO_MACHINE,
        total_steps=0,
        working_directory=str(Path.cwd()),
        settings=config,
    )
    with atomic_directory(run.path) as staging:
        new = RunFolder(staging)
        copy_into(Path(data.folder), new.data, link_or_copy)
        tokenizer.save_pretrained(new.tokenizer)
        copy_settings(files.tokenizer_folder, new.tokenizer, config.tokenizer.processor_args)
        prompts = read_manifest(new.data)["prompts"]
        if not has_data:
            prompts |= _own_prompts(config, prompting, tokenizer_folder, shape.encoder_decoder)
        _rewrite_tokens_folder(new.data, prompts, files)
        new.config_file.write_text(config_to_yaml(config), encoding="utf-8")
        write_json(staging / FILE, _Given(name, result, has_data))
        new.write_record(record)
    return run


def _config(
    model: ModelConfig, files: ModelFiles, prompting: Prompting | None, overrides: Sequence[str], like: RunFolder | None
) -> Config:
    """Layers the settings: those of `like`, then the model's own wording, then the overrides."""
    config = (
        like.config() if like else load_config(["recipe=reward" if holds_score_model(files) else "recipe=sft_full"])
    )
    own = {key: value for key, value in (prompting.settings if prompting else {}).items() if key in PROMPT_KEYS}
    data = replace(config.data, **own) if not config.data.sources else config.data
    config = replace(config, model=model, tokenizer=TokenizerConfig(), lora=LoraSettings(enabled=False), data=data)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "config.yaml"
        file.write_text(config_to_yaml(config), encoding="utf-8")
        config = with_templates_of(data, load_stored_config(file, overrides))
    if config.data.eval_path and not (config.data.path or config.data.sources or like):
        # The scored file is then all that shows the labels.
        config = replace(config, data=replace(config.data, path=config.data.eval_path, eval_path=None, eval_size=0))
    return without_secrets(with_absolute_paths(config))


def _own_prompts(
    config: Config, prompting: Prompting | None, tokenizer_folder: str, is_seq2seq: bool
) -> dict[str, Any]:
    """Returns how prompts are formatted where no data shows it. A model without a chat template continues text."""
    if prompting and prompting.format:
        prompts = {key: prompting.format.get(key) for key in ("is_text", "template", "question", "system")}
    else:
        plain = AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=config.model.trust_remote_code)
        prompts = {"is_text": not (plain.chat_template or config.tokenizer.chat_template or is_seq2seq)}
    system = config.data.system
    is_new_system = system and system != (prompting.settings.get("system") if prompting else None)
    return prompts | ({"system": system} if is_new_system else {})


def _rewrite_tokens_folder(folder: Path, prompts: dict[str, Any], files: ModelFiles) -> None:
    """Gives a copy of prepared data these prompts, and the rows that the model itself was trained on."""
    manifest = read_manifest(folder)
    for linked in (folder / MANIFEST, folder / SUMS, *folder.glob("*.keys")):  # They are shared with the cache of data.
        linked.unlink()
    rows_known_to_model(files)[0].write(folder)
    kept = {key: value for key, value in manifest.items() if key not in ("sizes", "xxh3_128")}
    write_manifest(folder, kept | {"prompts": prompts})
