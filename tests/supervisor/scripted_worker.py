"""A worker without a model. Its `recovery.drill` is a script: for each attempt, the step it reaches and how it ends."""

import time
from dataclasses import asdict, replace

from ftlaunch.config.drill import MESSAGES
from ftlaunch.processes.heartbeat import HeartbeatWriter
from ftlaunch.run.job import Job


def train(job: Job):
    run, heartbeat = job.run, HeartbeatWriter(job.heartbeat_file)
    while not job.go_file.exists():
        time.sleep(0.005)
    ending, _, step = job.config.recovery.drill.split()[len(run.events("attempt")) - 1].partition("@")
    heartbeat.step = int(step)
    heartbeat.beat()
    run.log_event("step", step=int(step) - 1, seconds=0, micro_batch_size=job.plan.micro_batch_size)
    if ending == "shrinks":
        run.log_event(
            "failure", cause="out_of_memory", action="shrink", plan=asdict(replace(job.plan, micro_batch_size=1))
        )
        return "refresh"
    if ending in MESSAGES:
        raise RuntimeError(MESSAGES[ending])
    return ending
