"""Works out what a run has come to: the record of its result or of a checkpoint, and the runs that led up to it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ftlaunch.common.files import checksums
from ftlaunch.common.secrets import redacted
from ftlaunch.config.schema import ModelConfig
from ftlaunch.data.readers.sources import training_settings
from ftlaunch.data.store import MANIFEST
from ftlaunch.findings import Refusal
from ftlaunch.model.identity import Identity
from ftlaunch.model.source import ModelFiles
from ftlaunch.run import checkpoints
from ftlaunch.run.events import Event, is_number
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import History, history_of, stored
from ftlaunch.run.integrity import same_model
from ftlaunch.run.result import PROMPT_KEYS, Figures, Lineage, Prompting, Remark, Result, Stage, read_result

OF_THE_RESULT = ("not_learning", "overfitting", "worse_than_original", "harmed")
"""Warnings that the attempt which finishes a run gives about its result, at its last step."""
OF_THE_RUN = ("lower_lr", "diverged", "code_changed")


def result_of(run: RunFolder) -> Result | None:
    """Returns the record of `model/`. Where that has none, the history up to its end stands in."""
    if (result := read_result(run.model)) or not run.model.exists():
        return result
    ends = [event for event in run.events("end") if event["status"] == "finished"]
    if not ends:
        return None
    record = run.record()
    base = None if run.base.exists() or record.model.revision else Identity(record.identity.sampled)
    return replace(describe_result(run, history_of(run, until=ends[-1]["time"])), base=base)


def describe_result(run: RunFolder, history: History) -> Result:
    """The weights that the attempt at the end of `history` has finished with."""
    remarks = history.remarks[history.earlier_remarks :]
    last = history.step or checkpoints.last_step(run.checkpoints)
    step = next((each["best_step"] for each in reversed(remarks) if is_number(each.get("best_step"))), last)
    at_the_end = (each for each in remarks if each.get("step") == last)
    verdicts = {each["code"]: each for each in at_the_end if each.get("code") in OF_THE_RESULT}
    result = _describe(run, history, step)
    return replace(result, last_step=last, warnings=result.warnings + _remarks(verdicts.values()))


def describe_checkpoint(run: RunFolder, step: int) -> Result:
    manifest = checksums(checkpoints.folder_of(run.checkpoints, step), checkpoints.MANIFEST)
    return replace(_describe(run, history_of(run), step), is_checkpoint=True, checksums=manifest)


def _describe(run: RunFolder, history: History, step: int) -> Result:
    config = run.settings()
    record = run.record()
    rewards = [Path(reward).name for reward in (*config.workload.rewards, *filter(None, [config.grpo.environment]))]
    stage = Stage(recipe=config.recipe, data=redacted(record.data.description), steps=step, rewards=rewards)
    origin = record.origin or lineage_of(record.model)
    # An earlier result remembers what a lost history does not.
    earlier = read_result(run.model) or Result(step=0, last_step=0, total_steps=0, lineage=origin)
    lasting = [each for each in (*earlier.warnings, *_remarks(history.remarks)) if each.code in OF_THE_RUN]
    lasting += [Remark(code=each.code, message=each.message) for each in record.data.seen_findings()]
    return Result(
        step=step,
        last_step=step,
        total_steps=record.total_steps,
        original=_figures(history, 0) or earlier.original,
        tuned=_figures(history, step) or (earlier.tuned if earlier.step == step else {}),
        warnings=list(dict.fromkeys(lasting)),
        lineage=replace(origin, stages=[*origin.stages, stage]),
        code=stored(run.code_file),
        prompting=prompting_of(run),
    )


def prompting_of(run: RunFolder) -> Prompting:
    config = run.settings()
    data = run.record().data
    first_source = training_settings(config)[0]
    return Prompting(
        settings={key: value for key in PROMPT_KEYS if (value := getattr(first_source, key))},
        columns=data.columns,
        format=stored(run.data / MANIFEST).get("prompts", {}),
        longest_answer=config.workload.generated_tokens or data.longest_labels,
    )


def _remarks(events: Iterable[Event]) -> list[Remark]:
    return [Remark(code=str(event.get("code")), message=event["message"]) for event in events]


def _figures(history: History, step: int) -> Figures:
    event = history.evaluations.get(step, {})
    return {name: value for name, value in event.items() if name not in ("time", "step") and is_number(value)}


def result_in(folder: Path) -> Result | None:
    """The record of any model's folder, if ftlaunch made that model."""
    if folder.name == "model" and (run := RunFolder(folder.parent)).exists():
        with suppress(Refusal):
            return result_of(run)
    return read_result(folder)


def lineage_of(files: ModelFiles) -> Lineage:
    if result := result_in(Path(files.adapter or files.folder)):
        return result.lineage
    stages = [Stage(recipe=f"the adapter {Path(files.adapter).name}")] if files.adapter else []
    return Lineage(base=files.name if files.revision else Path(files.name).name, revision=files.revision, stages=stages)


def locate_as_trained(model: ModelConfig) -> ModelFiles:
    """Finds a model's files. An adapter that ftlaunch made is put on the very model that it was trained on."""
    from ftlaunch.model.files import locate_model  # The hub's client is slow to import.

    files = locate_model(model)
    if files.adapter and not files.revision and (result := result_in(Path(files.adapter))) and result.base:
        base = same_model(replace(files, adapter=None), result.base, Path(files.adapter))
        return replace(base, adapter=files.adapter)
    return files
