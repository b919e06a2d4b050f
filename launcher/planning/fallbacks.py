"""Safer plans for a run that has failed. None of them changes the global batch."""

from dataclasses import replace

from ftlaunch.config.schema import ParallelConfig
from ftlaunch.hardware.compatibility import supports_bf16
from ftlaunch.planning.activations import with_checkpoints
from ftlaunch.planning.layouts import larger_contexts
from ftlaunch.planning.plan import Plan, PlannerInputs, Precision, with_weights_of
from ftlaunch.planning.planner import fits, make_plan, with_memory
from ftlaunch.planning.rules import check_strategy


def _changed(inputs: PlannerInputs, plan: Plan, change: str, after: str) -> tuple[Plan, str]:
    return replace(with_memory(inputs, plan), reasons=[*plan.reasons, f"After {after}: {change}."]), change


def shrink(
    inputs: PlannerInputs, plan: Plan, failed_size: int = 0, cause: str = "out_of_memory"
) -> tuple[Plan, str] | None:
    """The next leaner plan, and what changed. `failed_size` is the number of examples in the pass that failed."""
    size = min(plan.micro_batch_size, failed_size or plan.micro_batch_size)
    if plan.gathers_to_generate and not failed_size and plan.micro_batch_size == 1:
        smaller = replace(plan, gathers_to_generate=False)
        change = "weights gathered for each token"
    elif size > 1:
        smaller = replace(plan, micro_batch_size=size // 2)
        change = f"micro-batch {size // 2}"
    elif not plan.gradient_checkpointing and inputs.config.train.gradient_checkpointing == "auto":
        smaller = with_checkpoints(inputs, plan)
        change = "gradient checkpointing"
    elif plan.micro_batch_size > 1:
        smaller = replace(plan, micro_batch_size=1)
        change = "micro-batch 1"
    elif plan.keeps_attention:
        smaller = replace(plan, keeps_attention=False)
        change = "attention computed again"
    elif plan.device != "cuda" or cause == "host_out_of_memory":  # The rest only relieves a GPU, at the host's cost.
        return None
    elif plan.replicas > 1 and inputs.config.parallel.replicas == "auto":
        smaller = replace(plan, replicas=1)
        change = "one copy of the weights, sharded over all nodes"
    elif plan.gradient_checkpointing and not plan.activation_offload:
        smaller = replace(plan, activation_offload=True)
        change = "activations in host memory"
    elif context := _next_context(inputs, plan):
        smaller = replace(plan, context_parallel=context)
        change = f"{context} ranks to an example"
    elif plan.strategy == inputs.config.strategy or any(check_strategy(inputs, "fsdp", plan.processes)):
        return None
    elif plan.strategy == "ddp":
        smaller = replace(plan, strategy="fsdp")
        change = "weights sharded with FSDP"
    elif not plan.offload and inputs.config.hardware.offload == "auto":
        smaller = replace(plan, offload=True)
        change = "shards in host memory"
    else:
        return None
    return _changed(inputs, replace(smaller, wide_head=False), change, "running out of memory")


def _next_context(inputs: PlannerInputs, plan: Plan) -> int | None:
    """Returns the next larger number of this plan's ranks that can share an example."""
    larger = (each for each in larger_contexts(inputs) if each > plan.context_parallel)
    return next((each for each in larger if plan.processes % each == 0), None)


def raise_precision(inputs: PlannerInputs, plan: Plan) -> tuple[Plan, str] | None:
    """The same plan in a wider precision, shrunk until it fits."""
    if plan.precision == "fp32" or plan.weights == "bf16":
        return None
    wider: Precision = "bf16" if plan.precision == "fp16" and supports_bf16(inputs.machine) else "fp32"
    attention = "eager" if wider == "fp32" and plan.attention.startswith("flash") else plan.attention
    safer, change = _changed(inputs, replace(plan, precision=wider, attention=attention), wider, "NaN came back")
    while not fits(safer):
        if not (fallback := shrink(inputs, safer)):
            return None
        safer = fallback[0]
    return safer, change


def plan_again(inputs: PlannerInputs, before: Plan) -> Plan:
    """Plans for other devices, no less cautiously than `before`. Raises `Refusal` when nothing fits."""
    config = with_weights_of(inputs, before).config
    checkpointing = before.gradient_checkpointing or config.train.gradient_checkpointing
    train = replace(config.train, precision=before.precision, gradient_checkpointing=checkpointing)
    can_shard = before.strategy == "fsdp" and len(inputs.machine.gpus) * inputs.machine.nodes > 1
    hardware = replace(config.hardware, offload=True) if can_shard and before.offload else config.hardware
    strategy = "fsdp" if can_shard else config.strategy
    # The ranks that are left may not divide as those before did.
    parallel = ParallelConfig(context=1 if config.parallel.context == 1 else "auto")
    pinned = replace(config, strategy=strategy, train=train, hardware=hardware, parallel=parallel)
    plan = make_plan(replace(inputs, config=pinned))[0]
    plan = replace(
        plan,
        micro_batch_size=min(plan.micro_batch_size, before.micro_batch_size),
        activation_offload=before.activation_offload or plan.activation_offload,
        keeps_attention=before.keeps_attention and plan.keeps_attention,
        tiled_feed_forward=before.tiled_feed_forward or plan.tiled_feed_forward,
        wide_head=before.wide_head and plan.wide_head,
        deterministic=before.deterministic,
        compile=before.compile,
        cuda_graphs=before.cuda_graphs,
        reasons=[*before.reasons, f"After losing a GPU: {plan.strategy}, in {plan.processes} process(es)."],
    )
    return with_memory(inputs, plan)
