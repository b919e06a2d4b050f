"""One run of someone's command, from its start to its end."""

import codecs
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ftlaunch.common.system import request_stacks
from ftlaunch.common.terminal import one_line
from ftlaunch.failures.diagnosis import Diagnosis, diagnose_exit, diagnose_lines
from ftlaunch.failures.signatures import Weight
from ftlaunch.processes.child import Child
from ftlaunch.processes.heartbeat import Beat, Watchdog, data_sent, read_beat, work_done
from ftlaunch.supervisor.attempt import SUSPENDED_SECONDS, StopRequest, keeps_a_pace

TICK_SECONDS = 0.05
WATCH_SECONDS = 0.5
WORK_PER_BEAT = 10
"""CPU seconds: a launcher that only polls its workers stays under that."""


class CommandAttempt:
    def __init__(self, keeper: Child[int], link: Path, hang_seconds: float | None) -> None:
        self._keeper, self._link, self._hang_seconds = keeper, link, hang_seconds
        self._shown, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")
        self._in_training, self._outside = Watchdog(hang_seconds), Watchdog(hang_seconds)
        self._beats: dict[int, Beat] = {}
        self._signalled = False
        self.step = 0

    def watch(self, stop: StopRequest, on_tick: Callable[[], bool]) -> Diagnosis | None:
        """Returns what ended the command; None if it exited with 0. `on_tick` says whether it is done with."""
        checked = time.monotonic()
        try:
            while self._keeper.poll() is None:
                self._show_output()
                if on_tick() or stop.at_once:
                    return None
                if stop.asked:
                    self._pass_on(stop.signal)
                if (now := time.monotonic()) - checked > SUSPENDED_SECONDS:
                    for watchdog in (self._in_training, self._outside):
                        watchdog.last_beat = watchdog.last_progress = now
                if now - checked > WATCH_SECONDS:
                    checked = now
                    if hang := self._hang(now):
                        return hang
                time.sleep(TICK_SECONDS)
            return self._death()
        finally:
            self._keeper.kill()
            self._read_beats()
            self._show_output()

    def _show_output(self) -> None:
        with suppress(OSError), self._keeper.log.open("rb") as log:
            log.seek(self._shown)
            self._shown += len(news := log.read())
            sys.stdout.write(self._decoder.decode(news))
            sys.stdout.flush()

    def _read_beats(self) -> None:
        """Only a process inside `Trainer.train` has a heartbeat."""
        self._beats = {int(file.name.partition("-")[2]): read_beat(file) for file in sorted(self._link.glob("beat-*"))}
        self.step = max([self.step, *(beat.step for beat in self._beats.values())])

    def _pass_on(self, number: int) -> None:
        self._read_beats()
        (self._link / "stop").touch()
        if not (self._beats or self._signalled):
            with suppress(psutil.Error, OSError):
                for process in psutil.Process(self._keeper.pid).children():
                    os.kill(process.pid, signal.SIGTERM if sys.platform == "win32" else number)
                    self._signalled = True

    def _hang(self, now: float) -> Diagnosis | None:
        self._read_beats()
        beats, work = list(self._beats.values()), work_done(self._keeper.pid, may_spin=False)
        # Without a fixed limit, a command may be quiet for as long as it computes, reads, writes or downloads.
        signs = self._shown + (0 if self._hang_seconds else int((work + 100 * data_sent()) / WORK_PER_BEAT))
        outside = self._outside.is_hung([Beat(signs + sum(beat.count for beat in beats))], 0, now)
        must_beat = all(keeps_a_pace(beat, bool(self._hang_seconds)) for beat in beats)
        inside = self._in_training.is_hung(beats, 0 if must_beat else work, now)
        if not (inside if beats else outside):
            return None
        for pid in self._beats:
            request_stacks(pid, self._link / "stacks")
        time.sleep(0.3)
        silence = now - (self._in_training if beats else self._outside).last_progress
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
