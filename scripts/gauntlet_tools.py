"""The tools that run the gauntlet, each set up as a careful user would, and one trial of one of them."""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from measuring import FTLAUNCH, ROOT
from peers.environments import python_of
from peers.jobs import NO_TELEMETRY, PEERS, Job, Tuning

from ftlaunch.common.system import free_port

STEPS = 14
BATCH = 4
SAVE_EVERY = 3
SILENCE_SECONDS = 60


@dataclass(frozen=True)
class Settings:
    model: Path
    data: Path
    lr: float = 3e-3
    micro_batch: int = BATCH
    max_length: int = 256
    typo: bool = False
    new_token: str | None = None
    mirror: Path | None = None


def ftlaunch(settings: Settings, out: Path) -> list[str]:
    values = {
        "model.name": settings.model,
        "data.path": settings.data,
        "data.eval_size": 0,
        "data.max_length": settings.max_length,
        "train.max_steps": STEPS,
        "train.batch_size": BATCH,
        "train.micro_batch_size": settings.micro_batch,
        "train.lrr" if settings.typo else "train.lr": settings.lr,
        "checkpoint.every_steps": SAVE_EVERY,
        "checkpoint.mirror": settings.mirror or "null",
        "train.precision": "fp32",
        "hardware.device": "cpu",
        "tokenizer.add_tokens": settings.new_token or "[]",
        "run.dir": out,
    }
    return [*FTLAUNCH, *(f"{key}={value}" for key, value in values.items())]


def peer_job(settings: Settings, out: Path, save_every: int | None) -> Job:
    scratch = out.parent.parent / "scratch"  # Beside the disk that a fault may take away.
    scratch.mkdir(exist_ok=True)
    return Job(
        model=str(settings.model),
        data=settings.data,
        out=out,
        scratch=scratch,
        steps=STEPS,
        batch=BATCH,
        lr=settings.lr,
        on_cpu=True,
        tuning=Tuning(micro_batch=settings.micro_batch),
        tokenized=False,
        max_length=settings.max_length,
        save_every=save_every,
        lr_key="learning_rat" if settings.typo else "learning_rate",
    )


def under_ftlaunch_run(settings: Settings, out: Path) -> list[str]:
    """trl's script, with none of its settings for saving and resuming."""
    own = [f"run.dir={out / 'supervision'}", f"checkpoint.every_steps={SAVE_EVERY}", "hardware.device=cpu"]
    own.append(f"checkpoint.mirror={settings.mirror or 'null'}")
    return [*FTLAUNCH, "run", *own, "--", python_of("trl"), *PEERS["trl"](peer_job(settings, out, None))]


def under_torchrun(peer: str, settings: Settings, out: Path) -> list[str]:
    program = PEERS[peer](peer_job(settings, out, SAVE_EVERY))
    if peer == "llamafactory":  # This is what its own command hands to torchrun.
        program = ["-m", "llamafactory.launcher", program[-1]]
    return [
        python_of(peer),
        "-m",
        "torch.distributed.run",
        "--max-restarts=2",
        f"--master-port={free_port()}",
        *program,
    ]


TOOLS: dict[str, Callable[[Settings, Path], list[str]]] = {
    "ftlaunch": ftlaunch,
    "trl under ftlaunch run": under_ftlaunch_run,
    "trl": partial(under_torchrun, "trl"),
    "LLaMA-Factory": partial(under_torchrun, "llamafactory"),
}


class Hang(Exception):
    pass


@dataclass
class Trial:
    tool: str
    folder: Path
    settings: Settings
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)
    undisturbed: "Trial | None" = None
    """What to compare with, where that is not the usual run."""

    @property
    def out(self) -> Path:
        return self.folder / "disk" / "run"

    @property
    def output(self) -> str:
        """Of the last launch."""
        return (self.folder / f"output-{len(self.processes)}").read_text(errors="replace")

    def start(self, **changes: Any) -> subprocess.Popen[bytes]:
        self.out.parent.mkdir(parents=True, exist_ok=True)
        command = TOOLS[self.tool](replace(self.settings, **changes), self.out)
        injected = {"GAUNTLET": str(self.folder), "PYTHONPATH": str(ROOT / "scripts" / "injected")}
        injected["FTLAUNCH_CACHE"] = str(self.folder / "cache")
        with (self.folder / f"output-{len(self.processes) + 1}").open("w") as log:
            environment = os.environ | NO_TELEMETRY | injected | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
            self.processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
        return self.processes[-1]

    def steps(self) -> list[int]:
        """The process that made each optimizer step so far."""
        file = self.folder / "steps"
        return [int(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def worker_at(self, step: int, **changes: Any) -> psutil.Process:
        process = self.start(**changes)
        while len(self.steps()) < step:
            if process.poll() is not None:
                raise RuntimeError(f"{self.tool} ended before its fault:\n{self.output}")
            time.sleep(0.01)
        return psutil.Process(self.steps()[-1])

    def inject(self, fault: str) -> None:
        (self.folder / "pending").write_text(fault)
        (self.folder / "pending").rename(self.folder / "fault")

    def wait(self) -> int:
        """The last launch's exit status, once all have ended."""
        for process in self.processes:
            while process.poll() is None:
                before = len(self.steps()), self.output
                with suppress(subprocess.TimeoutExpired):
                    process.wait(SILENCE_SECONDS)
                if process.poll() is None and before == (len(self.steps()), self.output):
                    raise Hang
        return self.processes[-1].returncode

    def run(self, **changes: Any) -> int:
        self.start(**changes)
        return self.wait()

    def close(self) -> None:
        for process in self.processes:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()
