"""A model card: lineage, data, settings and results. It names files, never the folders they are in."""

import re
from collections.abc import Iterator

import yaml

from ftlaunch.common.secrets import redacted
from ftlaunch.common.terminal import printable
from ftlaunch.run.events import is_number
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import stored
from ftlaunch.run.result import Result

Row = tuple[object, ...]


def _literal(value: object) -> str:
    """Users' text as a code span that nothing in it can close, in a table cell that nothing in it can end."""
    text = printable(redacted(" ".join(str(value).split()))).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if text else ""


def _section(title: str, header: tuple[str, ...], rows: list[Row]) -> str:
    lines = [header, ("---",) * len(header), *((str(row[0]), *map(_literal, row[1:])) for row in rows)]
    return f"\n{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def model_card(run: RunFolder, result: Result, *, merged: bool, needs_own_base: bool = False) -> str:
    config, record, plan = run.settings(), run.record(), run.plan()
    lineage, lora = result.lineage, config.lora
    metadata: dict[str, object] = {
        "library_name": "peft" if lora.enabled and not merged else "transformers",
        "tags": ["ftlaunch", config.task],
        **({"base_model": lineage.base} if lineage.revision else {}),
    }
    facts: dict[str, object] = {
        "Base model": lineage.base,
        "Revision": lineage.revision,
        "Needs": needs_own_base and "base/ of its run folder; `ftlaunch export` writes a model that stands alone",
        "Data": record.data.description,
        "Examples": f"{record.data.train:,} trained on, {record.data.eval:,} held out",
        "Prompt": config.data.prompt,
        "System message": config.data.system,
        "Recipe": config.recipe,
        "Rewards": ", ".join(lineage.stages[-1].rewards),
        "LoRA": lora.enabled and f"r {lora.r}, alpha {lora.alpha:g}, on {lora.target_modules}",
        "Steps": f"{result.step:,} of {config.batch_size} examples",
        "Weights": _which_weights(result),
        "Learning rate": config.train.lr,
        "Seed": str(config.train.seed),
        "Precision": f"{plan.precision}, quantization {plan.quantization}",
        "Versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    stages: list[Row] = [
        (number, stage.recipe, stage.data, f"{stage.steps:,}" if stage.steps else "", ", ".join(stage.rewards))
        for number, stage in enumerate(lineage.stages, 1)
    ]
    warnings: list[Row] = [(_literal(each.code), each.message) for each in result.warnings]
    return (
        f"---\n{yaml.safe_dump(metadata)}---\n"
        + _section("# A model fine-tuned with ftlaunch", ("Setting", "Value"), [f for f in facts.items() if f[1]])
        + _section("## Warnings", ("Kind", "Warning"), warnings)
        + _section("## Stages", ("Stage", "Recipe", "Data", "Steps", "Rewards"), stages if len(stages) > 1 else [])
        + _section("## Results", ("Measure", "Original", "Tuned"), list(_scores(run, result)))
    )


def _which_weights(result: Result) -> str:
    if result.is_checkpoint:
        return f"a checkpoint of a run of {result.total_steps:,} steps"
    return "the best evaluation's; training went on" if result.step != result.last_step else ""


def _scores(run: RunFolder, result: Result) -> Iterator[Row]:
    # Where there is a reward, the held-out loss is only that with its sign turned.
    hidden = "loss" if "reward" in result.tuned or result.lineage.stages[-1].rewards else None
    for name, value in result.tuned.items():
        if name != hidden and name in result.original:
            yield _literal(f"held-out {name}"), f"{result.original[name]:.4f}", f"{value:.4f}"
    scores = stored(run.eval_file)
    if scores.get("weights", "") == result.weights and scores.get("step") in (result.step, result.last_step):
        for name, before in scores["original"].items():
            if name != hidden and is_number(before):
                yield f"{_literal(name)} on {scores['rows']} rows", f"{before:.4f}", f"{scores['tuned'][name]:.4f}"
