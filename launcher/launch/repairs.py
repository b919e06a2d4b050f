"""What a launch puts right in a run that it continues, and what it says has been lost."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ftlaunch.common.files import atomic_directory, checksums, copy_into, free_name, link_or_copy
from ftlaunch.common.system import rename
from ftlaunch.findings import Finding, note, warning
from ftlaunch.launch.inspection import Inspection
from ftlaunch.processes.children import Children
from ftlaunch.run.checkpoints import last_step
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import history_of
from ftlaunch.run.integrity import damaged_tokens, has_whole_base, token_checksums
from ftlaunch.supervisor.workers import WRITE_BASE


def store_tokens(run: RunFolder, inspection: Inspection) -> None:
    assert inspection.data and inspection.tokenizer
    for source, target in ((inspection.data.folder, run.data), (inspection.tokenizer, run.tokenizer)):
        with atomic_directory(target) as staging:
            copy_into(Path(source), staging, link_or_copy)


def repair(run: RunFolder, inspection: Inspection, children: Children) -> Iterator[Finding]:
    """Replaces damaged tokens and starting weights. What they are made from has been found unchanged."""
    record = run.record()
    assert inspection.data and inspection.model
    if Path(inspection.data.folder) != run.data and damaged_tokens(run):
        for folder in (run.data, run.tokenizer):
            if not checksums(run.path, f"{folder.name}/**/*").items() <= record.token_checksums.items():
                yield _set_aside(folder)
        store_tokens(run, inspection)
        run.write_record(record := replace(record, token_checksums=token_checksums(run)))
    if (run.base.exists() or (record.always_needs_base and run.model.exists())) and not has_whole_base(run):
        run.write_record(replace(record, model=inspection.model))
        if run.base.exists():
            yield _set_aside(run.base)
        children.run(WRITE_BASE(run))
        yield note("run_changed", f"the starting weights in {run.base} were missing or damaged, and are written again")


def _set_aside(folder: Path) -> Finding:
    """What looks like damage may be the user's edit."""
    kept = rename(folder, free_name(folder.parent, f"damaged-{folder.name}"))
    return note("run_changed", f"{folder} is not as it was written; what it held is now in {kept}")


def lost_steps(run: RunFolder) -> Iterator[Finding]:
    """Warns where training will begin further back than the run had been saved."""
    reached = max([run.finished_at() or 0, *history_of(run).checkpoints])
    saved = last_step(run.checkpoints)
    if saved < reached:
        kept = f"; what {run.model} holds is kept beside the new result" if run.model.exists() else ""
        message = f"the checkpoint of step {reached} is gone, so training starts again from step {saved}{kept}"
        fix = f"to go on from those weights instead, start a new run with model.name={run.model}" if kept else ""
        yield warning("checkpoint_missing", message, fix)
