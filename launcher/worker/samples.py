"""Writes `samples.json`: the answers to a few held-out prompts, before and after training."""

import logging
from contextlib import nullcontext
from typing import Any

import numpy as np

from ftlaunch.common.serialization import write_json
from ftlaunch.data.images.files import thumbnails
from ftlaunch.data.store import Examples, Row
from ftlaunch.generation.built_in import BuiltInGenerator
from ftlaunch.generation.generator import Request, Sampling
from ftlaunch.generation.slots import Speedups
from ftlaunch.generation.text import to_text
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run.history import stored
from ftlaunch.training.context import Context

SAMPLES = 3
SAMPLE_TOKENS = 40
log = logging.getLogger(__name__)


def write_samples(context: Context, model: Any, *, trained: bool) -> None:
    """Answers a few held-out prompts. Full training asks the original first; an adapter is switched off later."""
    has_adapter = context.config.lora.enabled
    sides = []
    if trained == has_adapter:
        sides.append("original")
    if trained:
        sides.append("tuned")
    can_answer = context.mesh.rank_can_act_alone and not context.config.task_spec.gives_scores
    if not (sides and can_answer and context.rank == 0) or context.config.grpo.has_turns:  # The report has episodes.
        return

    context.heartbeat.beat(Phase.EVALUATING)
    rows = _some_rows(context.eval_rows)
    samples = stored(context.run.samples_file, list) or [_described(context, row) for row in rows]
    try:
        for side in sides:
            with model.disable_adapter() if has_adapter and side == "original" else nullcontext():
                answers = _answers(context, model, rows)
            for sample, answer in zip(samples, answers, strict=True):
                sample[side] = answer
    except (RuntimeError, ValueError) as problem:  # They only illustrate, and must not cost the run.
        log.warning("no samples: %s", type(problem).__name__)
    else:
        write_json(context.run.samples_file, samples)


def _some_rows(examples: Examples) -> list[Row]:
    """Returns rows with a good answer from all over the split, since the file may be sorted."""
    good = np.flatnonzero(examples.chosen_lengths).tolist()
    spread = good[:: max(1, len(good) // SAMPLES)][:SAMPLES]
    rows = [examples.row(number) for number in spread]
    return [row for row in rows if row.prompt_ids]


def _described(context: Context, row: Row) -> dict[str, Any]:
    asked = row.messages[-1] if row.messages else {"role": "user", "content": context.tokenizer.decode(row.prompt_ids)}
    return {"prompt": asked["content"], "role": asked["role"], "reference": row.reference, **thumbnails(row.prompt_ids)}


def _answers(context: Context, model: Any, rows: list[Row]) -> list[str]:
    vocabulary = context.record.vocabulary
    too_few_to_repay = Speedups(lean_layers=False, cuda_graphs=False)
    generator = BuiltInGenerator(model, context.record.shape, vocabulary, SAMPLES, speedups=too_few_to_repay)
    completions = generator.generate([Request(row.prompt_ids) for row in rows], Sampling(max_new_tokens=SAMPLE_TOKENS))
    return [to_text(context.tokenizer, vocabulary, each.tokens).strip() for each in completions]
