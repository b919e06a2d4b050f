"""Writes `model/`, whole or not at all, and the before-and-after samples."""

import logging
import shutil
from contextlib import nullcontext
from typing import Any

from torch.distributed.tensor import DTensor

from ftlaunch.common.files import atomic_directory
from ftlaunch.common.serialization import read_json, write_json
from ftlaunch.common.system import rename
from ftlaunch.compute.sampling import Sampling
from ftlaunch.data.chat.saving import save_chat_template
from ftlaunch.inference.answers import answer
from ftlaunch.model import internals, tensors
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run.card import model_card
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
    with atomic_directory(run.model) as staging:
        if is_adapter:
            _write_adapter(context, model, str(staging))
        else:
            model.config.use_cache = True
            model.save_pretrained(staging, state_dict=weights)
        shutil.copytree(run.tokenizer, staging, dirs_exist_ok=True)
        save_chat_template(staging, context.config, run.data)
        internals.transformers_model(model).generation_config.save_pretrained(staging)
        (staging / "README.md").write_text(model_card(run, merged=False), encoding="utf-8")
        # A finished run that was made longer keeps its earlier result.
        earlier = run.path / f"model-step-{run.finished_at() or 0:06d}"
        if run.model.exists() and run.finished_at() and not earlier.exists():
            rename(run.model, earlier)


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


def _write_adapter(context: Context, model: Any, folder: str) -> None:
    record, has_own_base = context.record, context.run.base.exists()
    settings = model.peft_config["default"]
    settings.base_model_name_or_path = str(context.run.base) if has_own_base else record.model.name
    settings.target_modules = sorted(settings.target_modules)  # a set, whose order differs between processes
    settings.revision = None if has_own_base else record.model.revision
    whole = {name: value for name, value in model.state_dict().items() if not isinstance(value, DTensor)}
    # A tied head shares the embedding's new rows. Saved twice, they would make peft warn at every load.
    for name in [name for name in whole.keys() - tensors.trainable(model).keys() if "trainable_tokens_delta" in name]:
        del whole[name]
    model.save_pretrained(folder, state_dict=whole, save_embedding_layers=record.vocabulary.grows and not has_own_base)


def write_samples(context: Context, model: Any, *, trained: bool) -> None:
    """Answers a few held-out prompts. Full training asks the original first; an adapter is switched off later."""
    has_adapter = context.config.lora.enabled
    if context.rank != 0 or context.plan.strategy == "fsdp" or (has_adapter and not trained):
        return
    context.heartbeat.beat(Phase.EVALUATING)
    examples, tokenizer, file = context.eval_rows, context.tokenizer, context.run.samples_file
    spread = range(0, len(examples), max(1, len(examples) // SAMPLES))[:SAMPLES]  # The file may be sorted.
    rows = [row for number in spread if (row := examples.row(number)).prompt_ids]
    prompts = [row.prompt_ids for row in rows]
    samples = read_json(file) if file.exists() else [{} for _ in rows]
    sides = ["original"] * (has_adapter or not trained) + ["tuned"] * trained
    try:
        for side in sides:
            with model.disable_adapter() if has_adapter and side == "original" else nullcontext():
                answers = answer(model, tokenizer, context.record, prompts, Sampling(max_new_tokens=SAMPLE_TOKENS))
            for sample, row, text in zip(samples, rows, answers, strict=True):
                prompt = row.messages[-1]["content"] if row.messages else tokenizer.decode(row.prompt_ids)
                sample |= {"prompt": prompt, "reference": row.reference, side: text}
    except (RuntimeError, ValueError) as problem:  # They only illustrate, and must not cost the run.
        log.warning("no samples: %s", type(problem).__name__)
    else:
        write_json(file, samples)
