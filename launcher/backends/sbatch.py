"""The batch script that `ftlaunch submit` writes."""

import math
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ftlaunch.common.terminal import shell_word
from ftlaunch.config.schema import Config, SlurmConfig
from ftlaunch.findings import Exit, Finding, error, warning

CPUS_PER_GPU = 4
LEAST_SIGNAL_SECONDS = 180
ENDING_SECONDS = 120
"""Time for the step under way, a mirror's last round, and the requeue."""
TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


def time_limit_seconds(text: str) -> int | None:
    """sbatch reads `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`."""
    if not (match := TIME.fullmatch(text)):
        return None
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:
        return ((days * 24 + first) * 60 + second) * 60 + third
    return first * 60 + second


def signal_seconds(slurm: SlurmConfig, save_seconds: float = 0) -> int:
    """How long before its time limit a job is warned: enough for a save that is under way, and for the last one."""
    if slurm.signal_seconds != "auto":
        return slurm.signal_seconds
    most = min((time_limit_seconds(slurm.time) or math.inf) / 2, 2**16 - 1)
    return max(LEAST_SIGNAL_SECONDS, int(min(most, ENDING_SECONDS + 2 * save_seconds)))


def check_signal(slurm: SlurmConfig, save_seconds: float) -> Iterator[Finding]:
    if (lead := signal_seconds(slurm, save_seconds)) < save_seconds:
        message = f"a checkpoint may take {save_seconds:.0f} s, and the job is warned {lead} s before its time limit"
        fix = "raise slurm.time" if slurm.signal_seconds == "auto" else "leave slurm.signal_seconds at auto"
        yield warning("slurm", message, fix)


def check_slurm(slurm: SlurmConfig) -> Iterator[Finding]:
    if (seconds := time_limit_seconds(slurm.time)) is None:
        yield error("config", f"slurm.time={slurm.time} is not a time limit", "write HOURS:MINUTES:SECONDS")
    elif 0 < seconds <= signal_seconds(slurm):
        message = f"slurm.time={slurm.time} leaves no time before the warning at slurm.signal_seconds"
        yield error("config", message, f"raise slurm.time, or set slurm.signal_seconds={max(1, seconds // 4)}")
    if slurm.memory and not re.fullmatch(r"\d+[KMGT]?B?", slurm.memory, re.IGNORECASE):
        yield error("config", f"slurm.memory={slurm.memory} is not a size", "write 64G, for example")
    values = [("partition", slurm.partition), ("account", slurm.account), *(("extra", each) for each in slurm.extra)]
    for key, value in values:
        if value and not value.isprintable():
            yield error("config", f"slurm.{key} holds a line break or a control character", "keep it on one line")
    for directive in slurm.extra:
        if not directive.startswith("-"):
            yield error("config", f"slurm.extra: {directive!r} is no sbatch option", f"write --{directive}")


def _directive(option: str) -> str:
    """sbatch splits these lines as a shell would, and expands nothing."""
    name, value = re.fullmatch(r"([^=\s]*)[=\s]*(.*)", option).groups()  # type: ignore[union-attr]
    joint = "=" if name.startswith("--") else " "
    return f"#SBATCH {shlex.quote(name)}" + (joint + shlex.quote(value) if value else "")


def batch_script(config: Config, arguments: Sequence[str], save_seconds: float = 0) -> str:
    slurm = config.slurm
    options = {
        "job-name": "ftlaunch",
        "partition": slurm.partition,
        "account": slurm.account,
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": slurm.gpus or None,
        "cpus-per-task": slurm.cpus or CPUS_PER_GPU * slurm.gpus or None,
        "mem": slurm.memory,
        "time": slurm.time,
        "signal": f"USR1@{signal_seconds(slurm, save_seconds)}",
        "output": "ftlaunch-%j.out",
        "open-mode": "append",
    }
    own = [f"--{name}={value}" for name, value in options.items() if value is not None]
    directives = "\n".join(map(_directive, [*own, "--requeue", *slurm.extra]))
    setup = "".join(f"{line}\n" for line in slurm.setup)
    command = " \\\n  ".join([f"{shlex.quote(sys.executable)} -P -m ftlaunch", *map(shell_word, arguments)])
    return f"""#!/bin/bash
{directives}

{setup}cd {shlex.quote(str(Path.cwd()))} || exit {Exit.REFUSED}
export SRUN_CPUS_PER_TASK="${{SLURM_CPUS_PER_TASK:-1}}"
trap : TERM # outlive the signal, so that the run has time to save

srun --kill-on-bad-exit=0 {command}
status=$?

# {Exit.STOPPED} is "saved, and wants to go on". After scancel the job is no longer RUNNING, and stays ended.
if [ "$status" -eq {Exit.STOPPED} ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {slurm.max_requeues} ] &&
  [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""
