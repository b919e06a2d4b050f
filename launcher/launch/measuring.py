"""`plan --measure`: the start of the real run, in a scratch folder."""

from dataclasses import replace

import psutil

from ftlaunch.cluster.group import Group
from ftlaunch.cluster.placement import Placement
from ftlaunch.common.serialization import from_json
from ftlaunch.config.schema import Config
from ftlaunch.findings import Exit, Finding, refuse
from ftlaunch.hardware.machine import Machine
from ftlaunch.launch.inspection import Inspection
from ftlaunch.launch.setup import set_up
from ftlaunch.planning.forecast import Times
from ftlaunch.planning.plan import Plan
from ftlaunch.processes.children import Children
from ftlaunch.run.folder import RunFolder
from ftlaunch.supervisor.workers import PreparedRun, WorkerSupervisor


def measure(
    children: Children, config: Config, machine: Machine, inspection: Inspection, findings: list[Finding]
) -> tuple[Plan, Times]:
    """Returns the plan as the trial left it, and its times."""
    config = replace(config, recovery=replace(config.recovery, drill=None))
    run = RunFolder(children.scratch / "trial")
    run.path.mkdir()
    stored = set_up(run, config, children, machine, inspection, findings, None, is_trial=True)
    assert stored
    record, plan, _ = stored
    prepared = PreparedRun(
        inputs=record.planner_inputs(config),
        plan=plan,
        total_steps=record.total_steps,
        weights=record.model.folder,
        gpu_ids=[gpu.id for gpu in machine.gpus],
        is_trial=True,
    )
    status = WorkerSupervisor(run, prepared, children, Group(Placement()), lambda _: None, lambda _: None).supervise()
    if status == Exit.FAILED:
        failure = run.events("failure")[-1]
        raise refuse(failure["cause"], f"the timed steps failed: {failure['message']}", failure["fix"])
    if not (timings := run.events("timing")):
        raise KeyboardInterrupt
    times = from_json(Times, timings[-1])
    until_first_step = timings[-1]["began"] - psutil.Process().create_time()
    return run.plan(), replace(times, start=times.start + until_first_step)
