"""Writes `model/`, whole or not at all, and the before-and-after samples."""

import logging
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor

from ftlaunch.common.files import atomic_directory, checksums, copy_into, free_name
from ftlaunch.common.serialization import write_json
from ftlaunch.common.system import rename
from ftlaunch.compute.sampling import Sampling
from ftlaunch.data.chat.saving import save_chat_template
from ftlaunch.data.images.files import thumbnails
from ftlaunch.inference.answers import answer
from ftlaunch.model import internals, tensors
from ftlaunch.model.identity import Identity, find_same
from ftlaunch.model.source import ModelFiles
from ftlaunch.model.stacking import EARLIER, LAST_STAGE, stack
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run.card import model_card
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import history_of, stored
from ftlaunch.run.integrity import stored_identity
from ftlaunch.run.known_rows import remember_rows
from ftlaunch.run.outcome import describe_result
from ftlaunch.run.result import RESULT_FILE, Result, damage_of, read_result
from ftlaunch.training.context import Context

SAMPLES, SAMPLE_TOKENS = 3, 40
log = logging.getLogger(__name__)


def write_model(context: Context, model: Any) -> None:
    run, is_adapter = context.run, context.config.lora.enabled
    context.heartbeat.beat(Phase.SAVING)
    internals.reshard(model)
    tensors.require_finite(dict(tensors.trainable(model)))
    weights = _gather_shards(context, model) if context.plan.strategy == "fsdp" and not is_adapter else None
    if context.rank != 0:
        return
    result = describe_result(run, history_of(run))
    with atomic_directory(run.model) as staging:
        base, identity = None, None
        if is_adapter:
            base, identity = _write_adapter(context, model, staging)
        else:
            model.config.use_cache = True
            model.save_pretrained(staging, state_dict=weights)
        copy_into(run.tokenizer, staging)
        save_chat_template(staging, context.config, run.data)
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
    earlier, is_damaged = read_result(run.model), damage_of(run.model)
    if earlier and (earlier.last_step, earlier.checksums) == (result.last_step, result.checksums):
        is_untouched = checksums(run.model, "**/*", without=[RESULT_FILE]) == earlier.checksums | earlier.files
        if is_untouched:
            return
    stem = f"{'damaged-' if is_damaged else ''}model-step-{run.finished_at() or 0:06d}"
    rename(run.model, free_name(run.path, stem))


def _gather_shards(context: Context, model: Any) -> dict[str, Any]:
    """Gathers one weight at a time into rank 0's host memory. Tied ones stay one tensor, and so are saved once."""
    shards, gathered = model.state_dict(keep_vars=True), {}
    for shard in shards.values():
        if id(shard) not in gathered:
            value = shard.detach().to(context.device)
            with context.heartbeat.waiting():
                value = value.full_tensor() if isinstance(value, DTensor) else value
                gathered[id(shard)] = value.cpu() if context.rank == 0 else None
    del model.config.distributed_config
    return {name: gathered[id(shard)] for name, shard in shards.items()}


def _write_adapter(context: Context, model: Any, folder: Path) -> tuple[ModelFiles, Identity | None]:
    """Writes the adapter for the earliest model that it can be put on, and returns that model."""
    run, record = context.run, context.record
    if not run.base.exists():
        named = find_same(record.model, record.identity) or record.model
        _save_adapter(context, model, folder, named)
        return named, record.identity
    own, earlier = ModelFiles.local(run.base), run.base / EARLIER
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
    settings.base_model_name_or_path, settings.revision = base.name, base.revision
    settings.target_modules = sorted(settings.target_modules)  # a set, whose order differs between processes
    whole = {name: value for name, value in model.state_dict().items() if not isinstance(value, DTensor)}
    # A tied head shares the embedding's new rows. Saved twice, they would make peft warn at every load.
    for name in [name for name in whole.keys() - tensors.trainable(model).keys() if "trainable_tokens_delta" in name]:
        del whole[name]
    has_grown = context.record.vocabulary.grows and not context.run.base.exists()
    tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    are_saved = all(hasattr(table, "modules_to_save") for table in tables)
    model.save_pretrained(str(folder), state_dict=whole, save_embedding_layers=has_grown and not are_saved)


def write_samples(context: Context, model: Any, *, trained: bool) -> None:
    """Answers a few held-out prompts. Full training asks the original first; an adapter is switched off later."""
    has_adapter = context.config.lora.enabled
    if context.rank != 0 or context.plan.strategy == "fsdp" or (has_adapter and not trained):
        return
    if context.config.task_spec.gives_scores:
        return
    context.heartbeat.beat(Phase.EVALUATING)
    examples, tokenizer, file = context.eval_rows, context.tokenizer, context.run.samples_file
    good = examples.chosen_lengths.nonzero()[0].tolist()
    spread = good[:: max(1, len(good) // SAMPLES)][:SAMPLES]  # The file may be sorted.
    rows = [row for number in spread if (row := examples.row(number)).prompt_ids]
    prompts = [row.prompt_ids for row in rows]
    samples = stored(file, list) or [{} for _ in rows]
    sides = ["original"] * (has_adapter or not trained) + ["tuned"] * trained
    try:
        for side in sides:
            with model.disable_adapter() if has_adapter and side == "original" else nullcontext():
                answers = answer(model, tokenizer, context.record, prompts, Sampling(max_new_tokens=SAMPLE_TOKENS))
            for sample, row, text in zip(samples, rows, answers, strict=True):
                prompt = row.messages[-1]["content"] if row.messages else tokenizer.decode(row.prompt_ids)
                sample |= {"prompt": prompt, "reference": row.reference, side: text}
                sample["role"] = row.messages[-1]["role"] if row.messages else "user"
                sample |= thumbnails(row.prompt_ids)
    except (RuntimeError, ValueError) as problem:  # They only illustrate, and must not cost the run.
        log.warning("no samples: %s", type(problem).__name__)
    else:
        write_json(file, samples)
