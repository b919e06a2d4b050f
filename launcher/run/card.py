"""A model card: lineage, data, settings and results. It names files, never the folders they are in."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from ftlaunch.common.files import atomic_write
from ftlaunch.common.seals import HTML_COMMENT, has_unbroken_seal, seal_line
from ftlaunch.common.secrets import redacted
from ftlaunch.common.terminal import printable
from ftlaunch.config.tasks import figure_names
from ftlaunch.model.source import ModelFiles
from ftlaunch.run.evaluations import scorecards, short_names
from ftlaunch.run.events import is_number
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import stored
from ftlaunch.run.lr_search import peak_lr
from ftlaunch.run.result import Result, read_result

Row = tuple[object, ...]
SEALED_RESULTS = re.compile(r"\r?\n## Results\r?\n(?:(?!## Results).*\n)*?<!-- Written by `ftlaunch .*\n")


def _literal(value: object) -> str:
    """Users' text as a code span that nothing in it can close, in a table cell that nothing in it can end."""
    text = printable(redacted(" ".join(str(value).split()))).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if text else ""


def _section(title: str, header: tuple[str, ...], rows: list[Row]) -> str:
    lines = [header, ("---",) * len(header), *((str(row[0]), *map(_literal, row[1:])) for row in rows)]
    return f"\n{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""


def model_card(run: RunFolder, result: Result, adapter_for: ModelFiles | None = None) -> str:
    """`adapter_for` is the model that an adapter names; None for full weights."""
    config = run.settings()
    record = run.record()
    plan = run.plan()
    lineage = result.lineage
    lora = config.lora
    earlier = adapter_for and _earlier_result(adapter_for)
    base, is_on_hub = (adapter_for.name, adapter_for.revision) if adapter_for else (lineage.base, lineage.revision)
    metadata: dict[str, object] = {
        "library_name": "peft" if adapter_for else "transformers",
        "tags": ["ftlaunch", config.task],
        **({"base_model": base} if is_on_hub else {}),
    }
    facts: dict[str, object] = {
        "Base model": lineage.base,
        "Revision": lineage.revision,
        "Adapter for": earlier and f"{earlier}, which it needs; ftlaunch export writes a model that stands alone",
        "Data": record.data.description,
        "Examples": f"{record.data.train:,} trained on, {record.data.eval:,} held out",
        "Prompt": config.data.prompt,
        "System message": config.data.system,
        "Recipe": config.recipe,
        "Rewards": ", ".join(lineage.stages[-1].rewards),
        "LoRA": lora.enabled and f"r {lora.r}, alpha {lora.alpha:g}, on {lora.target_modules}",
        "RoPE scaling": ", ".join(f"{name} {value}" for name, value in config.model.rope_scaling.items()),
        "Steps": f"{result.step:,} of {config.batch_size} examples",
        "Weights": _which_weights(result),
        "Learning rate": peak_lr(run, config),
        "Seed": str(config.train.seed),
        "Precision": f"{plan.precision}, quantization {plan.quantization}",
        "Updates": plan.weights == "bf16" and "in bf16, with stochastic rounding",
        "Versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    stages: list[Row] = [
        (number, stage.recipe, stage.data, f"{stage.steps:,}" if stage.steps else "", ", ".join(stage.rewards))
        for number, stage in enumerate(lineage.stages, 1)
    ]
    warnings: list[Row] = [(_literal(each.code), each.message) for each in result.warnings]
    if adapter_for and config.model.rope_scaling:
        warnings.append(("RoPE scaling", "peft does not apply it, so use the model that ftlaunch export writes"))
    return (
        f"---\n{yaml.safe_dump(metadata)}---\n"
        + _section("# A model fine-tuned with ftlaunch", ("Setting", "Value"), [f for f in facts.items() if f[1]])
        + _section("## Warnings", ("Kind", "Warning"), warnings)
        + _section("## Stages", ("Stage", "Recipe", "Data", "Steps", "Rewards"), stages if len(stages) > 1 else [])
        + _results(run, result)
    )


def _results(run: RunFolder, result: Result) -> str:
    section = _section("## Results", ("Measure", "Original", "Tuned"), list(_scores(run, result)))
    if not section:
        return ""
    section += "\n"
    return section + seal_line(section, "eval", HTML_COMMENT)


def refresh_scores(run: RunFolder) -> None:
    """Puts the last evaluation into the card of `model/`, if it is of those weights.

    Only a section of results that nobody has edited is replaced. Failing one, the new section goes at the end.
    """
    card = run.model / "README.md"
    result = read_result(run.model)
    if not (result and card.is_file() and stored(run.eval_file).get("weights") == result.weights):
        return
    text = card.read_bytes().decode(errors="surrogateescape")
    unedited = (section.span() for section in SEALED_RESULTS.finditer(text) if has_unbroken_seal(section[0]))
    start, end = next(unedited, (len(text), len(text)))
    atomic_write(card, (text[:start] + _results(run, result) + text[end:]).encode(errors="surrogateescape"))


def _earlier_result(model: ModelFiles) -> str:
    """Its name, if ftlaunch has made this model."""
    folder = Path(model.folder)
    is_ours = read_result(folder) or RunFolder(folder.parent).exists()
    return "/".join(Path(model.name).parts[-2:]) if is_ours else ""


def _which_weights(result: Result) -> str:
    if result.is_checkpoint:
        return f"a checkpoint of a run of {result.total_steps:,} steps"
    return "the best evaluation's; training went on" if result.step != result.last_step else ""


def _scores(run: RunFolder, result: Result) -> Iterator[Row]:
    # Where there is a reward, the held-out loss is only that with its sign turned.
    hidden = "loss" if "reward" in result.tuned or result.lineage.stages[-1].rewards else None
    settings = run.settings()
    names = figure_names(settings.task, settings.trainer)
    for name, value in result.tuned.items():
        if name != hidden and name in result.original:
            yield _literal(f"held-out {names.get(name, name)}"), f"{result.original[name]:.4f}", f"{value:.4f}"
    cards = scorecards(run)
    for card, file in zip(cards, short_names(cards), strict=True):
        if card.get("weights", "") != result.weights or card.get("step") not in (result.step, result.last_step):
            continue
        rows = f"{card['rows']:,} rows of {_literal(file)}"
        if card.get("seen"):
            rows += f", {card['seen']:,} of them trained on"
        for name, before in card["original"].items():
            if name != hidden and is_number(before):
                label = _literal(name) if name.startswith("benchmarks/") else f"{_literal(name)} on {rows}"
                yield label, f"{before:.4f}", f"{card['tuned'][name]:.4f}"
