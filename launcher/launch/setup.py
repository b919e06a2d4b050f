"""From a config to a run folder that is ready to train in: checked, planned and stored."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ftlaunch.common.files import atomic_write
from ftlaunch.common.terminal import command_line, print_findings, say_labelled
from ftlaunch.config.compose import config_to_yaml
from ftlaunch.config.schema import Config
from ftlaunch.config.storing import without_secrets
from ftlaunch.data.batches import total_steps
from ftlaunch.findings import Finding, Refusal, refuse, warning
from ftlaunch.hardware.machine import Machine
from ftlaunch.launch.default_folder import remove_if_unused
from ftlaunch.launch.inspection import IDENTIFY, Inspection, plan_after, planner_inputs, versions
from ftlaunch.launch.repairs import lost_steps, repair, store_tokens
from ftlaunch.model.identity import Identity
from ftlaunch.model.source import ModelFiles
from ftlaunch.model.teacher import Teacher, teachers_config
from ftlaunch.planning.memory import GIB
from ftlaunch.planning.plan import Plan, PlannerInputs, with_weights_of
from ftlaunch.planning.planner import still_holds
from ftlaunch.planning.saving import disk_gib
from ftlaunch.processes.children import Children
from ftlaunch.run import continuation
from ftlaunch.run.checkpoints import saved_steps
from ftlaunch.run.folder import BYSTANDERS, RUN_MOVED, RunFolder, RunRecord
from ftlaunch.run.integrity import has_whole_base, token_checksums
from ftlaunch.run.outcome import lineage_of
from ftlaunch.run.result import damage_of

BEING_SET_UP = ".setting-up"


@contextmanager
def claimed(run: RunFolder, *, is_command: bool = False) -> Iterator[None]:
    """Holds the folder's lock. A refusal leaves no empty folder behind."""
    if run.path.is_file():
        raise refuse("run", f"{run.path} is a file, not a run folder", "choose another run.dir")
    if run.exists() if is_command else run.is_command():
        kind = "a recipe" if is_command else "a command of your own"
        raise refuse("run_changed", f"{run.path} holds the run of {kind}", "choose another run.dir")
    is_ours = run.has_record() or (run.path / BEING_SET_UP).exists()
    if not is_ours and run.has_lost_its_record():
        raise run.missing("run.json")
    if not is_ours and (foreign := [each for each in run.path.glob("*") if not any(map(each.match, BYSTANDERS))]):
        raise refuse("run", f"{run.path} is not a run folder, and holds {foreign[0].name}", "choose another run.dir")
    run.path.mkdir(parents=True, exist_ok=True)
    with run.locked():
        try:
            yield
        finally:
            if not (run.path / ".lock").exists() and not run.exists():
                raise _moved(run) from None  # Whatever else went wrong followed from this.
            if not run.has_record():
                with suppress(OSError):
                    (run.path / ".lock").unlink()
                remove_if_unused(run.path)


def _moved(run: RunFolder) -> Refusal:
    """Says where the run folder has gone. The system knows, since the lock's file is still open."""
    locks = (Path(file.path) for file in psutil.Process().open_files() if Path(file.path).name == ".lock")
    folder = next((lock.parent for lock in locks if RunFolder(lock.parent).exists()), None)
    if folder:
        fix = f"`{command_line('ftlaunch', 'resume', folder)}` goes on from its last checkpoint"
        return refuse(RUN_MOVED, f"{run.path} was moved to {folder} while the run was using it", fix)
    fix = "if it was moved, `ftlaunch resume` with its new path goes on from its last checkpoint"
    return refuse(RUN_MOVED, f"{run.path} was moved or deleted while the run was using it", fix)


def set_up(
    run: RunFolder,
    config: Config,
    children: Children,
    machine: Machine,
    inspection: Inspection,
    findings: list[Finding],
    given_processes: int | None,
    *,
    is_trial: bool = False,
) -> tuple[RunRecord, Plan, list[Finding]] | None:
    """Plans, fetches the weights and fills the run folder. Returns None if it has finished."""
    inputs = planner_inputs(config, machine, inspection, findings, given_processes)
    config = inputs.config
    assert inspection.model and inspection.vocabulary and inspection.data and inspection.tokenizer
    key = continuation.plan_key(config, machine, given_processes)
    stored = run.record() if run.exists() else None
    has_steps = stored and saved_steps(run.checkpoints)
    if stored and stored.plan_key == key and still_holds(inputs, run.plan()):
        plan = run.plan()
    else:
        plan, findings = plan_after(findings, with_weights_of(inputs, run.plan()) if has_steps else inputs)
    if not any(Path(inspection.model.folder).glob("*.safetensors")) and inspection.model.revision:
        size = inputs.shape.parameters * inputs.shape.stored_bytes / GIB
        say_labelled("fetching", f"{inspection.model.name} ({size:.1f} GiB)")

    identity = _identity(run, config, children, inspection.model)
    record = RunRecord(
        model=inspection.model,
        identity=identity,
        shape=inputs.shape,
        vocabulary=inspection.vocabulary,
        data=inspection.data,
        machine=inputs.machine,
        total_steps=total_steps(config, inspection.data.train),
        working_directory=stored.working_directory if stored else str(Path.cwd()),
        plan_key=key,
        versions=versions(),
        rewards_take_messages=inspection.rewards_take_messages,
        teacher=inspection.teacher and _identified(config, children, inspection.teacher, stored),
        origin=(stored and stored.origin) or lineage_of(inspection.model),
        settings=without_secrets(replace(config, run=replace(config.run, dir=str(run.path.absolute())))),
    )

    if stored:
        continuation.check_contents(run, config, record)
        findings = [*findings, *repair(run, inspection, children)]
        if run.is_finished() and not continuation.asks_for_more(run, config, record.total_steps):
            damage = damage_of(run.model)
            if not damage:
                print_findings(each for each in findings if each.code in ("data_store", "data_changed", "run_changed"))
                return None
            findings.append(warning("result_damaged", f"{run.model} is damaged ({damage}), so it is written again"))
        findings += lost_steps(run)
        findings += [warning("run_upgraded", message) for message in stored.upgrade_notes]
    if not is_trial:
        _check_disk(run, inputs, plan, record.needs_base(plan) and not run.base.exists())
    return _store(run, record, plan, findings, inspection), plan, findings


def _identity(run: RunFolder, config: Config, children: Children, model: ModelFiles) -> Identity:
    """Fetches the starting weights, and returns their checksums."""
    stored = run.record() if run.exists() else None
    if stored and continuation.names_same_model(run, config) and has_whole_base(run):
        return stored.identity  # The run holds its starting weights, whatever has become of their source.
    return children.run(IDENTIFY(config, model, stored.identity if stored else None))


def _identified(config: Config, children: Children, teacher: Teacher, stored: RunRecord | None) -> Teacher:
    """Fetches the teacher's weights, and adds their checksums."""
    known = stored.teacher.identity if stored and stored.teacher else None
    return replace(
        teacher, identity=children.run(IDENTIFY(teachers_config(config, teacher.files), teacher.files, known))
    )


def _check_disk(run: RunFolder, inputs: PlannerInputs, plan: Plan, with_base: bool) -> None:
    """Refuses a disk without room for the checkpoints and the result, and for `base/` if that is to be written."""
    needed = disk_gib(inputs, plan.weights, len(saved_steps(run.checkpoints)))
    if with_base:
        needed += inputs.shape.parameters * 4 / GIB
    free = shutil.disk_usage(run.path).free / GIB
    if needed > free:
        message = f"checkpoints and the result need {needed:.2f} GiB, and {run.path} has {free:.2f} GiB free"
        raise refuse("disk_full", message, "free some space, choose another run.dir, or lower checkpoint.keep")


def _store(run: RunFolder, record: RunRecord, plan: Plan, findings: list[Finding], inspection: Inspection) -> RunRecord:
    """Fills the folder. `run.json` comes last: a folder is a run only once it is complete."""
    assert record.settings
    text = config_to_yaml(record.settings)
    (run.path / BEING_SET_UP).touch()
    if not run.exists():
        store_tokens(run, inspection)
    record = replace(record, token_checksums=(run.exists() and run.record().token_checksums) or token_checksums(run))
    run.logs.mkdir(exist_ok=True)
    run.checkpoints.mkdir(exist_ok=True)
    atomic_write(run.config_file, text)
    run.write_plan(plan, findings)
    run.write_record(record)
    (run.path / BEING_SET_UP).unlink()
    return record
