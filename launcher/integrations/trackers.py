"""Feeds a tracker from `events.jsonl`, in a process of its own: one that is down or slow cannot touch training.

`trackers/NAME.json` holds the tracker's id for the run and the last steps sent, so every launch continues one run.
"""

import dataclasses
import time
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftlaunch.common.secrets import redacted
from ftlaunch.common.serialization import read_json, write_json
from ftlaunch.common.terminal import reason_of
from ftlaunch.config.keys import flatten
from ftlaunch.findings import Finding, error, warning
from ftlaunch.run.events import Event, EventReader, first_voided_step
from ftlaunch.run.folder import RunFolder

FORMAT = 1
PREFIXES = {"step": "train", "eval": "eval"}
RETRY_SECONDS = 5
Cursor = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Sink:
    send: Callable[[int, dict[str, float], float], None]
    """Takes a step, its metrics and their time."""
    close: Callable[[], None]
    withdraw: Callable[[int], None] = lambda _step: None
    """Removes what was sent from a step on. All but TensorBoard show the later value beside the earlier instead."""


def _settings(run: RunFolder) -> dict[str, str]:
    return {key: redacted(str(value)) for key, value in flatten(dataclasses.asdict(run.config())).items()}


def _tensorboard(run: RunFolder, _cursor: Cursor) -> Sink:
    from tensorboard.compat.proto.event_pb2 import Event as Record
    from tensorboard.compat.proto.event_pb2 import SessionLog
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(run.path / "tensorboard"))

    def send(step: int, metrics: dict[str, float], when: float) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step, when)
        writer.flush()

    def withdraw(step: int) -> None:
        restart = Record(session_log=SessionLog(status=SessionLog.START))
        writer.file_writer.add_event(restart, step)  # type: ignore[attr-defined]

    return Sink(send, writer.close, withdraw)


def _wandb(run: RunFolder, cursor: Cursor) -> Sink:
    import wandb

    identity = cursor.setdefault("id", uuid.uuid4().hex[:12])
    project = run.config().track.project
    tracked = wandb.init(
        project=project, name=run.path.name, id=identity, resume="allow", dir=run.path, config=_settings(run)
    )
    tracked.define_metric("*", step_metric="step")
    return Sink(lambda step, metrics, _: tracked.log({"step": step, **metrics}), tracked.finish)


def check_wandb(project: str) -> list[Finding]:
    """Has wandb judge the project's name, and looks for credentials on this machine. It asks no server."""
    import wandb

    try:
        wandb.Settings(project=project)
    except wandb.errors.UsageError as problem:
        fix = "choose another track.project; a team's name goes in WANDB_ENTITY"
        return [error("config", f"wandb refuses track.project: {problem}", fix)]
    if wandb.setup().settings.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
        fix = "run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline; `ftlaunch resume` catches up"
        return [warning("access", "wandb has no login on this machine, so it will get nothing", fix)]
    return []


def _mlflow(run: RunFolder, cursor: Cursor) -> Sink:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient()
    project = run.config().track.project
    if "id" not in cursor:
        known = client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else client.create_experiment(project)
        cursor["id"] = client.create_run(experiment, run_name=run.path.name).info.run_id
        client.log_batch(cursor["id"], params=[Param(key, value[:500]) for key, value in _settings(run).items()])
    client.update_run(cursor["id"], status="RUNNING")

    def send(step: int, metrics: dict[str, float], when: float) -> None:
        client.log_batch(cursor["id"], [Metric(name, value, int(when * 1000), step) for name, value in metrics.items()])

    def close() -> None:
        client.set_terminated(cursor["id"], "FINISHED" if run.is_finished() else "KILLED")

    return Sink(send, close)


def _trackio(run: RunFolder, cursor: Cursor) -> Sink:
    import trackio

    # It knows a run by its name alone, and two folders may have the same.
    name = cursor.setdefault("id", f"{run.path.name}-{uuid.uuid4().hex[:6]}")
    trackio.init(run.config().track.project, name, config=_settings(run), resume="allow", embed=False)
    return Sink(lambda step, metrics, _: trackio.log(metrics, step), trackio.finish)


SINKS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow, "trackio": _trackio}


def follow(run: RunFolder, name: str, done: Path) -> str | None:
    """Sends events until `done` appears. Returns None when everything was sent, and otherwise why not."""
    file = run.path / "trackers" / f"{name}.json"
    file.parent.mkdir(exist_ok=True)
    cursor: Cursor = read_json(file) if file.exists() else {"format": FORMAT}
    reader = EventReader(run.events_file)
    sink = None
    pending: deque[Event] = deque()
    feed = _Feed(cursor, file)
    while True:
        is_last_round = done.exists()
        pending += [event for event in reader.read() if event["event"] in PREFIXES]
        try:
            if sink is None:
                sink = SINKS[name](run, cursor)
                write_json(file, cursor)
            while pending:
                feed.send(sink, pending[0])
                pending.popleft()
            if is_last_round:
                sink.close()
                return None
        except Exception as problem:
            reason = reason_of(problem)
            if is_last_round:
                return reason
            print(reason)
            time.sleep(RETRY_SECONDS)
        time.sleep(0.5)


class _Feed:
    """Decides which events a tracker gets. It is shown all of the run's, from the first, by every launch."""

    def __init__(self, cursor: Cursor, file: Path) -> None:
        self._cursor = cursor
        self._file = file
        self._count = 0
        self._updates: dict[int, tuple[Any, Any]] = {}
        """The loss and the learning rate of each step, when it was last taken."""

    def send(self, sink: Sink, event: Event) -> None:
        """Sends an event, unless an earlier launch has, or it repeats a step with the same outcome."""
        if self._count >= self._cursor.get("events", 0):
            self._send_if_new(sink, event)
        if event["event"] == "step":
            self._updates[event["step"]] = _update_of(event)
        self._count += 1

    def _send_if_new(self, sink: Sink, event: Event) -> None:
        cursor = self._cursor
        kind = event["event"]
        step = event["step"]
        is_repeated = step <= cursor.get(kind, -1)
        first_voided = first_voided_step(event) if is_repeated else None
        if first_voided and self._updates.get(step, _update_of(event)) != _update_of(event):
            sink.withdraw(first_voided)  # The run went back, and takes another course from here.
            cursor["eval"] = min(cursor.get("eval", -1), first_voided - 1)
        elif is_repeated:
            return
        figures = {name: value for name, value in event.items() if name not in ("time", "event", "step")}
        sink.send(step, {f"{PREFIXES[kind]}/{name}": value for name, value in figures.items()}, event["time"])
        cursor[kind] = step
        cursor["events"] = self._count + 1
        write_json(self._file, cursor)


def _update_of(step: Event) -> tuple[Any, Any]:
    return step.get("loss"), step.get("lr")
