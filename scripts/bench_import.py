"""`ftlaunch import` against the peers themselves, and against folders of their configs."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from measuring import ROOT
from peers.environments import python_of
from peers.jobs import HERE, NO_TELEMETRY

from ftlaunch.config.importing import import_config
from ftlaunch.findings import Refusal

sys.path.append(str(ROOT))
CASES = import_module("tests.config.peer_jobs")
TEST_MODELS = ("byte_level", "sentencepiece")
Lines = dict[str, list[str]]


@contextlib.contextmanager
def copy_of_cases(model: str | None) -> Iterator[Path]:
    """Works in a copy of the cases whose models have weights. A hub's `model` takes the place of `byte_level`."""
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(CASES.FOLDER, scratch, dirs_exist_ok=True)
        for name in TEST_MODELS:
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).save_pretrained("weights")
            shutil.move("weights/model.safetensors", name)
        if model:
            shutil.rmtree(TEST_MODELS[0])
            snapshot_download(model, local_dir=TEST_MODELS[0], allow_patterns=["*.json", "model.safetensors"])
        yield Path(scratch)


def their_examples(tool: str, jobs: dict[str, Any]) -> dict[str, Lines]:
    files = [Path(f"{tool}-{number}.yaml") for number in range(len(jobs))]
    for file, job in zip(files, jobs.values(), strict=True):
        file.write_text(yaml.safe_dump(job))
    command = [python_of(tool.replace("-", "")), str(HERE / "prepared_rows.py"), tool, "out.json", *map(str, files)]
    done = subprocess.run(command, env=os.environ | NO_TELEMETRY, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    results = json.loads(Path("out.json").read_text())
    return {
        name: {split: sorted(map(CASES.as_line, examples)) for split, examples in result.items()}
        for name, result in zip(jobs, results, strict=True)
    }


def record(tools: list[str]) -> None:
    for tool in tools:
        with copy_of_cases(None):
            examples = their_examples(tool, CASES.JOBS[tool])
        (CASES.FOLDER / "recorded" / f"{tool}.json").write_text(json.dumps(examples, indent=1) + "\n")


def compare(tools: list[str], model: str) -> None:
    for tool in tools:
        jobs = {name: job for name, job in CASES.JOBS[tool].items() if TEST_MODELS[0] in job.values()}
        with copy_of_cases(model) as scratch:
            theirs = their_examples(tool, jobs)
            others = [name for name in jobs if _our_examples(jobs[name], scratch) != CASES.teaching(theirs[name])]
        print(
            f"{tool}: {len(jobs) - len(others)} of {len(jobs)} jobs have the same tokens and labels", *others, sep="; "
        )


def _our_examples(job: dict[str, Any], scratch: Path) -> Any:
    try:
        return CASES.our_examples(CASES.imported_config(job, scratch))
    except Refusal as refusal:
        return refusal


def count(files: list[Path]) -> None:
    obstacles = Counter[str]()
    for file in files:
        if unsupported := import_config(file).unsupported:
            obstacles[unsupported[0]] += 1
            print(f"{file}: {', '.join(unsupported)}")
    print(f"{len(files) - obstacles.total()} of {len(files)} import. What stops the others first: {dict(obstacles)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record", help="store the peers' examples of the tests' jobs")
    comparing = commands.add_parser("compare", help="compare those jobs' examples, with a real model's tokenizer")
    comparing.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for each in (recording, comparing):
        each.add_argument("--tools", nargs="+", choices=CASES.JOBS, default=list(CASES.JOBS))
    commands.add_parser("count", help="count the configs that import").add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()
    if options.command == "record":
        record(options.tools)
    elif options.command == "compare":
        compare(options.tools, options.model)
    else:
        count(options.files)
