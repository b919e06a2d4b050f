"""Takes the fastest plan that fits. Pure, so it plans for a stored profile just as for this machine."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, product

from ftlaunch.findings import Finding, Refusal, error, has_errors, refuse, warning
from ftlaunch.hardware.environment import allocator_environment
from ftlaunch.planning import choices, kernels
from ftlaunch.planning.activations import host_has_room, with_each_saving
from ftlaunch.planning.engine import check_engine, engine_candidates, no_room_for_engine
from ftlaunch.planning.layouts import check_layout, first_context, larger_contexts, layouts
from ftlaunch.planning.memory import GIB, estimate, host_gib, offloaded_bytes, share_of_batch
from ftlaunch.planning.plan import EnginePlan, Layout, Memory, Plan, PlannerInputs, Weights
from ftlaunch.planning.reasons import idle_ranks, reasons_for
from ftlaunch.planning.rules import check_settings, why_not_bf16_weights
from ftlaunch.planning.saving import host_gib_with_copy
from ftlaunch.planning.speed import extra_passes, step_seconds

# Tokens per pass beyond which a device gets no faster.
SATURATING_TOKENS = {"cuda": 16384, "mps": 2048, "cpu": 1280}
HEADROOM = 0.95
IDLE_SHARE = 0.5
"""A GPU with less free memory than this share of the freest one's counts as busy."""
CONTEXT_HANDICAP = 1.25
OFFLOAD_HANDICAP = 1.5
"""Plans are compared as if context parallelism, and activations in host memory, made a step so many times as long."""
NARROWEST_THREADED = 128
"""Below this hidden size, a matrix product is over before a second thread has woken."""


def make_plan(inputs: PlannerInputs) -> tuple[Plan, list[Finding]]:
    """Plans, on busy GPUs only where it must. Raises `Refusal` when the settings are unsafe or nothing fits."""
    gpus = inputs.machine.gpus
    idle = [gpu for gpu in gpus if gpu.free_gib >= IDLE_SHARE * gpus[0].free_gib]
    if len(idle) == len(gpus):
        return _plan_on_all_gpus(inputs)
    try:
        plan, findings = _plan_on_all_gpus(replace(inputs, machine=replace(inputs.machine, gpus=idle)))
    except Refusal as on_idle:
        try:
            return _plan_on_all_gpus(inputs)
        except Refusal:
            if any(finding.code == "out_of_memory" for finding in on_idle.findings):
                raise on_idle from None
            raise
    reason = f"{len(gpus) - len(idle)} GPU(s) are left out: at most {gpus[len(idle)].free_gib:.1f} GiB are free there."
    return replace(plan, reasons=[*plan.reasons, reason]), findings


def _plan_on_all_gpus(inputs: PlannerInputs) -> tuple[Plan, list[Finding]]:
    """Plans training, beside the first placement of vLLM that lets its weights stay on the GPUs."""
    if not inputs.config.uses_vllm:
        return _plan_training(inputs, None)
    if objections := list(check_engine(inputs)):
        raise Refusal(*objections)
    found = []
    for engine in engine_candidates(inputs):
        gpus = inputs.machine.gpus[: None if engine.is_shared else -engine.gpus or None]
        try:
            found.append(_plan_training(replace(inputs, machine=replace(inputs.machine, gpus=gpus)), engine))
        except Refusal:
            continue
        if fits(found[-1][0]) and not found[-1][0].offload:
            return found[-1]
    if not found:
        _plan_training(inputs, None)  # What stops it without vLLM, too, is said first.
        raise Refusal(no_room_for_engine(inputs))
    return max(found, key=lambda each: fits(each[0]))


def _plan_training(inputs: PlannerInputs, engine: EnginePlan | None) -> tuple[Plan, list[Finding]]:
    findings = list(check_settings(inputs))
    objections = {
        layout: [*check_layout(inputs, layout), *_check_sharing(inputs, engine, layout)]
        for layout in layouts(inputs, first_context(inputs))
    }
    allowed = [layout for layout in objections if not objections[layout]]
    if not allowed:
        findings += next(iter(objections.values()))
    if has_errors(findings):
        raise Refusal(*findings)

    candidates = list(_until_one_fits(_candidates(inputs, allowed, engine)))
    if _may_gain_from_context(inputs, candidates[-1]):
        candidates += _candidates_with_context(inputs)
    if fitting := list(filter(fits, candidates)):
        plan = min(fitting, key=lambda each: _cost(inputs, each))
    else:
        plan = min(candidates, key=lambda each: each.memory.estimate_gib)
        if not _may_fit(inputs, plan):
            raise Refusal(*findings, _nothing_fits(plan))
        findings.append(_barely_fits(plan))
    if plan.strategy == "fsdp" and inputs.config.workload.generated_tokens and not engine:
        gathering = with_memory(inputs, replace(plan, gathers_to_generate=True))
        plan = gathering if fits(gathering) else plan
    plan = _with_wide_head(inputs, plan)
    plan = replace(plan, compile=choices.choose_compile(inputs, plan)[0])
    if inputs.machine.peer_to_peer == "broken" and inputs.config.hardware.profile:  # A probe warns by itself.
        message = "direct copies between these GPUs are corrupt, so peer-to-peer is off and training is slower"
        findings.append(warning("peer_to_peer", message, "turn off IOMMU and ACS in the BIOS, or update the driver"))
    if inputs.machine.nodes > 1:  # Elsewhere it is only among the reasons.
        findings += idle_ranks(inputs, plan)
    return replace(plan, reasons=reasons_for(inputs, plan, candidates[0])), findings


def _until_one_fits(plans: Iterator[Plan]) -> Iterator[Plan]:
    for plan in plans:
        yield plan
        if fits(plan):
            return


def _may_gain_from_context(inputs: PlannerInputs, plan: Plan) -> bool:
    """Whether a plan in which no ranks share an example is short of memory, or has too few examples for its GPUs."""
    has_settled = plan.weights == "bf16" and inputs.config.train.weights == "auto"
    is_short = plan.activation_offload or plan.offload or plan.strategy == "device_map" or has_settled
    return is_short or not fits(plan) or inputs.config.batch_size < len(inputs.machine.gpus) * inputs.machine.nodes


def _candidates_with_context(inputs: PlannerInputs) -> Iterator[Plan]:
    """Yields, for each number of ranks to an example and each strategy, the plans up to the first that fits."""
    for context in larger_contexts(inputs):
        allowed = (layout for layout in layouts(inputs, context) if not any(check_layout(inputs, layout)))
        for _, alike in groupby(allowed, key=lambda layout: layout.strategy):
            yield from _until_one_fits(_candidates(inputs, list(alike), engine=None))


def _cost(inputs: PlannerInputs, plan: Plan) -> tuple[bool, bool, float]:
    """Orders plans that fit: fp32 weights come first, then shards on the GPUs, and then the shorter step."""
    seconds = step_seconds(inputs, plan)
    seconds *= CONTEXT_HANDICAP if plan.context_parallel > 1 else 1
    seconds *= OFFLOAD_HANDICAP if plan.activation_offload else 1
    return plan.weights == "bf16", plan.offload, seconds


def _check_sharing(inputs: PlannerInputs, engine: EnginePlan | None, layout: Layout) -> Iterator[Finding]:
    """Engines that share the trainer's GPUs need whole groups of its ranks."""
    per_node = layout.processes // inputs.machine.nodes
    if engine and engine.is_shared and (layout.strategy == "device_map" or per_node % engine.gpus):
        yield no_room_for_engine(inputs)


def _with_wide_head(inputs: PlannerInputs, plan: Plan) -> Plan:
    """Gives the fused head larger chunks, if a GPU has room to spare for them."""
    wide = with_memory(inputs, replace(plan, wide_head=True))
    return wide if plan.device == "cuda" and kernels.HEAD.is_planned(inputs, plan) and fits(wide) else plan


def fits(plan: Plan) -> bool:
    return plan.memory.estimate_gib <= HEADROOM * plan.memory.available_gib


def _may_fit(inputs: PlannerInputs, plan: Plan) -> bool:
    """Whether only allowances speak against a plan. A GPU's rehearsal measures what those guess at."""
    return plan.device == "cuda" and estimate(inputs, plan).least_gib <= plan.memory.available_gib


def faster_candidates(inputs: PlannerInputs, plan: Plan) -> list[Plan]:
    """Returns faster plans for the same workers, which were passed over but may fit. The fastest comes first."""
    if plan.has_joint_passes:  # If one of its ranks ran out of memory in a trial, the others would wait for ever.
        return []
    hopeful = []
    savings = ("gradient_checkpointing", "keeps_attention", "activation_offload", "tiled_feed_forward", "wide_head")
    without_savings = replace(plan, **dict.fromkeys(savings, False))  # type: ignore[arg-type]
    for each in _sized(inputs, without_savings):
        if (extra_passes(inputs, each), -each.token_budget) >= (extra_passes(inputs, plan), -plan.token_budget):
            break
        if not fits(each) and _may_fit(inputs, each):
            hopeful.append(each)
    return hopeful


def still_holds(inputs: PlannerInputs, plan: Plan) -> bool:
    """Whether a stored plan passes today's rules, and fits beside whatever has taken the GPUs' memory since."""
    objections = [*check_settings(inputs), *check_layout(inputs, plan.layout)]
    now = with_memory(inputs, plan)
    measured = plan.memory.measured_gib
    has_room = fits(now) if measured is None else measured <= now.memory.available_gib
    return not has_errors(objections) and (not inputs.machine.gpus or has_room)


def with_memory(inputs: PlannerInputs, plan: Plan) -> Plan:
    machine = inputs.machine
    per_node = plan.processes // inputs.machine.nodes
    engine_share = plan.engine.memory_share if plan.engine and plan.engine.is_shared else 0
    if machine.gpus:
        used = machine.gpus[: plan.gpus or None] if plan.strategy == "device_map" else machine.gpus[:per_node]
        available = min(gpu.free_gib - engine_share * gpu.memory_gib for gpu in used)
    else:
        available = host_gib(inputs) / per_node
    plan = replace(plan, memory=Memory(round(estimate(inputs, plan).gib, 2), round(available, 2)))
    has_room = host_gib_with_copy(inputs, plan) <= HEADROOM * host_gib(inputs)
    return replace(plan, background_saves=has_room)


def _candidates(inputs: PlannerInputs, allowed: list[Layout], engine: EnginePlan | None) -> Iterator[Plan]:
    config = inputs.config
    variants = [(layout, config.hardware.offload is True) for layout in allowed]
    if config.hardware.offload == "auto" and inputs.machine.device == "cuda":
        variants += [(layout, True) for layout in allowed if layout.strategy == "fsdp"]
    for weights, (layout, offload) in product(_weight_types(inputs), variants):
        # Replicas are the first thing to give up for memory: before anything goes to the host.
        has_spare_replicas = layout.replicas > 1 and config.parallel.replicas == "auto"
        if has_spare_replicas and offload:
            continue
        base = replace(_base_plan(inputs, layout), weights=weights, engine=engine)
        on_host = offloaded_bytes(inputs, base) / inputs.machine.nodes / GIB if offload else 0
        if on_host <= host_gib(inputs):
            sized = _sized(inputs, replace(base, offload=offload), on_host)
            yield from (plan for plan in sized if not (has_spare_replicas and plan.activation_offload))
        elif config.hardware.offload is True:
            message = (
                f"the shards need {on_host:.1f} GiB of each host's memory, and {host_gib(inputs):.1f} GiB are free"
            )
            raise refuse("out_of_memory", message, "use a smaller model, or more memory")


def _weight_types(inputs: PlannerInputs) -> list[Weights]:
    """bf16 comes last, since it changes what is learned a little."""
    if (wanted := inputs.config.train.weights) != "auto":
        return [wanted]
    return ["fp32"] if why_not_bf16_weights(inputs) else ["fp32", "bf16"]


def _sized(inputs: PlannerInputs, base: Plan, host_taken_gib: float = 0) -> Iterator[Plan]:
    for saving in with_each_saving(inputs, base):
        for size, budget in _micro_batches(inputs, base):
            sized = replace(saving, micro_batch_size=size, token_budget=budget)
            if host_has_room(inputs, sized, host_taken_gib):
                yield with_memory(inputs, sized)


def _base_plan(inputs: PlannerInputs, layout: Layout) -> Plan:
    processes = layout.processes
    config = inputs.config
    machine = inputs.machine
    precision, _ = choices.choose_precision(inputs)
    attention, packing, _ = choices.choose_attention(inputs, precision)
    backend, environment, _ = choices.choose_backend(inputs) if processes > 1 else (None, {}, "")
    environment = environment | choices.old_driver_environment(machine, processes) | allocator_environment(machine)
    if machine.device == "cpu":  # oneDNN keeps 0.25 MiB for each shape that it has seen, and passes differ in length.
        environment = environment | {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}
    threads = config.hardware.threads
    if threads == "auto":
        is_worth_threads = inputs.shape.hidden >= NARROWEST_THREADED
        threads = max(1, machine.cores * machine.nodes // processes) if is_worth_threads else 1
    return Plan(
        strategy=layout.strategy,
        processes=processes,
        context_parallel=layout.context_parallel,
        replicas=layout.replicas,
        device=machine.device,
        precision=precision,
        quantization=config.model.quantization,
        attention=attention,
        packing=packing,
        deterministic=config.train.deterministic is not False,
        gpus=len(machine.gpus) if layout.strategy == "device_map" else 0,
        backend=backend,
        environment=environment,
        threads=threads,
    )


def _micro_batches(inputs: PlannerInputs, plan: Plan) -> Iterator[tuple[int, int]]:
    """Examples and tokens per pass, halving down to one example."""
    sizes = inputs.sizes
    wanted = inputs.config.train.micro_batch_size
    most = min(share_of_batch(inputs, plan), 10**9 if wanted == "auto" else wanted)
    budget = most * sizes.longest
    if wanted == "auto":
        budget = min(budget, SATURATING_TOKENS[plan.device] * plan.context_parallel)
    while True:
        yield min(most, math.ceil(budget / sizes.typical)), budget
        if budget <= sizes.longest:
            return
        budget = max(budget // 2, min(sizes.longest, sizes.typical))


def _nothing_fits(leanest: Plan) -> Finding:
    need = leanest.memory.estimate_gib
    have = leanest.memory.available_gib
    message = f"the leanest plan needs {need:.1f} GiB per device, and {have:.1f} GiB are free"
    return error("out_of_memory", message, "use a smaller model or shorter examples, or more memory")


def _barely_fits(plan: Plan) -> Finding:
    need = plan.memory.estimate_gib
    have = plan.memory.available_gib
    message = f"the leanest plan needs an estimated {need:.1f} GiB per device, and {have:.1f} GiB are free"
    return warning("tight_memory", f"{message}; a rehearsal before the first step will show whether it fits")
