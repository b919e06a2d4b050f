"""A model card: base model and revision, data, settings and results. It names files, never the folders they are in."""

import re
from pathlib import Path

import yaml

from ftlaunch.common.serialization import read_json
from ftlaunch.run.events import by_step
from ftlaunch.run.folder import RunFolder


def _literal(value: object) -> str:
    """Users' text as a code span that nothing in it can close, in a table cell that nothing in it can end."""
    text = " ".join(str(value).split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def _table(header: tuple[str, ...], rows: list[tuple[object, ...]]) -> str:
    lines = [header, ("---",) * len(header), *((str(row[0]), *map(_literal, row[1:])) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def model_card(run: RunFolder, *, merged: bool) -> str:
    config, record, plan = run.config(), run.record(), run.plan()
    source, lora = record.model, config.lora
    metadata: dict[str, object] = {
        "library_name": "peft" if lora.enabled and not merged else "transformers",
        "tags": ["ftlaunch", config.task],
        **({"base_model": source.name} if source.revision else {}),
    }
    events = run.events()
    facts: dict[str, object] = {
        "Base model": source.name if source.revision else Path(source.name).name,
        "Revision": source.revision,
        "Started from": source.adapter and "/".join(Path(source.adapter).parts[-2:]),
        "Data": record.data.description,
        "Examples": f"{record.data.train:,} trained on, {record.data.eval:,} held out",
        "Prompt": config.data.prompt,
        "System message": config.data.system,
        "Recipe": config.recipe,
        "LoRA": lora.enabled and f"r {lora.r}, alpha {lora.alpha:g}, on {lora.target_modules}",
        "Steps": f"{max(by_step(events, 'step'), default=0):,} of {config.batch_size} examples",
        "Learning rate": config.train.lr,
        "Seed": str(config.train.seed),
        "Precision": f"{plan.precision}, quantization {plan.quantization}",
        "Versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    results: list[tuple[object, ...]] = []
    if len(losses := [event["loss"] for event in by_step(events, "eval").values()]) > 1:
        results.append(("held-out loss, first and last", f"{losses[0]:.4f}", f"{losses[-1]:.4f}"))
    if (file := run.path / "eval.json").exists() and (scores := read_json(file))["step"] == run.finished_at():
        names = [name for name, value in scores["original"].items() if value is not None]
        results += [
            (
                f"{_literal(name)} on {scores['rows']} rows",
                *(f"{scores[side][name]:.4f}" for side in ("original", "tuned")),
            )
            for name in names
        ]
    return (
        f"---\n{yaml.safe_dump(metadata)}---\n\n# A model fine-tuned with ftlaunch\n\n"
        + _table(("Setting", "Value"), [(name, value) for name, value in facts.items() if value])
        + ("\n## Results\n\n" + _table(("Measure", "Original", "Tuned"), results) if results else "")
    )
