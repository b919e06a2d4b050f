"""The faults of RL, applied to ftlaunch and to a trl script. Prints the second table in docs/gauntlet.md."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
from measuring import FTLAUNCH, ROOT, events
from peers.rl_code import AT_STEP, Desk
from safetensors.numpy import load_file
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen3_chat_template

from ftlaunch.common.system import free_port, kill_tree

STEPS = 8
OUTAGE_SECONDS = 60
SILENCE_SECONDS = 100
CODE = ROOT / "scripts/peers/rl_code.py"
STAND_IN = shlex.join([sys.executable, str(ROOT / "tests/generation/vllm_stand_in.py")])
TOOLS = ("ftlaunch", "trl")
GOOD = ("same weights", "each step learned once")


class Judge(BaseHTTPRequestHandler):
    """Gives each text a number of its own, or 503 while its server `is_down`."""

    def do_POST(self) -> None:
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(503 if getattr(self.server, "is_down", False) else 200)
        self.end_headers()
        self.wfile.write(json.dumps([zlib.crc32(text.encode()) % 100 / 100 for text in texts]).encode())

    def log_message(self, *_: object) -> None:
        pass


class Trial:
    """One tool's run, with a judge of its own."""

    def __init__(self, tool: str, folder: Path, job: Path) -> None:
        self.tool = tool
        self.folder = folder
        self.out = folder / "out"
        self._job = job
        folder.mkdir()
        self.judge = ThreadingHTTPServer(("127.0.0.1", 0), Judge)
        threading.Thread(target=self.judge.serve_forever, daemon=True).start()
        (folder / "judge").write_text(f"http://127.0.0.1:{self.judge.server_port}")
        (folder / "scored.jsonl").touch()

    def start(self, *settings: str) -> None:
        model = self._job / "taught/model"
        rows = self._job / "prompts.jsonl"
        if self.tool == "ftlaunch":
            words = [f"model.name={model}", f"data.path={rows}", "data.eval_size=0", f"run.dir={self.out}"]
            words += ["recipe=grpo", f"grpo.environment={CODE}:Desk", f"grpo.rewards=[{CODE}:judged]", "train.lr=3e-3"]
            words += ["grpo.num_generations=4", "train.batch_size=4", "grpo.max_completion_length=200"]
            words += [f"train.max_steps={STEPS}", "checkpoint.every_steps=3", "train.precision=fp32", *settings]
            command = [*FTLAUNCH, *words, "hardware.device=cpu", "hardware.threads=1"]
        else:
            torchrun = ["-m", "torch.distributed.run", "--max-restarts=2", "--rdzv-backend=c10d"]
            torchrun += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
            script = [ROOT / "scripts/peers/trl_agent.py", model, rows, self.out, STEPS]
            command = [sys.executable, *torchrun, *map(str, script)]
        variables = {"GAUNTLET": str(self.folder), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        with (self.folder / "log").open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | variables)

    def scored(self) -> list[tuple[int, list[float]]]:
        return [tuple(json.loads(line)) for line in (self.folder / "scored.jsonl").read_text().split("\n")[:-1]]

    def reach(self, step: int) -> None:
        while step not in dict(self.scored()):
            if self.process.poll() is not None:
                raise RuntimeError((self.folder / "log").read_text())
            time.sleep(0.01)

    def worker(self) -> psutil.Process:
        if self.tool == "ftlaunch":
            return psutil.Process(events(self.out, "attempt")[-1]["pids"][0])
        return self.process.children()[0]

    def wait(self) -> int | None:
        """Returns the exit status, or None once nothing has been scored or printed for long."""
        files = [self.folder / "scored.jsonl", self.folder / "log"]
        while self.process.poll() is None:
            if time.time() - max(file.stat().st_mtime for file in files) > SILENCE_SECONDS:
                return None
            time.sleep(0.1)
        return int(self.process.returncode)

    def close(self) -> None:
        if self.process.poll() is None:
            kill_tree(self.process.pid)
        self.judge.shutdown()


def outage(trial: Trial) -> None:
    trial.start()
    trial.reach(AT_STEP)
    vars(trial.judge)["is_down"] = True
    threading.Timer(OUTAGE_SECONDS, vars(trial.judge).pop, ["is_down"]).start()


def hanging_tool(trial: Trial) -> None:
    trial.start()
    trial.reach(AT_STEP)
    (trial.folder / "hang").touch()


def deadly_reward(trial: Trial) -> None:
    (trial.folder / "death").touch()
    trial.start()


def killed_engine(trial: Trial) -> None:
    trial.start(f"generation.vllm_command={json.dumps(os.environ.get('VLLM_COMMAND', STAND_IN))}")
    trial.reach(AT_STEP)
    next(each for each in trial.process.children(recursive=True) if "serve" in each.cmdline()).kill()


def killed_among_dice(trial: Trial) -> None:
    (trial.folder / "random").touch()
    trial.start()
    trial.reach(AT_STEP + 2)
    trial.worker().kill()


FAULTS: dict[str, Callable[[Trial], None]] = {
    "the judge is down for a minute": outage,
    "a tool never returns, once": hanging_tool,
    "a reward kills its process, once": deadly_reward,
    "the engine is killed": killed_engine,
    "the worker is killed, in an environment that answers at random": killed_among_dice,
}


def outcome(trial: Trial, calm: Trial, fault: Callable[[Trial], None]) -> str:
    fault(trial)
    status = trial.wait()
    if status != 0:
        return "hang" if status is None else "crash"
    learned: dict[int, list[float]] = {}
    scored = [each for each in trial.scored() if each[0] > 1]  # Rewards are also tried before the first step.
    for (step, rewards), (following, _) in zip(scored, [*scored[1:], (STEPS + 1, [])], strict=True):
        if learned.get(step, rewards) != rewards:
            return "a step is learned in two ways"
        if following > step:
            learned[step] = rewards
    if fault in (killed_engine, killed_among_dice):  # No undisturbed run has these samples.
        return "each step learned once"
    found, expected = (load_file(each.out / "model/adapter_model.safetensors") for each in (trial, calm))
    return "same weights" if all(np.array_equal(found[name], expected[name]) for name in expected) else "other weights"


def prepare(folder: Path) -> None:
    """Writes the prompts, and teaches a tiny model to call the tool."""
    script = "import pathlib, sys; from tests.tiny import tiny_model; tiny_model(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script, folder / "tiny"], cwd=ROOT, check=True, capture_output=True)
    (folder / "tiny/chat_template.jinja").write_text(qwen3_chat_template)
    with (folder / "prompts.jsonl").open("w") as prompts, (folder / "chats.jsonl").open("w") as chats:
        for order in range(24):
            question = {"role": "user", "content": f"Where is order {order}?"}
            call = {"type": "function", "function": {"name": "look_up", "arguments": {"order": order % 3}}}
            messages = [question, {"role": "assistant", "content": "", "tool_calls": [call]}]
            messages += [{"role": "tool", "content": "shelf 1"}, {"role": "assistant", "content": f"On {order % 5}."}]
            print(json.dumps({"prompt": [question]}), file=prompts)
            print(json.dumps({"messages": messages, "tools": [get_json_schema(Desk().look_up)]}), file=chats)
    words = [f"model.name={folder / 'tiny'}", f"data.path={folder / 'chats.jsonl'}", "recipe=sft_full", "train.lr=0.01"]
    words += [
        "train.max_steps=200",
        "train.batch_size=2",
        "data.eval_size=0",
        "hardware.device=cpu",
        "hardware.threads=1",
    ]
    subprocess.run([*FTLAUNCH, *words, f"run.dir={folder / 'taught'}"], check=True, capture_output=True)


def main(folder: Path, tools: list[str]) -> int:
    prepare(folder)
    calm = {tool: Trial(tool, folder / f"calm-{tool}", folder) for tool in tools}
    for trial in calm.values():
        with closing(trial):
            trial.start()
            if trial.wait() != 0:
                raise RuntimeError((trial.folder / "log").read_text())
    print(f"| Fault | {' | '.join(tools)} |\n" + "|---" * (len(tools) + 1) + "|", flush=True)
    lost = 0
    for name, fault in FAULTS.items():
        cells = dict.fromkeys(tools, "not run")
        for tool in (each for each in tools if each == "ftlaunch" or fault is not killed_engine):
            with closing(Trial(tool, folder / f"{fault.__name__}-{tool}", folder)) as trial:
                cells[tool] = outcome(trial, calm[tool], fault)
        print(f"| {name} | {' | '.join(cells.values())} |", flush=True)
        lost += cells.get("ftlaunch", GOOD[0]) not in GOOD
    return lost


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--keep", type=Path, help="an empty folder to keep the runs in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(arguments.keep or Path(scratch), arguments.tools))
