"""What to do about a failure. Pure: every supervisor of a run reaches the same decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from ftlaunch.failures.causes import CAUSES, Action
from ftlaunch.failures.diagnosis import Diagnosis
from ftlaunch.findings import Refusal
from ftlaunch.planning.fallbacks import plan_again, raise_precision, shrink
from ftlaunch.planning.plan import Plan, PlannerInputs

P = TypeVar("P")
LONGEST_BACK_OFF_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Failure(Diagnosis):
    """A diagnosis, with when and where it happened."""

    time: float
    step: int
    """The step that was being worked on; 0 before the first."""
    is_step_known: bool = True
    """False for a command that prints no steps."""
    rank: int = 0
    micro_batch_size: int = 0
    was_capturing: bool = False
    """It came while a CUDA graph was being captured."""
    log: str = ""
    is_final: bool = False
    """The worker itself refused to go on."""


@dataclass(frozen=True, kw_only=True)
class Decision(Generic[P]):
    """What follows a failure. `P` is the type of the plan."""

    action: Action
    plan: P
    """For the next attempt."""
    remark: str = ""
    """Tells the user what is changed, or why the run stops."""
    fix: str = ""
    delay: float = 0
    """Seconds to wait before the next attempt."""
    show_rows: bool = False
    """The step's rows may be the cause, so the message names them."""
    launch_blocking: bool = False
    """The next attempt runs with CUDA_LAUNCH_BLOCKING=1, so that its traceback names the kernel."""


@dataclass(frozen=True, kw_only=True)
class Remedies(Generic[P]):
    """What can be done about one failure. `smaller` and `wider` give another plan and a remark, if there is one."""

    plan: P
    max_restarts: int
    smaller: Callable[[], tuple[P, str] | None]
    wider: Callable[[], tuple[P, str] | None]
    why_nonfinite: Callable[[], tuple[str, str]]
    why_not_smaller: str = "nothing is left to shrink"


def first_cause(failures: Sequence[Failure]) -> Failure:
    """Returns the first real error on any rank, not the time-outs and resets that follow it."""
    return min(failures, key=lambda failure: (-failure.weight, failure.time))


def decide(inputs: PlannerInputs, plan: Plan, failure: Failure, earlier: Sequence[Failure]) -> Decision[Plan]:
    """Calls `choose` with the remedies that one of our recipes has."""
    remedies = Remedies(
        plan=plan,
        max_restarts=inputs.config.recovery.max_restarts,
        smaller=lambda: shrink(inputs, plan, failure.micro_batch_size, failure.cause),
        wider=lambda: raise_precision(inputs, plan),
        why_nonfinite=lambda: _why_nonfinite(inputs, plan, failure),
    )
    return choose(remedies, failure, earlier)


def choose(remedies: Remedies[P], failure: Failure, earlier: Sequence[Failure]) -> Decision[P]:
    """Chooses between retry, shrink and stop. `earlier` are the failures since the run's last new highest step."""
    cause = CAUSES.get(failure.cause, CAUSES["unknown"])
    plan = remedies.plan
    alike = [each for each in earlier if each.cause == failure.cause]
    repeats = sum(each.step == failure.step for each in alike)
    delay = min(LONGEST_BACK_OFF_SECONDS, 2 ** (len(earlier) - 2)) if earlier else 0

    def stop(remark: str = "", fix: str = failure.fix or cause.fix) -> Decision[P]:
        rows_matter = failure.cause == "index_out_of_range" or (repeats > 0 and cause.action == "retry")
        return Decision(action="stop", plan=plan, remark=remark, fix=fix, show_rows=rows_matter and failure.step > 0)

    if failure.is_final or cause.action == "stop":
        return stop()
    if len(earlier) >= remedies.max_restarts:
        return stop(f"{len(earlier)} restart(s) in a row brought no progress (recovery.max_restarts)")
    if cause.action == "shrink":
        fallback = remedies.smaller()
        if not fallback:
            return stop(remedies.why_not_smaller)
        smaller, remark = fallback
        return Decision(action="shrink", plan=smaller, remark=remark)
    if failure.cause == "nonfinite" and alike:
        fallback = remedies.wider()
        if not fallback:
            return stop(*remedies.why_nonfinite())
        wider, precision = fallback
        return Decision(action="retry", plan=wider, remark=f"now in {precision}")
    if failure.cause == "communication" and repeats and not any(each.step for each in (failure, *earlier)):
        return stop("the processes have never reached each other")
    if failure.cause == "unknown" and repeats:
        return stop("it came back at the same step")
    if failure.cause == "cuda_fault" and repeats and failure.is_step_known:
        if repeats > 1:
            return stop("it came back at the same step; the last log's traceback names the kernel")
        remark = "it came back at the same step, so this try runs with CUDA_LAUNCH_BLOCKING=1"
        return Decision(action="retry", plan=plan, remark=remark, show_rows=True, launch_blocking=True)
    return Decision(action="retry", plan=plan, delay=delay, show_rows=failure.cause == "crash" and repeats > 1)


def without_determinism(inputs: PlannerInputs, plan: Plan, failure: Failure) -> tuple[Plan, str] | None:
    """Returns the plan to go on with when an operator has no deterministic form, and why; None if none is allowed."""
    is_allowed = inputs.config.train.deterministic == "auto" and plan.deterministic
    if failure.cause != "nondeterministic" or not is_allowed:
        return None
    operator = failure.evidence.partition(" does not have")[0].rpartition("Error: ")[2]
    why = f"{operator} has no deterministic form, so from here on restarts agree only to rounding"
    return replace(plan, deterministic=False, reasons=[*plan.reasons, f"Determinism is off: {why}."]), why


def without_graphs(plan: Plan, failure: Failure) -> tuple[Plan, str] | None:
    """Returns the plan to go on with after a failure in the capture of a CUDA graph, and why."""
    if not (failure.was_capturing and plan.cuda_graphs):
        return None
    why = f"capturing a CUDA graph failed ({failure.evidence}), so from here on tokens are generated without"
    return replace(plan, cuda_graphs=False, reasons=[*plan.reasons, f"CUDA graphs are off: {why}."]), why


def without_gpu(
    inputs: PlannerInputs, plan: Plan, lost: int, cause: str = "gpu_lost"
) -> tuple[PlannerInputs, Decision[Plan]]:
    """Plans again for the GPUs that are left. What earlier failures have changed stays changed."""
    machine = inputs.machine
    config = inputs.config
    fix = CAUSES[cause].fix
    # Ranks that a launcher started cannot be taken back, and under device_map nothing tells which GPU it was.
    if inputs.given_processes or len(machine.gpus) < 2 or plan.device != "cuda" or plan.strategy == "device_map":
        return inputs, Decision(action="stop", plan=plan, remark="the run cannot do without it", fix=fix)
    smaller = replace(
        inputs,
        machine=replace(machine, gpus=machine.gpus[:lost] + machine.gpus[lost + 1 :]),
        config=replace(config, strategy="auto", hardware=replace(config.hardware, processes="auto")),
    )
    try:
        new = plan_again(smaller, plan)
    except Refusal as refusal:
        return inputs, Decision(action="stop", plan=plan, remark=f"without that GPU, {refusal}", fix=fix)
    return smaller, Decision(action="retry", plan=new, remark=f"without that GPU, as {new.strategy}")


def _why_nonfinite(inputs: PlannerInputs, plan: Plan, failure: Failure) -> tuple[str, str]:
    """Returns the likely cause of a NaN that keeps coming back, and its fix."""
    lr = inputs.config.train.lr
    if failure.step <= 1:
        remark = "it happens before any update, so the model's own weights are the likely cause"
        return remark, "download the model again, or try it without quantization"
    if plan.precision != "fp32":
        return f"{plan.precision} is the likely cause, and fp32 does not fit", "use a GPU with bf16, or more memory"
    if lr == "auto":
        remark = "it persists in fp32, so the chosen learning rate or these rows are the likely cause"
        return remark, "start a new run with a fifth of that rate as train.lr, and look at the rows"
    remark = f"it persists in fp32, so the learning rate ({lr:g}) or these rows are the likely cause"
    return remark, f"start a new run with train.lr={min(lr / 5, 2e-4):g}, and look at the rows"
