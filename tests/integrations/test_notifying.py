"""Apprise against a webhook on loopback."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ftlaunch.common.system import free_port
from tests.driving import ftlaunch

pytest.importorskip("apprise")
SECRET = "T0k3n-of-my-hook"


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        assert SECRET in self.path
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.messages = []
        server.setting = f"notify.to=[json://127.0.0.1:{server.server_port}/{SECRET}]"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def assert_no_leak(done, folder):
    assert SECRET not in done.stdout + done.stderr
    assert not [file for file in folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pytest.mark.release
def test_trouble_a_failure_and_the_end_are_told_and_the_url_is_stored_nowhere(job, hook, tmp_path):
    words = [*job, "train.max_steps=4", "checkpoint.every_steps=1", f"run.dir={tmp_path / 'mine'}", hook.setting]
    assert_no_leak(ftlaunch(*words, "recovery.drill=crash@2,disk_full@3", expect=1), tmp_path)
    trouble, failure = hook.messages
    assert (trouble["type"], trouble["title"]) == ("warning", "ftlaunch: mine is in trouble, and goes on")
    assert failure["type"] == "failure" and failure["message"].startswith("disk_full in step 3")
    assert "\nfix: " in failure["message"]
    ftlaunch(*words)
    assert hook.messages[-1]["title"].endswith("has finished") and "held-out loss" in hook.messages[-1]["message"]


@pytest.mark.release
def test_a_command_and_a_refusal_are_told_of(hook, tmp_path):
    done = ftlaunch("run", hook.setting, f"run.dir={tmp_path / 'a'}", "--", sys.executable, "-c", "pass")
    assert_no_leak(done, tmp_path)
    ftlaunch("run", hook.setting, f"run.dir={tmp_path / 'a'}", "--", sys.executable, "-c", "1", expect=2)
    assert [each["title"] for each in hook.messages] == ["ftlaunch: a has finished", "ftlaunch: a was refused"]


@pytest.mark.release
def test_a_submitted_script_shows_no_url(job, hook, tmp_path):
    assert_no_leak(ftlaunch("submit", *job, hook.setting, f"run.dir={tmp_path / 'run'}", "--dry-run"), tmp_path)


@pytest.mark.parametrize(
    ("url", "status", "said"),
    [(f"json://127.0.0.1:{free_port()}/{SECRET}", 0, "could not be sent"), (f"nothing://{SECRET}", 2, "entry 1")],
    ids=["dead", "unknown"],
)
@pytest.mark.release
def test_a_dead_service_is_a_warning_and_a_wrong_url_is_refused(tmp_path, url, status, said):
    words = [f"notify.to={url}", f"run.dir={tmp_path / 'run'}", "--", sys.executable, "-c", "pass"]
    done = ftlaunch("run", *words, expect=status)
    assert said in done.stderr
    assert_no_leak(done, tmp_path)
