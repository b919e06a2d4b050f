"""Says why a plan is as it is, in a sentence for each choice."""

from collections.abc import Iterator

from ftlaunch.compute.limits import TILE_TOKENS
from ftlaunch.findings import Finding, warning
from ftlaunch.planning import choices
from ftlaunch.planning.engine import engine_reason
from ftlaunch.planning.kernels import kernels_of
from ftlaunch.planning.layouts import why_not_context
from ftlaunch.planning.memory import GIB, estimate, generation_batch, host_gib, offloaded_activation_bytes, weight_bytes
from ftlaunch.planning.plan import Plan, PlannerInputs
from ftlaunch.planning.rules import requested_processes
from ftlaunch.planning.saving import checkpoint_gib, episodes_gib, host_gib_with_copy
from ftlaunch.planning.speed import network_gb_per_second

STRATEGY_REASONS = {
    "single": "One process, which holds the whole model.",
    "ddp": "DDP: each of {processes} processes holds the whole model and takes a share of the batch.",
    "fsdp": "FSDP: the weights are sharded over {shards} processes.",
    "device_map": "device_map: one process spreads the layers over the GPUs, which work in turn.",
}


def reasons_for(inputs: PlannerInputs, plan: Plan, fastest: Plan) -> list[str]:
    reasons = [STRATEGY_REASONS[plan.strategy].format(processes=plan.processes, shards=plan.shards)]
    if plan.strategy != fastest.strategy and plan.strategy != "ddp":
        how = "does not fit" if plan.context_parallel == 1 else "leaves too little room"
        reasons.append(f"Not {fastest.strategy}: the whole model {how} in {fastest.memory.available_gib} GiB.")
    reasons += _layout_reasons(inputs, plan)
    reasons.append(choices.choose_precision(inputs)[1])
    reasons.append(_weights(inputs, plan))
    reasons.append(choices.choose_attention(inputs, plan.precision)[2])
    if plan.backend:
        reasons.append(choices.choose_backend(inputs)[2])
    limit = "memory allows" if plan.token_budget < fastest.token_budget else "is useful or asked for"
    tokens = plan.token_budget
    why = f"as much as {limit}"
    if inputs.sizes.longest > tokens:
        tokens = inputs.sizes.longest
        why = "which is the longest example, alone"
    reasons.append(f"Up to {plan.micro_batch_size} examples and {tokens} tokens per pass, {why}.")
    reasons += _memory_savings(inputs, plan)
    if names := [kernel.name for kernel in kernels_of(inputs, plan)]:
        reasons.append(f"Kernels, each used once it has reproduced the plain result: {', '.join(names)}.")
    reasons.append(choices.choose_compile(inputs, plan)[1])
    reasons += _sampling_reasons(inputs, plan)
    if plan.deterministic:
        reasons.append("Deterministic kernels, so that a run that is restarted ends with the same weights.")
    if plan.offload:
        reasons.append("The shards are kept in host memory, which is slow but lets the model fit.")
    how = "written from a copy in host memory" if plan.background_saves else "written in pieces while training waits"
    reasons.append(
        f"A checkpoint takes {checkpoint_gib(inputs.config, inputs.shape, plan.weights):.2f} GiB, and is {how}: "
        f"with a copy, the host needs {host_gib_with_copy(inputs, plan):.1f} of its {host_gib(inputs):.1f} GiB."
    )
    parts = estimate(inputs, plan)
    reasons.append(
        f"Memory per device: weights {parts.weights / GIB:.1f}, gradients and optimizer "
        f"{parts.gradients_and_optimizer / GIB:.1f}, the longest batch {parts.working / GIB:.1f}, "
        f"runtime {parts.runtime / GIB:.1f} GiB."
    )
    return reasons


def _layout_reasons(inputs: PlannerInputs, plan: Plan) -> Iterator[str]:
    config = inputs.config
    machine = inputs.machine
    if machine.nodes > 1:
        how = "has" if machine.network_gb_per_second else "is taken to have"
        yield (
            f"Each of {machine.nodes} nodes runs {plan.processes // machine.nodes} process(es), "
            f"and {how} {8 * network_gb_per_second(inputs):,g} Gbit/s to the others."
        )
    if plan.replicas > 1:
        yield f"Hybrid sharding: there are {plan.replicas} replicas of those shards, which exchange only gradients."
    if plan.strategy == "fsdp" and plan.shards > plan.processes // machine.nodes > 1:
        why = "as asked" if config.parallel.replicas != "auto" else "because one node has too little room for them"
        yield f"The shards of one copy span several nodes, {why}."
    if plan.context_parallel > 1:
        why = "as parallel.context asks"
        if config.parallel.context == "auto":
            why = "because the longest needs more memory than one has"
            if config.batch_size < plan.processes:
                why = f"because a batch of {config.batch_size} has none for some of them"
        yield f"Context parallelism: {plan.context_parallel} ranks share each example, {why}."
    is_one_on_purpose = plan.strategy == "device_map" or config.strategy == "single"
    if plan.processes < len(machine.gpus) and not (is_one_on_purpose or requested_processes(inputs)):
        yield f"Some GPUs stay idle: a batch of {config.batch_size} has no even share for them."
    for finding in idle_ranks(inputs, plan):
        yield f"{finding.message}: {finding.fix}."


def idle_ranks(inputs: PlannerInputs, plan: Plan) -> list[Finding]:
    """Warns of ranks that get no example in any step."""
    batch = inputs.config.batch_size
    if batch >= plan.data_parallel:
        return []
    message = f"{plan.processes - batch * plan.context_parallel} of {plan.processes} ranks get no example"
    message += f" from a batch of {batch}"
    if inputs.config.parallel.context == "auto" and plan.device == "cuda":
        message += f", and more cannot share one ({why_not_context(inputs) or 'it would gain too little'})"
    return [warning("idle_ranks", message, f"use train.batch_size={plan.data_parallel}, or a multiple of it")]


def _sampling_reasons(inputs: PlannerInputs, plan: Plan) -> list[str]:
    config = inputs.config
    reasons = []
    if plan.engine:
        reasons.append(engine_reason(inputs, plan.engine))
    elif config.workload.generated_tokens:
        reasons.append(
            f"The built-in generator samples {generation_batch(config.sampled_together, plan)} sequences at a time."
        )
        if plan.gathers_to_generate:
            reasons.append("Each rank gathers all weights once for each roll-out.")
        elif plan.strategy == "fsdp":
            reasons.append("The weights are gathered for every token, which is slow: they do not fit on one device.")
    if inputs.teacher:
        size = weight_bytes(inputs.teacher, config.distill.quantization, plan.width) / GIB
        answers = "answers that the student samples" if config.distill.on_policy else "the rows' own answers"
        reasons.append(f"The teacher takes {size:.1f} GiB on each device, and is learned from on {answers}.")
    if config.grpo.has_turns:
        turns = f"{config.grpo.max_turns} turns and " if config.grpo.max_turns else ""
        reasons.append(
            f"An episode has at most {turns}{config.grpo.max_completion_length:,} tokens, with its tools' results."
        )
    if config.workload.has_episodes:
        reasons.append(f"Each step's episodes are stored for restarts, in at most {episodes_gib(inputs):.2f} GiB.")
    return reasons


def _weights(inputs: PlannerInputs, plan: Plan) -> str:
    if plan.weights == "fp32":
        return "The trained weights are in fp32."
    why = "because in fp32 they do not fit" if inputs.config.train.weights == "auto" else "for the whole run"
    return f"The weights, their gradients and AdamW's state are in bf16, with stochastic rounding, {why}."


def _memory_savings(inputs: PlannerInputs, plan: Plan) -> list[str]:
    if inputs.config.train.gradient_checkpointing != "auto":
        reasons = [f"Gradient checkpointing is {'on' if plan.gradient_checkpointing else 'off'}, as asked."]
    elif plan.gradient_checkpointing:
        reasons = ["Gradient checkpointing, because the activations of the longest example do not fit otherwise."]
    else:
        reasons = ["No gradient checkpointing: the activations fit, and it would cost a third of the speed."]
    if plan.tiled_feed_forward:
        reasons.append(f"Feed-forward blocks work in tiles of {TILE_TOKENS} tokens, and keep only their input.")
    if plan.keeps_attention:
        reasons.append("The checkpoints are selective: they keep attention's output, which is dear to compute again.")
    if plan.activation_offload:
        size = offloaded_activation_bytes(inputs, plan) / GIB
        reasons.append(f"The checkpoints wait in {size:.1f} GiB of host memory, and are copied while the GPU computes.")
    return reasons
