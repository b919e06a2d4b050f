"""One run of someone's command, from its start to its end."""

import codecs
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

import psutil

from ftlaunch.cluster.group import Group
from ftlaunch.common.system import request_stacks
from ftlaunch.common.terminal import one_line
from ftlaunch.failures.diagnosis import Diagnosis, diagnose_exit, diagnose_lines
from ftlaunch.failures.signatures import Weight
from ftlaunch.processes.child import Child
from ftlaunch.processes.heartbeat import Beat, Watchdog, data_sent, read_beat, work_done
from ftlaunch.supervisor.attempt import SUSPENDED_SECONDS, StopRequest, keeps_a_pace

TICK_SECONDS = 0.05
WATCH_SECONDS = 0.5
GRACE_SECONDS = 3.0
WORK_PER_BEAT = 10
"""CPU seconds: a launcher that only polls its workers stays under that."""


class Verdict(Enum):
    RUNNING = auto()
    FAILING = auto()
    """A trainer has died. The command gets a moment to end by itself, and to say why."""
    OVER = auto()


class CommandAttempt:
    def __init__(
        self, keeper: Child[int], link: Path, heartbeats: Path, hang_seconds: float | None, is_shown: bool
    ) -> None:
        self._keeper = keeper
        self._link = link
        self._heartbeats = heartbeats
        self._hang_seconds = hang_seconds
        self._is_shown = is_shown
        self._shown = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._in_training = Watchdog(hang_seconds)
        self._outside = Watchdog(hang_seconds)
        self._beats: dict[int, Beat] = {}
        self.log = keeper.log
        self.was_signalled = False
        self.was_ended = False
        """The supervisor ended the command, for a reason that is not the command's own failure."""

    def watch(self, group: Group, stop: StopRequest, on_tick: Callable[[], Verdict]) -> Diagnosis | None:
        """Returns what ended the command; None if it exited with 0, or `was_ended`. It leaves nothing running."""
        try:
            found = self._wait(group, stop, on_tick)
            if found or self.was_ended:
                group.raise_alarm()
            return found
        finally:
            self._keeper.kill()
            self._show_output()

    def _wait(self, group: Group, stop: StopRequest, on_tick: Callable[[], Verdict]) -> Diagnosis | None:
        checked = time.monotonic()
        while self._keeper.poll() is None:
            self._show_output()
            verdict = on_tick()
            if verdict == Verdict.OVER or stop.at_once:
                self.was_ended = True
                return None
            if verdict == Verdict.FAILING:
                has_exited = self._keeper.wait(GRACE_SECONDS) is not None
                return (self._death() if has_exited else None) or self.lost_process()
            if stop.asked:
                self._pass_on(stop.signal)
            now = time.monotonic()
            if now - checked > SUSPENDED_SECONDS:
                self._in_training.start_over(now)
                self._outside.start_over(now)
            if now - checked > WATCH_SECONDS:
                checked = now
                if group.is_alarmed():  # This node may have the real cause, and be on its way out.
                    self.was_ended = self._keeper.wait(GRACE_SECONDS) is None
                    return None if self.was_ended else self._death()
                if hang := self._hang(group, now):
                    return hang
            time.sleep(TICK_SECONDS)
        return self._death()

    def lost_process(self) -> Diagnosis:
        """Names the death of a trainer whose command has gone on."""
        if self._keeper.met_oom_killer():
            return Diagnosis("host_out_of_memory", "ended by the OOM killer")
        logged = diagnose_lines(self._keeper.output.last_lines())
        return logged or Diagnosis("crash", "a process died in the middle of its training", Weight.VAGUE)

    def _show_output(self) -> None:
        with suppress(OSError), self._keeper.log.open("rb") as log:
            log.seek(self._shown)
            self._shown += len(news := log.read())
            if self._is_shown:
                sys.stdout.write(self._decoder.decode(news))
                sys.stdout.flush()

    def _read_beats(self) -> None:
        """Only a process inside a trainer has a heartbeat."""
        files = {int(file.name.partition("-")[2]): file for file in sorted(self._heartbeats.glob("beat-*"))}
        self._beats = {pid: read_beat(file) for pid, file in files.items()}

    def _pass_on(self, number: int) -> None:
        self._read_beats()
        (self._link / "stop").touch()
        if not (self._beats or self.was_signalled):
            with suppress(psutil.Error, OSError):
                for process in psutil.Process(self._keeper.pid).children():
                    os.kill(process.pid, signal.SIGTERM if sys.platform == "win32" else number)
                    self.was_signalled = True

    def _hang(self, group: Group, now: float) -> Diagnosis | None:
        self._read_beats()
        beats = list(self._beats.values())
        work = work_done(self._keeper.pid, may_spin=False)
        # Without a fixed limit, a command may be quiet for as long as it computes, reads, writes or downloads.
        signs = self._shown + (0 if self._hang_seconds else int((work + 100 * data_sent()) / WORK_PER_BEAT))
        outside = self._outside.is_hung([Beat(signs + sum(beat.count for beat in beats))], 0, now)
        must_beat = all(keeps_a_pace(beat, bool(self._hang_seconds)) for beat in beats)
        inside = self._in_training.is_hung(beats, 0 if must_beat else work, now)
        watchdog = self._in_training if beats else self._outside
        if group.others_progressed(watchdog.last_progress == now):  # A node may wait in silence for the others.
            watchdog.last_progress = now
            return None
        if not (inside if beats else outside):
            return None
        for pid in self._beats:
            request_stacks(pid, self._heartbeats / "stacks")
        time.sleep(0.3)
        silence = now - watchdog.last_progress
        what = "step" if beats else "output" if self._hang_seconds else "output and no work"
        return Diagnosis("hang", f"no {what} for {silence:.0f} s", Weight.VAGUE)

    def _death(self) -> Diagnosis | None:
        if not self._keeper.has_returned():
            return self._keeper.diagnose()
        status = self._keeper.result()
        lines = self._keeper.output.last_lines()
        if status == 0:
            return None
        logged = diagnose_lines(lines)
        is_killed = sys.platform != "win32" and status == -signal.SIGKILL
        if self._keeper.met_oom_killer() and (is_killed or not logged or logged.cause == "crash"):
            return Diagnosis("host_out_of_memory", "ended by the OOM killer")
        if logged and not is_killed:
            return logged
        said = [line for line in lines if line.strip()]
        if said and 0 < status < 128:  # It chose to exit. A shell reports a signal as 128 and more.
            return Diagnosis("unknown", f"exit status {status}, after: {one_line(said[-1], 300)}", Weight.VAGUE)
        return diagnose_exit(status)
