"""The hub's real client, against a server on loopback. It reads its settings at import, so each use is a process."""

import sys
from pathlib import Path

import pytest
from huggingface_hub.utils import httpx
from transformers import AutoTokenizer

from ftlaunch.model import hub_retries
from tests.driving import ftlaunch
from tests.loopback_hub import serving

FETCH = """
from ftlaunch.config.schema import ModelConfig
from ftlaunch.model.files import fetch_weights, locate_model
files = locate_model(ModelConfig(name="us/tiny"))
fetch_weights(files)
print(files.folder)
"""


@pytest.fixture
def hub(tiny, tmp_path):
    with serving(tmp_path) as hub:
        hub.commit("us/tiny", {"LICENSE.txt": b"MIT", **{file.name: file.read_bytes() for file in tiny().iterdir()}})
        yield hub


def fetch(hub, **options):
    return ftlaunch(launcher=[sys.executable, "-c", FETCH], env=hub.environment, **options)


def test_a_busy_hub_is_asked_again(hub):
    hub.busy_for = 3
    assert Path(fetch(hub).stdout.strip()).name == hub.heads["us/tiny"]
    assert "model.safetensors" in hub.downloaded


def test_a_hub_that_stays_busy_is_named(hub):
    hub.busy_for = 1000
    assert "is not on this machine, and the hub keeps answering 429" in fetch(hub, expect=1).stderr


@pytest.mark.release
def test_offline_a_snapshot_may_lack_only_files_that_change_nothing(hub):
    folder, offline = Path(fetch(hub).stdout.strip()), {"HF_HUB_OFFLINE": "1"}
    (folder / "LICENSE.txt").unlink()
    assert Path(fetch(hub, variables=offline).stdout.strip()) == folder
    (folder / "chat_template.jinja").unlink()
    assert "is only partly on this machine" in fetch(hub, variables=offline, expect=1).stderr


def test_the_hubs_own_wait_is_kept_and_a_connection_that_is_cut_is_tried_again(hub, monkeypatch):
    hub.busy_for = 1
    hub.busy_headers = {"RateLimit": '"api";r=0;t=200'}
    hub.hangs_up_for = 1
    pauses = []
    monkeypatch.setattr(hub_retries.time, "sleep", pauses.append)

    def ask():
        return httpx.get(f"{hub.environment['HF_ENDPOINT']}/api/models/us/tiny").raise_for_status().json()

    assert hub_retries.with_retries(ask)["sha"] == hub.heads["us/tiny"]
    assert pauses == [201, 2]


def test_named_chat_templates_are_fetched_and_no_other_folder(hub):
    others = ["onnx/config.json", "a/config.json", "additional/b.jinja", "additional_chat_templates_old/b.jinja"]
    files = hub.commits["us/tiny", hub.heads["us/tiny"]] | dict.fromkeys(others, b"{}")
    hub.commit("us/tiny", files | {"additional_chat_templates/tool_use.jinja": b"with tools"})
    hub.hangs_up_for = 1
    assert AutoTokenizer.from_pretrained(fetch(hub).stdout.strip()).chat_template["tool_use"] == "with tools"
    assert [name for name in hub.downloaded if "/" in name] == ["additional_chat_templates/tool_use.jinja"]
