"""The machine is lost, with a real S3 server on loopback as its mirror."""

import os
import shutil
import signal
import socket
import threading
from pathlib import Path

import pytest

from ftlaunch.common.system import kill_tree
from ftlaunch.integrations.mirror.store import PIECE_BYTES, Store, content_of
from tests.driving import assert_same_weights, events, finish, ftlaunch, ftlaunch_json, is_gone, started, wait_for

SECRET = "not-a-real-secret"
GATED = f"trainer={Path(__file__).parent / 'gated.py'}:GatedRecipe"


class S3:
    """moto's server. It can die halfway through an upload; its objects outlive it, as on a server's disk."""

    def __init__(self):
        pytest.importorskip("moto", reason="needs the test-s3 extra")
        from moto.moto_server.werkzeug_app import create_backend_app

        self._app, self.port, self.fatal_path = create_backend_app("s3"), 0, None
        self.client, self.has_died = self._app.test_client(), threading.Event()
        self.client.environ_base["HTTP_AUTHORIZATION"] = "unchecked"
        self.client.put("/bucket")
        self.denied_methods = ()
        self.start()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        from werkzeug.serving import make_server

        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def kill(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request, respond):
        if request["REQUEST_METHOD"] in self.denied_methods:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        if request["REQUEST_METHOD"] == "PUT" and request["PATH_INFO"] == self.fatal_path:
            self.fatal_path = None
            request["wsgi.input"].read(1000)
            self.kill()
            request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            self.has_died.set()
            raise ConnectionError
        return self._app(request, respond)

    def has(self, name):
        return name in self.client.get("/bucket/job/.mirror.json").text


@pytest.fixture
def s3():
    server = S3()
    yield server
    server.kill()


@pytest.mark.release
def test_the_same_command_goes_on_after_the_machine_and_the_store_have_died(job, on_cpu, s3, tmp_path):
    run, cache, gate = tmp_path / "run", tmp_path / "cache", tmp_path / "gate"
    words = [*job, GATED, "checkpoint.every_steps=3", "checkpoint.mirror=s3://bucket/job", f"run.dir={run}"]
    variables = s3.variables | {"FTLAUNCH_CACHE": str(cache), "LAST_STEP_FILE": str(gate)}

    def lose_machine(process):
        kill_tree(process.pid)
        finish(process, expect=-signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, events(run, "attempt")[-1]["pids"])))
        shutil.rmtree(run)
        shutil.rmtree(cache, ignore_errors=True)

    # Step 3 arrives, and the server dies in the middle of step 6.
    gate.write_text("4")
    s3.fatal_path = "/bucket/job/checkpoints/step-000006/rank-00000.safetensors"
    with started(*words, variables=variables) as process:
        wait_for(lambda: s3.has("step-000003"), process)
        gate.write_text("7")
        wait_for(s3.has_died.is_set, process)
        lose_machine(process)

    # The run goes on from step 3, and finishes though the server dies again, for good.
    s3.start()
    gate.write_text("10")
    s3.fatal_path = "/bucket/job/model/adapter_model.safetensors"
    done = ftlaunch(*words, variables=variables)
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 3]
    assert "did not get all of the run" in done.stderr and not s3.has("model/adapter")
    assert_same_weights(run, on_cpu)
    assert "is behind" in events(run, "warning")[-1]["message"] and "is behind" in ftlaunch("status", run).stdout

    s3.start()
    assert "mirrored" in ftlaunch(*words, variables=variables).stdout
    assert ftlaunch_json("status", run)["warnings"] == []
    assert s3.has("model/adapter") and s3.has("step-000010") and "step-000003" not in s3.client.get("/bucket").text
    assert not any(SECRET.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())


@pytest.mark.release
def test_a_name_like_a_glob_and_a_bucket_that_denies_deleting_or_writing(on_cpu, s3, tmp_path):
    run = Path(shutil.copytree(on_cpu, tmp_path / "run"))
    url = "s3://bucket/job[lr=1] é"
    ftlaunch("resume", run, f"checkpoint.mirror='{url}'", "train.max_steps=11", variables=s3.variables)

    s3.denied_methods = ("DELETE",)
    done = ftlaunch("resume", run, "train.max_steps=12", "checkpoint.keep=1", variables=s3.variables)
    assert "mirrored" in done.stdout and "s3:DeleteObject" in done.stderr
    assert "cannot be deleted" in ftlaunch("status", run).stdout
    s3.denied_methods = ()
    ftlaunch("resume", run, variables=s3.variables)
    listing = s3.client.get("/bucket").text
    assert "step-000012/state.json" in listing and "step-000011/state.json" not in listing
    assert ".incoming" not in listing and ftlaunch_json("status", run)["warnings"] == []

    s3.denied_methods = ("PUT", "POST", "DELETE")
    fetched = tmp_path / "fetched"
    done = ftlaunch("resume", url, f"run.dir={fetched}", variables=s3.variables)
    assert "is only read" in done.stderr and ftlaunch_json("status", fetched)["warnings"] == []
    assert_same_weights(fetched, run)
    ftlaunch("resume", fetched, "train.max_steps=13", variables=s3.variables)
    status = ftlaunch_json("status", fetched)
    assert status["step"] == 13 and "is behind" in status["warnings"][-1]["message"]


@pytest.mark.release
def test_a_large_file_goes_in_several_parts_at_once(s3, tmp_path, monkeypatch):
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    (file := tmp_path / "weights").write_bytes(os.urandom(3 * PIECE_BYTES))
    together = threading.Barrier(3, timeout=30)
    answer = s3._app

    def meeting(request, respond):
        if "partNumber" in request["QUERY_STRING"]:
            together.wait()
        return answer(request, respond)

    s3._app = meeting
    store = Store("s3://bucket/parts")
    content = content_of(file)
    store.put("weights", content, file, replaces=False)
    assert store.get("weights", content, tmp_path / "back")
    file.write_bytes(bytes(content.size))
    with pytest.raises(ValueError, match="damaged"):
        store.put("other", content, file, replaces=False)
    assert store.names_in("") == ["weights"]
