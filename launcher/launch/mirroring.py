"""The supervisor's side of `checkpoint.mirror`. Once a run exists here, a store that is down costs only warnings."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ftlaunch.common.terminal import print_findings, say_labelled
from ftlaunch.config.compose import load_stored_config
from ftlaunch.config.overrides import split_override
from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, Refusal
from ftlaunch.integrations.mirror.claim import Writer
from ftlaunch.integrations.mirror.fetching import another_job
from ftlaunch.integrations.mirror.location import check_apart, checked_location
from ftlaunch.integrations.mirror.snapshot import PINS
from ftlaunch.integrations.mirror.store import INDEX
from ftlaunch.launch.setup import BEING_SET_UP
from ftlaunch.processes.child import Child
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import ChildTask
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.mirror_state import MirrorState, log_warning

DAY = 24 * 3600
STORED_CONFIG = ChildTask[[str, Path], Path](
    "ftlaunch.integrations.mirror.fetching:stored_config", "asking the mirror", seconds=60
)
CATCH_UP = ChildTask[[RunFolder, Config, Writer], list[Finding]](
    "ftlaunch.integrations.mirror.fetching:catch_up", "reading the mirror", seconds=DAY, idle_seconds=60
)
FOLLOW = ChildTask[[RunFolder, str, Writer, Path], MirrorState](
    "ftlaunch.integrations.mirror.sending:follow", "sending to the mirror", seconds=DAY, idle_seconds=60
)
"""Its time counts from the end of training."""
AFTER_TRAINING_SECONDS = 1800
BEFORE_REQUEUE_SECONDS = 60


class Mirror:
    """Does nothing where `url` is None: without a mirror, and on all supervisors but the first."""

    def __init__(self, children: Children, run: RunFolder, url: str | None) -> None:
        self._children = children
        self._run = run
        self._url = url
        self._signals = children.scratch / "mirror"
        self._sender: Child[MirrorState] | None = None
        self._fetched: list[Path] = []

    @property
    def has_brought_the_run(self) -> bool:
        """Whether the run was not here, and came back from the mirror."""
        return bool(self._fetched)

    def catch_up(self, config: Config) -> None:
        """Proves access, brings the run back if the mirror is further on, and keeps the mirror from other launches."""
        if not self._url:
            return
        run = self._run
        writer = Writer.this_process()
        check_apart(self._url, run.path)
        before = set(run.path.iterdir())
        is_new = not run.has_record()
        if is_new:
            (run.path / BEING_SET_UP).touch()  # A folder that is half fetched is still ours.
        try:
            print_findings(self._children.run(CATCH_UP(run, config, writer)))
        except Refusal as refusal:
            if is_new or refusal.findings[0].code not in ("network", "hang"):
                raise
            print_findings(MirrorState(url=self._url, problem=str(refusal)).warnings(run, is_running=True))
        finally:
            if run.has_record() or set(run.path.iterdir()) - before == {run.path / BEING_SET_UP}:
                (run.path / BEING_SET_UP).unlink(missing_ok=True)
        self._fetched = list(set(run.path.iterdir()) - before) if is_new else []
        self._signals.mkdir()
        self._sender = self._children.start(FOLLOW(run, self._url, writer, self._signals))

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Sending begins once the checks in this block have passed. They may show a fetched run to be another job's."""
        try:
            yield
        except Refusal as refusal:
            self.finish()
            if not (self._fetched and any(finding.code == "run_changed" for finding in refusal.findings)):
                raise
            for path in self._fetched:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            raise another_job(str(self._url), refusal) from None
        if self._sender:
            MirrorState(url=str(self._url)).save(self._run)
            (self._signals / "go").touch()

    def finish(self, *, has_trained: bool = False, must_requeue: bool = False) -> None:
        """Waits for the last round, while it gets on. Only a launch with nothing else to do waits however long."""
        if not (sender := self._sender):
            return
        self._sender = None
        has_sent = (self._signals / "go").exists()
        seconds = BEFORE_REQUEUE_SECONDS if must_requeue else AFTER_TRAINING_SECONDS if has_trained else DAY
        (self._signals / "done").touch()
        try:
            state = replace(sender, call=replace(sender.call, task=replace(FOLLOW, seconds=seconds))).result()
        except Refusal as refusal:
            state = MirrorState(url=str(self._url), problem=str(refusal))
        finally:
            shutil.rmtree(self._run.path / PINS, ignore_errors=True)
        if not has_sent:
            return
        state.save(self._run)
        findings = state.warnings(self._run, is_running=False)
        print_findings(findings)
        if state.is_complete:
            say_labelled("mirrored", str(self._url))
        else:
            log_warning(self._run, findings[0])


def config_from_mirror(run: str, overrides: Sequence[str]) -> Config | None:
    """For `resume`: the stored config, where `run` names a mirror, or a lost folder whose mirror the overrides give."""
    given = dict(map(split_override, overrides)).get("checkpoint.mirror")
    is_mirror = "://" in run or (Path(run).expanduser() / INDEX).exists()
    if not is_mirror and (not given or RunFolder(Path(run).expanduser()).has_record()):
        return None
    url = checked_location(run if is_mirror else str(given))
    with Children() as children:
        config = load_stored_config(children.run(STORED_CONFIG(url, children.scratch)), overrides)
    folder = config.run.dir if is_mirror else run
    return replace(config, run=replace(config.run, dir=folder), checkpoint=replace(config.checkpoint, mirror=url))
