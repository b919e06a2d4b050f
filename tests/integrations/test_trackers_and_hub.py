import base64
import json
import os
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ftlaunch.config.compose import load_config
from ftlaunch.integrations.tasks import check_integrations
from ftlaunch.integrations.trackers import follow
from ftlaunch.processes.children import Children
from ftlaunch.run.folder import RunFolder
from tests.driving import events, ftlaunch, losses

TOKEN = "hf_" + "s3cret" * 5


class LoopbackHub(BaseHTTPRequestHandler):
    """A stand-in for the hub's repository and commit endpoints. The real client talks to it."""

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.answer({"error": f"bad credentials: {self.headers.get('Authorization')}"}, 401)
        elif self.path == "/api/repos/create":
            hub.created.append(json.loads(body))
            self.answer({"url": f"{hub.url}/me/tuned"})
        elif "/preupload/" in self.path:
            self.answer(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in json.loads(body)["files"]
                    ]
                }
            )
        elif "/commit/" in self.path and hub.failures_left:
            hub.failures_left -= 1
            self.answer({"error": "try later"}, 500)
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self.answer({"commitUrl": f"{hub.url}/me/tuned/commit/{'0' * 40}", "commitOid": "0" * 40})
        elif "/tree/" in self.path:
            self.answer([{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in hub.files])
        else:
            self.answer({"id": "me/tuned", "private": True, "sha": "1" * 40})

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), LoopbackHub) as server:
        server.url, server.created, server.files, server.failures_left = (
            f"http://127.0.0.1:{server.server_port}",
            [],
            {},
            2,
        )
        server.environment = os.environ | {
            "HF_ENDPOINT": server.url,
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.release
def test_the_upload_is_private_retried_replaces_the_older_model_and_leaks_no_token(job, hub, tmp_path):
    users_files = {"LICENSE": b"mine", "models/other.safetensors": b"mine"}
    older = ["config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
    older += ["last-stage/adapter_config.json", "tokenizer.model", "rope_scaling.json"]
    hub.files = users_files | dict.fromkeys(older, b"old")
    run = tmp_path / "run"
    done = ftlaunch(*job, "hub.repo=me/tuned", f"run.dir={run}", env=hub.environment)
    assert hub.failures_left == 0
    assert hub.files == users_files | {file.name: file.read_bytes() for file in (run / "model").iterdir()}
    assert all(request.get("private") or request.get("visibility") == "private" for request in hub.created)
    assert len(events(run, "upload")) == 1
    assert not any(TOKEN.encode() in file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert TOKEN not in done.stdout + done.stderr


@pytest.mark.release
def test_access_is_checked_before_training(job, hub, tmp_path):
    done = ftlaunch(
        *job,
        "hub.repo=me/tuned",
        f"run.dir={tmp_path / 'run'}",
        env=hub.environment | {"HF_TOKEN": TOKEN + "x"},
        expect=2,
    )
    assert "may not write to me/tuned" in done.stderr
    assert TOKEN not in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.release
def test_trackers_get_one_continuous_run_through_restarts_and_an_outage(job, tmp_path):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, store = tmp_path / "run", f"sqlite:///{tmp_path}/mlflow.db"
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    words = [
        *job,
        "track.to=[tensorboard,wandb,mlflow]",
        "checkpoint.every_steps=3",
        "recovery.drill=cuda_fault@5,precision@9",
        f"run.dir={run}",
    ]
    ftlaunch(*words, variables=offline | {"MLFLOW_TRACKING_URI": store}, cwd=tmp_path, expect=1)
    down = {"MLFLOW_TRACKING_URI": "http://127.0.0.1:9", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    assert "mlflow did not get all" in ftlaunch(*words, variables=offline | down, cwd=tmp_path).stderr
    ftlaunch("resume", run, variables=offline | {"MLFLOW_TRACKING_URI": store}, cwd=tmp_path)

    expected = list(enumerate(map(pytest.approx, losses(run)), 1))
    assert [
        (each.step, each.value) for each in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    ] == expected
    client = MlflowClient(store)
    (tracked,) = client.search_runs([client.get_experiment_by_name("ftlaunch").experiment_id])
    assert [
        (each.step, each.value) for each in client.get_metric_history(tracked.info.run_id, "train/loss")
    ] == expected
    parts = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({part.name for part in parts}) == 1
    assert sum(b"train/loss" in part.read_bytes() for part in parts) == 2


@pytest.mark.parametrize(
    ("variables", "is_lacking"), [({}, True), ({"WANDB_API_KEY": "0" * 40}, False), ({"WANDB_MODE": "offline"}, False)]
)
@pytest.mark.release(but_first=1)
def test_a_missing_wandb_login_is_said_before_training(tmp_path, monkeypatch, variables, is_lacking):
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    alone = {"HOME": str(tmp_path), "WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_ERROR_REPORTING": "false"}
    for name, value in (alone | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    with Children() as children:
        findings = check_integrations(children, load_config(["track.to=[wandb]"]))
    assert [(each.level, "no login" in each.message) for each in findings] == [("warning", True)] * is_lacking


def test_a_project_that_wandb_would_refuse_is_refused_before_training(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with Children() as children:
        (finding,) = check_integrations(children, load_config(["track.to=[wandb]", "track.project=team/x"]))
    assert finding.level == "error" and "team/x" in finding.message and "WANDB_ENTITY" in finding.fix


def test_after_a_rollback_to_a_lower_rate_a_tracker_shows_the_steps_that_count(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    history = (Path(__file__).parent.parent / "run/format_2/lowered/events.jsonl").read_text().splitlines(keepends=True)
    run = RunFolder(tmp_path)
    for lines in (10, 15, len(history), len(history)):  # Four launches; the second ends inside the repeated steps.
        run.events_file.write_text("".join(history[:lines]))
        assert follow(run, "tensorboard", done=tmp_path) is None
    steps = [event["step"] for event in events(tmp_path, "step")]
    assert len(steps) > len(set(steps))
    shown = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(each.step, each.value) for each in shown] == list(enumerate(map(pytest.approx, losses(tmp_path)), 1))


@pytest.mark.release
def test_trackio_gets_one_run_from_two_launches(job, tmp_path):
    pytest.importorskip("trackio")
    env = os.environ | {"TRACKIO_DIR": str(tmp_path / "trackio")}  # It is read at the import.
    ftlaunch(*job, "train.max_steps=2", "track.to=trackio", f"run.dir={tmp_path / 'run'}", env=env)
    ftlaunch("resume", tmp_path / "run", "train.max_steps=4", env=env)
    with closing(sqlite3.connect(tmp_path / "trackio/ftlaunch.db")) as database:
        rows = database.execute("SELECT run_name, metrics FROM metrics ORDER BY step").fetchall()
    logged = [json.loads(metrics).get("train/loss") for _, metrics in rows]
    assert len({name for name, _ in rows}) == 1 and list(filter(None, logged)) == losses(tmp_path / "run")
