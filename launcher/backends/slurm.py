"""Submits to SLURM."""

import shutil
import subprocess
from pathlib import Path

from ftlaunch.backends.backend import Backend, Job
from ftlaunch.backends.sbatch import batch_script, check_signal, check_slurm
from ftlaunch.common.secrets import concealed_words, redacted, remember_secrets
from ftlaunch.findings import Finding, refuse


class Slurm(Backend):
    job_file = "job.sbatch"

    @property
    def nodes(self) -> int:
        return self.config.slurm.nodes

    @property
    def gpus_per_node(self) -> int:
        return self.config.slurm.gpus

    @property
    def has_own_environment(self) -> bool:
        return bool(self.config.slurm.setup)

    @classmethod
    def require_client(cls) -> None:
        if not shutil.which("sbatch"):
            raise refuse("slurm", "there is no sbatch on this machine", "submit from a login node, or add --dry-run")

    def check(self) -> list[Finding]:
        return list(check_slurm(self.config.slurm))

    def check_stopping(self, save_seconds: float) -> list[Finding]:
        return list(check_signal(self.config.slurm, save_seconds))

    def render(self, job: Job) -> str:
        return batch_script(self.config, job.words, job.save_seconds or 0)

    def render_for_reading(self, job: Job) -> str:
        remember_secrets(self.config.slurm.setup)
        # Once a word is quoted, its secret may no longer be recognized.
        return redacted(batch_script(self.config, concealed_words(job.words), job.save_seconds or 0))

    def submit(self, text: str, file: Path | None) -> str:
        # SLURM keeps its own copy of the script, so one with secrets need not lie in a file.
        command = ["sbatch", "--parsable", *([str(file)] if file else [])]
        queued = subprocess.run(command, input=text, capture_output=True, text=True)
        if queued.returncode:
            fix = "correct the slurm.* settings; `sinfo` lists what exists"
            raise refuse("slurm", " ".join(queued.stderr.split()), fix)
        number = queued.stdout.strip().partition(";")[0]
        return f"job {number}, which prints to ftlaunch-{number}.out"
