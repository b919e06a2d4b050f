"""The supervisor's side of `checkpoint.mirror`. Once a run exists here, a store that is down costs only warnings."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ftlaunch.common.terminal import command_line, print_findings, say_labelled
from ftlaunch.config.compose import load_stored_config
from ftlaunch.config.overrides import split_override
from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, Refusal, warning
from ftlaunch.integrations.mirror.claim import Writer
from ftlaunch.integrations.mirror.fetching import another_job
from ftlaunch.integrations.mirror.location import check_apart, checked_location
from ftlaunch.integrations.mirror.snapshot import PINS
from ftlaunch.integrations.mirror.store import INDEX
from ftlaunch.launch.setup import BEING_SET_UP
from ftlaunch.processes.child import Child
from ftlaunch.processes.children import Children
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.processes.task import ChildTask
from ftlaunch.run.folder import RunFolder

DAY = 24 * 3600
STORED_CONFIG = ChildTask[[str, Path], Path](
    "ftlaunch.integrations.mirror.fetching:stored_config", "asking the mirror", seconds=60
)
CATCH_UP = ChildTask[[RunFolder, Config, Writer], list[Finding]](
    "ftlaunch.integrations.mirror.fetching:catch_up", "reading the mirror", seconds=DAY, idle_seconds=60
)
FOLLOW = ChildTask[[RunFolder, str, Writer, Path], str | None](
    "ftlaunch.integrations.mirror.sending:follow", "sending to the mirror", seconds=DAY, idle_seconds=60
)
"""Its time counts from the end of training."""
AFTER_TRAINING_SECONDS, BEFORE_REQUEUE_SECONDS = 1800, 60


class Mirror:
    """Does nothing where `url` is None: without a mirror, and on all supervisors but the first."""

    def __init__(self, children: Children, run: RunFolder, url: str | None) -> None:
        self._children, self._run, self._url = children, run, url
        self._signals = children.scratch / "mirror"
        self._sender: Child[str | None] | None = None
        self._fetched: list[Path] = []
        self._has_warned = False

    def catch_up(self, config: Config) -> None:
        """Proves access, brings the run back if the mirror is further on, and keeps the mirror from other launches."""
        if not self._url:
            return
        run, writer = self._run, Writer.this_process()
        check_apart(self._url, run.path)
        before, is_new = set(run.path.iterdir()), not run.exists()
        if is_new:
            (run.path / BEING_SET_UP).touch()  # A folder that is half fetched is still ours.
        try:
            print_findings(self._children.run(CATCH_UP(run, config, writer)))
        except Refusal as refusal:
            if is_new or refusal.findings[0].code not in ("network", "hang"):
                raise
            self._warn(str(refusal))
        finally:
            if run.exists() or set(run.path.iterdir()) - before == {run.path / BEING_SET_UP}:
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
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            raise another_job(str(self._url), refusal) from None
        if self._sender:
            (self._signals / "go").touch()

    def watching(self, on_tick: Callable[[Phase], None]) -> Callable[[Phase], None]:
        """Adds a warning of the sender's first trouble to what the supervisor does as it waits."""

        def tick(phase: Phase) -> None:
            if self._sender and not self._has_warned:
                with suppress(FileNotFoundError):
                    self._warn((self._signals / "problem").read_text(encoding="utf-8"))
            on_tick(phase)

        return tick

    def _warn(self, problem: str) -> None:
        self._has_warned = True
        print_findings([warning("mirror", f"the mirror is falling behind, and the run goes on ({problem})")])

    def finish(self, *, has_trained: bool = False, must_requeue: bool = False) -> None:
        """Waits for the last round, while it gets on. Only a launch with nothing else to do waits however long."""
        if not (sender := self._sender):
            return
        self._sender, has_sent = None, (self._signals / "go").exists()
        seconds = BEFORE_REQUEUE_SECONDS if must_requeue else AFTER_TRAINING_SECONDS if has_trained else DAY
        (self._signals / "done").touch()
        try:
            problem = replace(sender, call=replace(sender.call, task=replace(FOLLOW, seconds=seconds))).result()
        except Refusal as refusal:
            problem = str(refusal)
        finally:
            shutil.rmtree(self._run.path / PINS, ignore_errors=True)
        if has_sent and problem:
            fix = f"the same command, or `{command_line('ftlaunch', 'resume', self._run.path)}`, sends the rest"
            print_findings([warning("mirror", f"{self._url} did not get all of the run ({problem})", fix)])
        elif has_sent:
            say_labelled("mirrored", str(self._url))


def config_from_mirror(run: str, overrides: Sequence[str]) -> Config | None:
    """For `resume`: the stored config, where `run` names a mirror, or a lost folder whose mirror the overrides give."""
    given = dict(map(split_override, overrides)).get("checkpoint.mirror")
    is_mirror = "://" in run or (Path(run).expanduser() / INDEX).exists()
    if not is_mirror and (not given or Path(run).expanduser().joinpath("run.json").exists()):
        return None
    url = checked_location(run if is_mirror else str(given))
    with Children() as children:
        config = load_stored_config(children.run(STORED_CONFIG(url, children.scratch)), overrides)
    folder = config.run.dir if is_mirror else run
    return replace(config, run=replace(config.run, dir=folder), checkpoint=replace(config.checkpoint, mirror=url))
