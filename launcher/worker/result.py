"""Writes `model/`, whole or not at all."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor

from ftlaunch.common.files import atomic_directory, checksums, copy_into, free_name
from ftlaunch.common.serialization import write_json
from ftlaunch.common.system import rename
from ftlaunch.data.chat.saving import save_chat_template
from ftlaunch.model import internals, tensors
from ftlaunch.model.identity import Identity, find_same
from ftlaunch.model.source import ROPE_FILE, ModelFiles
from ftlaunch.model.stacking import EARLIER, LAST_STAGE, stack
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run.card import model_card
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import history_of
from ftlaunch.run.integrity import stored_identity
from ftlaunch.run.known_rows import remember_rows
from ftlaunch.run.outcome import describe_result
from ftlaunch.run.result import RESULT_FILE, Result, damage_of, read_result
from ftlaunch.training.context import Context


def write_model(context: Context, model: Any) -> None:
    """Writes the weights, the tokenizer, the card and the result's record. Every rank must call it."""
    run = context.run
    is_adapter = context.config.lora.enabled
    context.heartbeat.beat(Phase.SAVING)
    internals.reshard(model)
    tensors.require_finite(dict(tensors.trainable(model)))
    if context.rank != 0:
        if not is_adapter:
            context.mesh.save_model(model, None)
        return
    result = describe_result(run, history_of(run))
    with atomic_directory(run.model) as staging:
        base = None
        identity = None
        if is_adapter:
            base, identity = _write_adapter(context, model, staging)
            if scaling := context.config.model.rope_scaling:
                for adapter in filter(Path.exists, (staging, staging / LAST_STAGE)):
                    write_json(adapter / ROPE_FILE, scaling)
        else:
            model.config.use_cache = True
            context.mesh.save_model(model, staging)
        copy_into(run.tokenizer, staging)
        save_chat_template(staging, context.config, run.data, context.record.data.template_steps)
        if not context.config.task_spec.gives_scores:
            internals.transformers_model(model).generation_config.save_pretrained(staging)
        local = replace(identity, stamp="") if base and identity and not base.revision else None
        result = replace(result, checksums=checksums(staging, "**/*.safetensors"), base=local)
        (staging / "README.md").write_text(model_card(run, result, base), encoding="utf-8")
        result = replace(result, files=checksums(staging, "**/*", without=result.checksums))
        write_json(staging / RESULT_FILE, result)
        _set_earlier_result_aside(run, result)
    remember_rows(run, result)


def _set_earlier_result_aside(run: RunFolder, result: Result) -> None:
    """Whatever `model/` holds gets another name, unless it is only this very result, written before a crash."""
    if not run.model.exists():
        return
    earlier = read_result(run.model)
    is_damaged = damage_of(run.model)
    if earlier and (earlier.last_step, earlier.checksums) == (result.last_step, result.checksums):
        is_untouched = checksums(run.model, "**/*", without=[RESULT_FILE]) == earlier.checksums | earlier.files
        if is_untouched:
            return
    stem = f"{'damaged-' if is_damaged else ''}model-step-{run.finished_at() or 0:06d}"
    rename(run.model, free_name(run.path, stem))


def _write_adapter(context: Context, model: Any, folder: Path) -> tuple[ModelFiles, Identity | None]:
    """Writes the adapter for the earliest model that it can be put on, and returns that model."""
    run = context.run
    record = context.record
    if not run.base.exists():
        named = find_same(record.model, record.identity) or record.model
        _save_adapter(context, model, folder, named)
        return named, record.identity
    own = ModelFiles.local(run.base)
    earlier = run.base / EARLIER
    if first := stored_identity(earlier):
        _save_adapter(context, model, folder / LAST_STAGE, own)
        files = find_same(replace(record.model, adapter=None), first)
        if files and stack(earlier, folder / LAST_STAGE, folder, files.name, files.revision):
            (folder / LAST_STAGE / "README.md").unlink(missing_ok=True)
            return files, first
        shutil.rmtree(folder / LAST_STAGE)
    _save_adapter(context, model, folder, own)
    return own, stored_identity(run.base)


def _save_adapter(context: Context, model: Any, folder: Path, base: ModelFiles) -> None:
    settings = model.peft_config["default"]
    settings.base_model_name_or_path = base.name
    settings.revision = base.revision
    settings.target_modules = sorted(settings.target_modules)  # a set, whose order differs between processes
    whole = {name: value for name, value in model.state_dict().items() if not isinstance(value, DTensor)}
    # A tied head shares the embedding's new rows. Saved twice, they would make peft warn at every load.
    for name in [name for name in whole.keys() - tensors.trainable(model).keys() if "trainable_tokens_delta" in name]:
        del whole[name]
    has_grown = context.record.vocabulary.grows and not context.run.base.exists()
    tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    are_saved = all(hasattr(table, "modules_to_save") for table in tables)
    model.save_pretrained(str(folder), state_dict=whole, save_embedding_layers=has_grown and not are_saved)
