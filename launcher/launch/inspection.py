"""The supervisor's side of the checks before training: it asks children, and plans from their answers."""

import importlib.metadata
import platform
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ftlaunch.common.system import has_nvidia_driver
from ftlaunch.config.schema import Config
from ftlaunch.data.summary import DataSummary
from ftlaunch.failures.signatures import find_signature
from ftlaunch.findings import Finding, Refusal, has_errors, note
from ftlaunch.hardware.checks import detect_hardware
from ftlaunch.hardware.compatibility import check_machine
from ftlaunch.hardware.machine import Machine, freest_first
from ftlaunch.hardware.profile import read_profile
from ftlaunch.model.identity import Identity
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.source import ModelFiles
from ftlaunch.model.teacher import Teacher
from ftlaunch.model.vocabulary import Vocabulary
from ftlaunch.planning.advice import check_batch, ways_to_fit
from ftlaunch.planning.plan import Plan, PlannerInputs, sizes_of, with_batch_size
from ftlaunch.planning.planner import make_plan
from ftlaunch.processes.child import Child
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import ChildTask
from ftlaunch.rewards.built_in import BUILT_IN
from ftlaunch.run.folder import RunFolder

LIBRARIES = ("ftlaunch", "torch", "transformers", "accelerate", "peft", "trl", "bitsandbytes")
NO_GPU = "-1"
MISSING_GPU_CAUSES = ("driver_mismatch", "kernel_mismatch")


@dataclass(frozen=True)
class Inspection:
    """A part is missing when an error among the findings says why."""

    findings: list[Finding]
    model: ModelFiles | None = None
    shape: ModelShape | None = None
    vocabulary: Vocabulary | None = None
    data: DataSummary | None = None
    tokenizer: Path | None = None
    gpu_gib: float = 0.0
    """What rewards and the user's own code took on a GPU, as each worker's will."""
    rewards_take_messages: dict[str, bool] = field(default_factory=dict)
    teacher: Teacher | None = None


INSPECT = ChildTask[[Config, Path, RunFolder | None, bool], Inspection](
    "ftlaunch.launch.preflight:inspect", "checking the model and the data", seconds=24 * 3600, idle_seconds=600
)
FETCH = ChildTask[[Config, ModelFiles], str](
    "ftlaunch.launch.preflight:fetch", "fetching the weights", seconds=24 * 3600, idle_seconds=600
)
IDENTIFY = ChildTask[[Config, ModelFiles, Identity | None], Identity](
    "ftlaunch.launch.preflight:identify_model", "fetching and checking the weights", seconds=24 * 3600, idle_seconds=600
)


def standby_for(config: Config) -> Children:
    """Children that start with the libraries of this config's recipe already imported."""
    module = config.trainer.rpartition(":")[0]
    # Once CUDA has started, nothing can be forked.
    touches_gpu = config.task_spec.imports_bitsandbytes and has_nvidia_driver()
    built_in = [module] if module.startswith("ftlaunch.") and not touches_gpu else []
    return Children(["ftlaunch.launch.preflight", "ftlaunch.worker.session", *built_in])


class Inspector:
    """Checks the model and the data in a child, which begins at once, beside the hardware's probes.

    A reward model or a user's own code may want a GPU. Then the child waits until the GPUs are measured and proven.
    """

    def __init__(
        self, children: Children, config: Config, run: RunFolder | None = None, keeps_tokens: bool = False
    ) -> None:
        self._children = children
        call = INSPECT(config, children.scratch / "tokenizer", run if run and run.exists() else None, keeps_tokens)
        idle = INSPECT.idle_seconds if config.recovery.hang_seconds == "auto" else max(60, config.recovery.hang_seconds)
        idle += (
            3 * config.grpo.reward_seconds * len(config.grpo.rewards)
            + 6 * config.grpo.tool_seconds * config.grpo.has_turns
        )
        self._call = replace(call, task=replace(INSPECT, idle_seconds=idle))
        has_own_rewards = set(config.grpo.rewards) - BUILT_IN.keys() or config.grpo.has_turns
        may_want_gpu = has_own_rewards or not config.trainer.startswith("ftlaunch.")
        self._child = None if may_want_gpu else self._start(NO_GPU)

    def _start(self, gpu: str) -> Child[Inspection]:
        return self._children.start(self._call, environment={"CUDA_VISIBLE_DEVICES": gpu})

    def finish(self, machine: Machine | None) -> Inspection:
        """Waits for the checks. `machine` is this one; None where the run is meant for another."""
        child = self._child or self._start(machine.gpus[0].id if machine and machine.gpus else NO_GPU)
        inspection = child.result()
        return replace(inspection, findings=[_if_gpu_is_missing(each, machine) for each in inspection.findings])


def _if_gpu_is_missing(finding: Finding, machine: Machine | None) -> Finding:
    if finding.level != "error" or (machine and machine.gpus):
        return finding
    found = find_signature(finding.message)
    # Where there is no driver, torch's CUDA build blames the fork instead.
    wants_gpu = "re-initialize CUDA in forked" in finding.message or (found and found[0].cause in MISSING_GPU_CAUSES)
    if not wants_gpu:
        return finding
    if machine:
        return replace(finding, fix="this run has no GPU: let that code use the CPU, or run it where there is one")
    return note(finding.code, f"{finding.message}; it needs a GPU, so it is tried when the run starts")


def examine_machine(children: Children, config: Config) -> tuple[Machine, list[Finding]]:
    if config.hardware.profile:
        machine = read_profile(config.hardware.profile)
        if config.hardware.device == "cpu":
            return replace(machine, gpus=[]), []
        findings = check_machine(machine)
    else:
        needs_bitsandbytes = {config.model.quantization, config.distill.quantization} != {"none"}
        machine, findings = detect_hardware(
            children, cpu_only=config.hardware.device == "cpu", bitsandbytes=needs_bitsandbytes
        )
    return freest_first(machine), findings


def planner_inputs(
    config: Config,
    machine: Machine,
    inspection: Inspection,
    findings: list[Finding],
    given_processes: int | None = None,
) -> PlannerInputs:
    """Gathers what the planner needs, or refuses if `findings` holds an error."""
    if has_errors(findings) or inspection.shape is None:
        raise Refusal(*findings)
    left = [replace(gpu, free_gib=max(0, gpu.free_gib - inspection.gpu_gib)) for gpu in machine.gpus]
    machine = replace(machine, gpus=left)
    config = config.with_policy(not inspection.data or inspection.data.has_labels)
    sizes = sizes_of(config, inspection.shape, inspection.data)
    config = with_batch_size(config, sizes)
    return PlannerInputs(
        config=config,
        machine=machine,
        shape=inspection.shape,
        sizes=sizes,
        given_processes=given_processes,
        teacher=inspection.teacher.shape if inspection.teacher else None,
    )


def plan_after(findings: list[Finding], inputs: PlannerInputs) -> tuple[Plan, list[Finding]]:
    """Plans, and adds the planner's findings, or its refusal, to those of the checks."""
    try:
        plan, planned = make_plan(inputs)
    except Refusal as refusal:
        planned = [
            replace(each, fix=ways_to_fit(inputs)) if each.code == "out_of_memory" else each
            for each in refusal.findings
        ]
        raise Refusal(*findings, *planned) from None
    return plan, findings + planned + check_batch(inputs, plan)


@cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: importlib.metadata.version(name) for name in LIBRARIES}}
