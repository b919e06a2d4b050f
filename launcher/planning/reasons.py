"""Says why a plan is as it is, in a sentence for each choice."""

from ftlaunch.compute.limits import TILE_TOKENS
from ftlaunch.planning import choices
from ftlaunch.planning.engine import engine_reason
from ftlaunch.planning.kernels import kernels_of
from ftlaunch.planning.memory import GIB, estimate, generation_batch, host_gib, offloaded_activation_bytes, weight_bytes
from ftlaunch.planning.plan import Plan, PlannerInputs
from ftlaunch.planning.rules import requested_processes
from ftlaunch.planning.saving import checkpoint_gib, episodes_gib, host_gib_with_copy

STRATEGY_REASONS = {
    "single": "One process, which holds the whole model.",
    "ddp": "DDP: each of {processes} processes holds the whole model and takes a share of the batch.",
    "fsdp": "FSDP: the weights are sharded over {processes} processes.",
    "device_map": "device_map: one process spreads the layers over the GPUs, which work in turn.",
}


def reasons_for(inputs: PlannerInputs, plan: Plan, fastest: Plan) -> list[str]:
    reasons = [STRATEGY_REASONS[plan.strategy].format(processes=plan.processes)]
    if plan.strategy != fastest.strategy:
        reasons.append(f"Not {fastest.strategy}: the whole model does not fit in {fastest.memory.available_gib} GiB.")
    if plan.strategy == "ddp" and plan.processes < len(inputs.machine.gpus) and not requested_processes(inputs):
        reasons.append(f"Some GPUs stay idle: a batch of {inputs.config.batch_size} has no even share for them.")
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
