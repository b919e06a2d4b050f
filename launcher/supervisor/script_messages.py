"""The supervisor's side of its link to the callback in a script: orders out, and events and checkpoints in."""

import math
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ftlaunch.common.serialization import write_json
from ftlaunch.common.system import rename
from ftlaunch.config.schema import Config
from ftlaunch.failures.diagnosis import Diagnosis
from ftlaunch.hardware.growth import GrowthWatch, creeping, host_limit
from ftlaunch.planning.memory import GIB
from ftlaunch.processes.heartbeat import LAYOUT, Phase
from ftlaunch.run import checkpoints
from ftlaunch.run.clock import Clock
from ftlaunch.run.events import Event, EventReader
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.learning import LossRange, mean_of

ROUNDING = 0.01


def leave_orders(run: RunFolder, config: Config, scratch: Path, from_step: int, micro_batch_size: int) -> Path:
    """Makes the folder that links one attempt's callback to its supervisor."""
    link, folder = Path(tempfile.mkdtemp(dir=scratch)), run.checkpoints.absolute()
    orders = {
        "checkpoints": folder,
        "checkpoint": checkpoints.folder_of(folder, from_step) if from_step else None,
        "every_steps": config.checkpoint.every_steps,
        "identity": run.command_record().identity if from_step else {},
        "micro_batch_size": micro_batch_size,
        "refuses": config.run.checks == "refuse",
        "heartbeat": LAYOUT.format,
        "phases": {phase.name: phase.value for phase in Phase},
    }
    write_json(link / "orders.json", orders)
    return link


class ScriptMessages:
    def __init__(self, run: RunFolder, config: Config, link: Path, from_step: int, losses: dict[int, float]) -> None:
        """`losses` holds those of earlier attempts, by step."""
        self._run, self._config, self._link, self._losses = run, config, link, losses
        self._reader, self._saved_step = EventReader(link / "messages.jsonl"), from_step
        self._clock: Clock | None = None
        self._range: LossRange | None = LossRange()
        self._host, self._device = GrowthWatch(), GrowthWatch()
        self.micro_batch_size = 0
        self.refusal: Diagnosis | None = None
        self.has_stopped = self.has_trained = self.is_leaking = False

    def read(self) -> None:
        for message in self._reader.read():
            self._take(message)
        if self._clock and self._clock.is_due(time.monotonic()):
            (self._link / f"save-{self._saved_step}").touch()

    def _take(self, message: Event) -> None:
        run, kind = self._run, message["event"]
        if kind == "findings":
            self._take_findings(message["findings"])
        elif kind == "attached":
            self.micro_batch_size = message["micro_batch_size"]
            self._range = None if message["generates"] else self._range
            run.write_command_record(replace(run.command_record(), can_resume=True, identity=message["identity"]))
        elif kind == "begun":
            self._clock, self._saved_step = Clock(time.monotonic()), message["step"]
            run.write_command_record(replace(run.command_record(), total_steps=message["total_steps"]))
        elif kind == "step":
            memory_gib = round(self._watch_memory(message["step"], message.pop("memory")) / GIB, 3)
            self._log(message | {"memory_gib": memory_gib})
            if "loss" in message:
                self._watch_loss(message["step"], message["loss"])
        elif kind == "saved":
            self._seal(message["step"], Path(message["folder"]), message["seconds"])
        elif kind in ("eval", "note"):
            self._log(message)
        self.has_stopped |= kind == "stopped"
        self.has_trained |= kind == "trained"

    def _log(self, message: Event) -> None:
        self._run.log_event(message["event"], **{name: value for name, value in message.items() if name != "event"})

    def _take_findings(self, findings: list[dict[str, str]]) -> None:
        for each in findings:
            if each["level"] == "warning":
                self._run.log_event("warning", code=each["code"], message=each["message"], fix=each["fix"])
        if errors := [each for each in findings if each["level"] == "error"]:
            messages, fixes = ("; and ".join(each[part] for each in errors) for part in ("message", "fix"))
            can_waive = all(each["code"] != "run_changed" for each in errors)
            fixes += "; to train all the same, add run.checks=warn" * can_waive
            self.refusal = Diagnosis(errors[0]["code"], messages, fix=fixes)

    def _seal(self, step: int, written: Path, seconds: float) -> None:
        root = self._run.checkpoints
        staging = rename(written, checkpoints.staging_dir(root, step))
        written.parent.rmdir()
        files = [file for file in staging.rglob("*") if file.is_file()]
        sealed = {file.relative_to(staging).as_posix(): checkpoints.seal(file)[file.name] for file in files}
        checkpoints.commit(root, step, {"step": step}, sealed)
        self._run.log_event("checkpoint", step=step, seconds=seconds)
        checkpoints.prune(root, self._config.checkpoint.keep)
        self._saved_step = step
        if self._clock:
            self._clock.note_save(time.monotonic() - seconds, time.monotonic())

    def _watch_loss(self, step: int, loss: float) -> None:
        """Only warns: nothing here can prove a divergence on the model, and a healthy script must not be stopped."""
        if (before := self._losses.get(step)) is not None and not math.isclose(before, loss, rel_tol=ROUNDING):
            message = f"the script does not resume exactly: step {step} had a loss of {before:.4g}, and now {loss:.4g}"
            fix = "look for random draws in its data set or collator, and for state outside the Trainer"
            self._run.log_event("warning", code="inexact_resume", message=message, fix=fix, step=step)
            self._losses.clear()
        self._losses[step] = loss
        if not (losses := self._range):
            return
        losses.add(step, loss)
        if losses.has_left():
            message = (
                f"the loss left its range in step {losses.trouble[0][0]}: it was about {mean_of(losses.best):.3g}, "
                f"and is now {mean_of(losses.trouble):.3g}"
            )
            fix = "stop the run, and start a new one with a quarter of the learning rate"
            self._run.log_event("warning", code="diverged", message=message, fix=fix, step=step)
            losses.widen()

    def _watch_memory(self, step: int, memory: dict[str, int]) -> int:
        """Returns the bytes in use. When they are about to hit their limit, it asks the script to save and stop."""
        used, growth = 0, None
        with suppress(psutil.Error):
            used = psutil.Process(memory["pid"]).memory_info().rss
        if self._host.will_hit(used, limit := host_limit(self._config, used, neighbours=1)):
            growth = "host_out_of_memory", creeping("host", used, limit)
        if "held" in memory:
            used = memory["peak"]
            if self._device.will_hit(memory["held"], memory["limit"] - (used - memory["held"])):
                growth = "out_of_memory", creeping("device", used, memory["limit"])
        if growth and not self.is_leaking:
            self.is_leaking = True
            self._run.log_event("refresh", step=step, cause=growth[0], message=growth[1])
            (self._link / "stop").touch()
        return used
