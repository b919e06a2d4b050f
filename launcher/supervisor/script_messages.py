"""The supervisor's side of its link to a script's trainers: orders and answers out, and events and checkpoints in."""

import shutil
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ftlaunch.common.serialization import write_json
from ftlaunch.config.schema import Config
from ftlaunch.failures.diagnosis import Diagnosis
from ftlaunch.findings import Finding
from ftlaunch.planning.memory import GIB
from ftlaunch.processes.heartbeat import LAYOUT, Phase
from ftlaunch.run import checkpoints
from ftlaunch.run.clock import Clock
from ftlaunch.run.command import TrainingRecord
from ftlaunch.run.events import Event, EventReader
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.mirror_state import read_mirror_state
from ftlaunch.supervisor.loss_watch import LossWatch
from ftlaunch.supervisor.trainer_process import TrainerProcess
from ftlaunch.supervisor.trainings import TrainingChanged, Trainings

UNDO = "undo that, or choose another run.dir; a split or a shuffle needs a seed to come out the same again"
NEVER_WAIVED = ("allocation",)


def leave_orders(run: RunFolder, config: Config, link: Path, nodes: int) -> None:
    """Fills the folder that links one attempt's trainers to their supervisor."""
    orders = {
        "checkpoints": run.checkpoints.absolute(),
        "every_steps": config.checkpoint.every_steps,
        "loads_only_weights": bool(config.checkpoint.mirror or read_mirror_state(run)),
        "nodes": nodes,
        "heartbeat": LAYOUT.format,
        "phases": {phase.name: phase.value for phase in Phase},
    }
    link.mkdir(parents=True, exist_ok=True)
    write_json(link / "orders.json", orders)


@dataclass(kw_only=True)
class _Running:
    """A training of this attempt."""

    process: TrainerProcess
    generates: bool
    loss_shows_result: bool
    is_restored: bool
    """It had finished in an earlier attempt."""
    has_left: bool = False
    has_stopped: bool = False
    saved_step: int = 0
    micro_batch_size: int = 0
    clock: Clock | None = None


class ScriptMessages:
    """Serves one attempt."""

    def __init__(
        self,
        run: RunFolder,
        config: Config,
        link: Path,
        trainings: Trainings,
        losses: defaultdict[int, LossWatch],
        *,
        is_restart: bool = False,
    ) -> None:
        """`losses` has each training's watch by its number, and lasts through restarts."""
        self._run = run
        self._config = config
        self._link = link
        self._losses = losses
        self._is_restart = is_restart
        self._reader = EventReader(link / "messages.jsonl")
        self._running: dict[int, _Running] = {}
        self.trainings = trainings
        self.latest: int | None = None
        """The number of the training that was last heard of."""
        self.refusal: Diagnosis | None = None
        self.ruin: Diagnosis | None = None
        self.has_lost_a_trainer = False
        """A process died before its training had finished. A shell script may go on regardless."""
        self.is_leaking = False
        self.sources: set[Path] = set()

    @property
    def is_training(self) -> bool:
        return any(not (each.has_left or each.has_stopped) for each in self._running.values())

    @property
    def is_unfinished(self) -> bool:
        """Whether the latest training is under way, or was cut short."""
        return self.latest is not None and not self.trainings.is_finished(self.latest)

    @property
    def has_stopped(self) -> bool:
        return any(each.has_stopped for each in self._running.values()) and not self.is_training

    @property
    def has_trained(self) -> bool:
        return bool(self._running) and all(map(self.trainings.is_finished, self._running))

    @property
    def step(self) -> int:
        """The run's step that is being worked on, or the last one once its training has finished."""
        is_under_way = self.latest and self._running[self.latest].clock and not self.trainings.is_finished(self.latest)
        return self.trainings.step + bool(is_under_way)

    @property
    def micro_batch_size(self) -> int:
        """Of the training that is under way; 0 where there is none, or it cannot be lowered."""
        if not self.latest or self.trainings.is_finished(self.latest):
            return 0
        return self._running[self.latest].micro_batch_size

    def read(self) -> None:
        # Looked at first: a process that ends in order has by then sent its last message.
        gone = [each for each in self._running.values() if each.process.is_gone()]
        for message in self._reader.read():
            self._take(message)
        for training in (each for each in gone if not (each.has_left or each.has_stopped)):
            training.has_left = self.has_lost_a_trainer = True
        for number, training in self._running.items():
            if training.clock and not training.has_left and training.clock.is_due(time.monotonic()):
                (self._link / f"save-{number}-{training.saved_step}").touch()

    def _take(self, message: Event) -> None:
        kind = message["event"]
        if kind == "training":
            self._answer(message, self._admit(message))
        elif kind == "note":
            self._run.log_event("note", message=message["message"])
        elif kind == "exited":
            self._note_exit(message)
        else:
            self._take_from(message.pop("training"), message)

    def _take_from(self, number: int, message: Event) -> None:
        self.latest = number
        training = self._running[number]
        match message["event"]:
            case "begun":
                self._answer(message, self._begin(number, message))
            case "stream_changed":
                self._answer(message, self._take_other_stream(number))
            case "step":
                self._take_step(number, message)
            case "eval":
                step = self.trainings.step - self.trainings.steps.get(number, 0) + message["step"]
                self._run.log_event("eval", step=step, loss=message["loss"])
            case "saved":
                self._seal(number, message)
            case "ended":
                self._answer(message, self._take_end(number, message["weights"]))
            case "stopped":
                training.has_stopped = True
            case "left":
                training.has_left = True
                if self.trainings.is_finished(number) and not training.generates:
                    self._judge(number)

    def _answer(self, message: Event, answer: dict[str, object]) -> None:
        write_json(self._link / message["answer_file"], answer | {"is_refused": not answer})

    def _admit(self, message: Event) -> dict[str, object]:
        """Returns where the training goes on from, or nothing if it is refused."""
        if self.has_lost_a_trainer and self._config.run.checks == "refuse":
            return {}  # It may be about to learn from the lost one's result. The restart comes to it again.
        if self.has_stopped:  # A shell script goes on to its next line.
            return {}
        new = TrainingRecord(identity=message["identity"], output_dir=message["output_dir"])
        self._take_findings([Finding(**each) for each in message["findings"]])
        if self.refusal:
            return {}
        try:
            number = self.trainings.admit(new, is_restart=self._is_restart)
        except TrainingChanged as change:
            return self._refuse(change)
        self.latest = number
        self._running[number] = _Running(
            process=TrainerProcess(message["pid"], self._config),
            generates=message["generates"],
            loss_shows_result=message["loss_shows_result"],
            is_restored=self.trainings.is_finished(number),
        )
        saved = self.trainings.saved.get(number)
        if not saved:
            self._losses[number] = self._losses[number] if self._is_restart else LossWatch()
        if self.trainings.is_finished(number):
            self._run.log_event("note", message=f"training {number} finished earlier, so its result is restored")
        else:
            for note in message["notes"]:
                self._run.log_event("note", message=note)
        return {
            "training": number,
            "checkpoint": checkpoints.folder_of(self._run.checkpoints.absolute(), saved.step) if saved else None,
            "is_finished": self.trainings.is_finished(number),
            "micro_batch_size": self.trainings.record(number).micro_batch_size,
        }

    def _begin(self, number: int, message: Event) -> dict[str, object]:
        record = self.trainings.record(number)
        try:
            self.trainings.begin(number, message["step"], message["total_steps"])
        except TrainingChanged as change:
            return self._refuse(change)
        training = self._running[number]
        training.clock = Clock(time.monotonic())
        training.saved_step = message["step"]
        training.micro_batch_size = message["micro_batch_size"]
        # Smaller micro-batches, or a longer schedule, give other losses.
        are_comparable = self._is_restart and not record.micro_batch_size
        self._losses[number].go_back_to(message["step"], are_comparable=are_comparable)
        return {"training": number}

    def _take_other_stream(self, number: int) -> dict[str, object]:
        """After a crash nobody has changed the stream, so it has no fixed order, and any of its orders will do."""
        change = "the stream gives other rows than before"
        if not self._is_restart:
            return self._refuse(TrainingChanged(change))
        self._warn(Finding("warning", "inexact_resume", change, "give its shuffle a seed"))
        return {"training": number}

    def _take_end(self, number: int, weights: str) -> dict[str, object]:
        """Refuses a restored training whose callbacks end it with other weights than they did before."""
        before = self.trainings.record(number).ended_with
        if not (before and self._running[number].is_restored):
            self.trainings.update(number, ended_with=weights)
        elif weights != before:
            message = f"a callback ends training {number} with other weights than before, from state that is not saved"
            fix = "keep that state in the callback's attributes, or have the script pass over a training that is done"
            self._take_findings([Finding("error", "inexact_resume", message, fix)])
        return {} if self.refusal else {"training": number}

    def _refuse(self, change: TrainingChanged) -> dict[str, object]:
        self.refusal = Diagnosis("run_changed", f"this is not the run that was saved: {change}", fix=UNDO)
        return {}

    def _take_findings(self, findings: list[Finding]) -> None:
        is_strict = self._config.run.checks == "refuse"
        errors = [each for each in findings if each.level == "error" and (is_strict or each.code in NEVER_WAIVED)]
        given = {event["message"] for event in self._run.events("warning")} if self._is_restart else set()
        for each in findings:
            if each not in errors and each.message not in given:
                self._warn(each)
        if errors:
            fix = "; and ".join(each.fix for each in errors)
            if all(each.code not in NEVER_WAIVED for each in errors):
                fix += "; to train all the same, add run.checks=warn"
            self.refusal = Diagnosis(errors[0].code, "; and ".join(each.message for each in errors), fix=fix)

    def _warn(self, finding: Finding, **fields: int) -> None:
        self._run.log_event("warning", code=finding.code, message=finding.message, fix=finding.fix, **fields)

    def _take_step(self, number: int, message: Event) -> None:
        own_step = self.trainings.steps[number] = message["step"]
        training = self._running[number]
        step = self.trainings.step
        used, growth = training.process.watch_memory(message.pop("memory"))
        if growth and not self.is_leaking:  # It saves and stops, and a fresh process goes on.
            self.is_leaking = True
            self._run.log_event("refresh", step=step, cause=growth.cause, message=growth.evidence)
            (self._link / "stop").touch()
        memory_gib = round(used / GIB, 3)
        del message["event"]
        fields = message | {"step": step, "training": number, "own_step": own_step, "memory_gib": memory_gib}
        self._run.log_event("step", **fields)
        if "loss" in message:
            watch = self._losses[number]
            findings = list(watch.compare(own_step, message["loss"]))
            if training.generates:
                watch.remember(own_step, message["loss"])
            else:
                findings += watch.add(own_step, message["loss"])
            for finding in findings:
                self._warn(finding, step=step)

    def _judge(self, number: int) -> None:
        loss_shows_result = self._running[number].loss_shows_result
        for finding in self._losses[number].verdict(self.trainings.steps[number], loss_shows_result=loss_shows_result):
            if finding.level == "error" and self._config.run.checks == "refuse":
                fix = f"{finding.fix}; to accept it all the same, add run.checks=warn"
                self.ruin = Diagnosis(finding.code, finding.message, fix=fix)
            else:
                self._warn(finding, step=self.trainings.step)

    def _seal(self, number: int, message: Event) -> None:
        step = self.trainings.seal(number, message["step"], Path(message["folder"]), is_finished=message["last"])
        shutil.rmtree(message["staging"], ignore_errors=True)
        self._run.log_event("checkpoint", step=step, seconds=message["seconds"])
        checkpoints.prune(self._run.checkpoints, self._config.checkpoint.keep)
        training = self._running[number]
        training.saved_step = message["step"]
        if training.clock:
            training.clock.note_save(time.monotonic() - message["seconds"], time.monotonic())

    def _note_exit(self, message: Event) -> None:
        self.sources.update(map(Path, message["sources"]))
        own = [number for number, each in self._running.items() if each.process.pid == message["pid"]]
        if own and message["has_crashed"] and not self._running[own[-1]].has_stopped:
            self.has_lost_a_trainer = True
