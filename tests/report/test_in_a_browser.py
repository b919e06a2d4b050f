"""The report in a real Chromium, which is opened once and never told to reload."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import httpx
import pytest

from ftlaunch.common.system import free_port
from tests.driving import finish, started, wait_for, wait_for_step

FLAGS = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
FLAGS += ["disable-component-update", "host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture
def browser(tmp_path):
    """A client of one WebDriver session."""
    if not (shutil.which("chromedriver") and shutil.which("chromium")):
        pytest.skip("needs chromium and chromedriver")
    port = free_port()
    flags = [*FLAGS, f"user-data-dir={tmp_path / 'profile'}", *["no-sandbox"] * (os.geteuid() == 0)]
    options = {"goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags}}

    def open_session():
        with suppress(httpx.ConnectError):
            url = f"http://127.0.0.1:{port}/session"
            answer = httpx.post(url, json={"capabilities": {"alwaysMatch": options}}, timeout=120)
            return f"{url}/{answer.json()['value']['sessionId']}"

    with subprocess.Popen(["chromedriver", f"--port={port}"]) as driver:
        try:
            session = wait_for(open_session)
            with httpx.Client(base_url=session, timeout=120) as client:
                yield client
            httpx.delete(session, timeout=120)
        finally:
            driver.terminate()


@pytest.mark.release
def test_an_open_page_follows_a_run_through_a_restart_to_its_end(browser, job, tmp_path):
    def shows(words):
        text = browser.post("execute/sync", json={"script": "return document.body.innerText", "args": []})
        return words in str(text.json()["value"]).lower()

    run = tmp_path / "run"
    with started(*job, "train.max_steps=100000", "checkpoint.every_steps=20", f"run.dir={run}") as process:
        pids = wait_for_step(run, 21, process)
        wait_for((run / "report.html").exists, process)
        browser.post("url", json={"url": (run / "report.html").as_uri()})
        wait_for(lambda: shows("running") and shows("there were none"), process)

        os.kill(pids[0], signal.SIGKILL)
        wait_for(lambda: shows("tried again") and shows("running"), process)

        process.send_signal(signal.SIGTERM)
        finish(process, expect=75)
    wait_for(lambda: shows("stopped") and not shows("running"))
