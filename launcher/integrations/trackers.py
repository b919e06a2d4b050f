"""Feeds a tracker from `events.jsonl`, in a process of its own: one that is down or slow cannot touch training.

`trackers/NAME.json` holds the tracker's id for the run and the last steps sent, so every launch continues one run.
"""

import dataclasses
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftlaunch.common.secrets import redacted
from ftlaunch.common.serialization import read_json, write_json
from ftlaunch.common.terminal import reason_of
from ftlaunch.config.keys import flatten
from ftlaunch.run.events import Event, EventReader
from ftlaunch.run.folder import RunFolder

FORMAT = 1
PREFIXES = {"step": "train", "eval": "eval"}
RETRY_SECONDS = 5
Cursor = dict[str, Any]
Sink = tuple[Callable[[int, dict[str, float], float], None], Callable[[], None]]
"""`send(step, metrics, time)` and `close()`."""


def _settings(run: RunFolder) -> dict[str, str]:
    return {key: redacted(str(value)) for key, value in flatten(dataclasses.asdict(run.config())).items()}


def _tensorboard(run: RunFolder, _cursor: Cursor) -> Sink:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(run.path / "tensorboard"))

    def send(step: int, metrics: dict[str, float], when: float) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step, when)
        writer.flush()

    return send, writer.close


def _wandb(run: RunFolder, cursor: Cursor) -> Sink:
    import wandb

    identity, project = cursor.setdefault("id", uuid.uuid4().hex[:12]), run.config().track.project
    tracked = wandb.init(
        project=project, name=run.path.name, id=identity, resume="allow", dir=run.path, config=_settings(run)
    )
    tracked.define_metric("*", step_metric="step")
    return lambda step, metrics, _: tracked.log({"step": step, **metrics}), tracked.finish


def lacks_wandb_login() -> bool:
    """Looks for credentials on this machine, and asks no server."""
    import wandb

    return wandb.setup().settings.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False)


def _mlflow(run: RunFolder, cursor: Cursor) -> Sink:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client, project = MlflowClient(), run.config().track.project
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

    return send, close


SINKS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}


def follow(run: RunFolder, name: str, done: Path) -> str | None:
    """Sends events until `done` appears. Returns None when everything was sent, and otherwise why not."""
    file = run.path / "trackers" / f"{name}.json"
    file.parent.mkdir(exist_ok=True)
    cursor: Cursor = read_json(file) if file.exists() else {"format": FORMAT}
    reader, sink = EventReader(run.events_file), None
    pending: list[Event] = []
    while True:
        is_last_round = done.exists()
        pending += [event for event in reader.read() if event["event"] in PREFIXES]
        try:
            if sink is None:
                sink = SINKS[name](run, cursor)
                write_json(file, cursor)
            while pending:
                _send(sink, pending[0], cursor, file)
                del pending[0]
            if is_last_round:
                sink[1]()
                return None
        except Exception as problem:
            reason = reason_of(problem)
            if is_last_round:
                return reason
            print(reason)
            time.sleep(RETRY_SECONDS)
        time.sleep(0.5)


def _send(sink: Sink, event: Event, cursor: Cursor, file: Path) -> None:
    kind, step = event["event"], event["step"]
    if step > cursor.get(kind, -1):  # Steps repeat after a rollback, and a tracker's curve only goes forward.
        figures = {name: value for name, value in event.items() if name not in ("time", "event", "step")}
        sink[0](step, {f"{PREFIXES[kind]}/{name}": value for name, value in figures.items()}, event["time"])
        cursor[kind] = step
        write_json(file, cursor)
