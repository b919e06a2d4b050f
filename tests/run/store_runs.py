"""`python -m tests.run.store_runs` writes the fixture of a new format, once, for the release that brings it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ftlaunch.run.folder import FORMAT
from tests.driving import FTLAUNCH
from tests.tiny_vision import picture_rows, tiny_vision_model

HOME = Path("/tmp/stored-run")
"""The runs name this folder, and the tests put their own in its place."""
FIRST = Path(__file__).parent / "format_1"
SMALL = ["lora.r=2", "train.max_steps=6", "train.lr=1e-2", "train.precision=fp32", "hardware.device=cpu"]
SMALL += ["checkpoint.every_steps=2", "checkpoint.keep=1", "data.eval_size=2", "train.batch_size=4"]
TEXT = [f"model.name={HOME}/model", f"data.path={HOME}/pairs.jsonl"]
KINDS = {
    "lora": [*TEXT, "lora.dropout=0.2", "train.batch_tokens=100", "train.schedule=cosine", "train.warmup=2"],
    "kto": [*TEXT, "recipe=kto", f"checkpoint.mirror={HOME}/kto/mirror"],
    "sharded": [*TEXT, "strategy=fsdp", "hardware.processes=2", "lora.modules_to_save=[norm]"],
    "images": [f"model.name={HOME}/vision", f"data.path={HOME}/pictures/rows.jsonl"],
    "episodes": [
        *TEXT,
        "recipe=grpo",
        "grpo.rewards=[length]",
        "grpo.max_completion_length=8",
        "grpo.num_generations=2",
    ],
    "searched": [*TEXT, "train.lr=auto"],
    "distilled": [*TEXT, "recipe=distill", f"distill.teacher={HOME}/teacher"],
}


def ftlaunch(*words, expect=0):
    variables = os.environ | {"FTLAUNCH_CACHE": str(HOME / "cache")}
    done = subprocess.run([*FTLAUNCH, *words], cwd=HOME, env=variables, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout


def store_runs():
    shutil.copytree(FIRST / "model", HOME / "model")
    shutil.copy(FIRST / "pairs.jsonl", HOME)
    ftlaunch(*SMALL, *TEXT, "run.dir=teacher-run")
    ftlaunch("export", "teacher-run", "teacher")
    tiny_vision_model(HOME / "vision", "llava")
    (HOME / "pictures").mkdir()
    picture_rows(HOME / "pictures").rename(HOME / "pictures/rows.jsonl")
    for name, words in KINDS.items():
        ftlaunch(*SMALL, *words, f"run.dir={name}/run", "recovery.drill=disk_full@5", expect=1)
        ftlaunch(*SMALL, *words, f"run.dir={name}/calm", "checkpoint.mirror=null")
        shutil.copy(HOME / name / "calm/model/adapter_model.safetensors", HOME / name / "undisturbed.safetensors")
    shutil.move(HOME / "lora/calm", HOME / "finished")
    ftlaunch("eval", "finished", "eval.max_new_tokens=4")
    diverging = ["recipe=sft_full", "train.max_steps=16", "train.schedule=constant", "train.warmup=6", "train.lr=1"]
    ftlaunch(*SMALL, *TEXT, *diverging, "recovery.on_divergence=lower_lr", "run.dir=lowered")
    ftlaunch("run", "run.dir=command", "--", "sh", "-c", "test -e again || { touch again; exit 3; }", expect=1)
    (HOME / "machine.json").write_text(json.dumps(json.loads(ftlaunch("doctor", "--json")), indent=2))


if __name__ == "__main__":
    target = Path(__file__).parent / f"format_{FORMAT}"
    if target.exists() or HOME.exists():
        sys.exit(f"{target} or {HOME} exists. A released fixture is never regenerated.")
    store_runs()
    left_out = shutil.ignore_patterns("cache", "calm", "teacher-run", "*.log", "report.html", ".lock", "README.md")
    shutil.copytree(HOME, target, ignore=left_out)
    shutil.rmtree(HOME)
