"""How long a pass and a step take, from counts of operations and bytes. `scripts/bench_estimates.py` tests it."""

import math
from dataclasses import dataclass

from ftlaunch.hardware.catalog import CARDS, PCIE_GB_PER_SECOND, card_of
from ftlaunch.planning.memory import (
    GIB,
    cache_bytes_per_token,
    generation_batch,
    kept_by_checkpoint,
    key_heads,
    share_of_batch,
    trainable_parameters,
    weight_bytes,
)
from ftlaunch.planning.plan import Plan, PlannerInputs

SHARE_OF_PEAK = 0.75
"""What large kernels reach of a data sheet's figures."""
CORE_FLOPS = {"bf16": 190e9, "fp32": 80e9}
CORE_BYTES_PER_SECOND = 12e9
LAUNCH_SECONDS = 0.8e-3
"""The host's time for one layer's forward pass. A GPU that is done sooner waits."""
GRAPH_SECONDS = 0.08e-3
"""The least for one layer of a decoding step that is replayed as a CUDA graph."""
NETWORK_GB_PER_SECOND = 12.5
"""Of a node whose profile does not say: 100 Gbit/s."""
OPTIMIZER_BYTES = 40
"""Read and written for each trained weight, with clipping."""
PADDING = 1.3
COPYING_PASSES = 0.02
"""What copies to the host are taken to cost even where they overlap, in forward passes."""


@dataclass(frozen=True)
class Rates:
    """Of one device, each second."""

    flops: float
    memory_bytes: float
    link_bytes: float
    """To another device of the same node."""
    doubt: float
    """The factor by which a time may be off, either way."""


def rates_of(inputs: PlannerInputs, plan: Plan) -> Rates:
    machine = inputs.machine
    if not machine.gpus:
        cores = plan.threads**0.8
        flops = CORE_FLOPS["bf16" if plan.precision == "bf16" and machine.cpu_bf16 else "fp32"]
        return Rates(flops * cores, CORE_BYTES_PER_SECOND * cores, 1e9, doubt=2)
    if plan.device == "mps":
        return Rates(6e12, 150e9, math.inf, doubt=3)
    listed = card_of(gpu := machine.gpus[0])
    card = listed or min(CARDS.values(), key=lambda each: abs(each.memory_gib - gpu.memory_gib))
    link = 1e9 * (card.link_gb_per_second if machine.peer_to_peer == "ok" else PCIE_GB_PER_SECOND / 2)
    return Rates(
        flops=SHARE_OF_PEAK * 1e12 * (card.fp32_tflops if plan.precision == "fp32" else card.tflops),
        memory_bytes=SHARE_OF_PEAK * 1e9 * card.memory_gb_per_second,
        link_bytes=SHARE_OF_PEAK * link,
        doubt=1.7 if listed else 4,
    )


def network_gb_per_second(inputs: PlannerInputs) -> float:
    return inputs.machine.network_gb_per_second or NETWORK_GB_PER_SECOND


def _link_bytes(inputs: PlannerInputs, plan: Plan, ranks: int, *, is_shared: bool = False) -> float:
    """Returns the rate of a collective among so many neighbouring ranks.

    A ring leaves each node once. With `is_shared`, all ranks of a node send across the network at the same time.
    """
    link = rates_of(inputs, plan).link_bytes
    per_node = plan.processes // inputs.machine.nodes
    if per_node % ranks == 0:
        return link
    return min(link, SHARE_OF_PEAK * 1e9 * network_gb_per_second(inputs) / (per_node if is_shared else 1))


def step_seconds(inputs: PlannerInputs, plan: Plan) -> float:
    config = inputs.config
    shape = inputs.shape
    rates = rates_of(inputs, plan)
    examples = share_of_batch(inputs, plan)
    trained = trainable_parameters(config, shape)
    # In forward passes. A frozen weight needs no gradient of its own.
    work: float = (2 if config.lora.enabled else 3) + extra_passes(inputs, plan)
    work += config.task_spec.needs_reference(config.trainer_args)
    work += inputs.teacher.parameters / shape.parameters if inputs.teacher else 0
    is_sharded = plan.strategy == "fsdp" and not config.lora.enabled
    updating = OPTIMIZER_BYTES * trained / (plan.shards if is_sharded else 1)
    updating /= 4 * CORE_BYTES_PER_SECOND if plan.offload and is_sharded else rates.memory_bytes
    reducing = _reducing_seconds(inputs, plan, trained) / 2  # Half of it hides behind computing.
    return work * forward_seconds(inputs, plan, examples) + _sampling(inputs, plan, examples) + updating + reducing


def _reducing_seconds(inputs: PlannerInputs, plan: Plan, trained: int) -> float:
    """For averaging the gradients: among the ranks of a replica, and then each shard among the replicas."""
    within = 8 * trained * (1 - 1 / plan.shards) / _link_bytes(inputs, plan, plan.shards)
    across = 8 * trained / plan.shards * (1 - 1 / plan.replicas)
    return within + across / _link_bytes(inputs, plan, plan.processes, is_shared=True)


def _layer_flops(inputs: PlannerInputs) -> tuple[float, float, float]:
    """For one token of the longest example in one layer: causal attention, its projections, and the feed-forward."""
    shape = inputs.shape
    queries = shape.heads * shape.head_dim
    attended = inputs.sizes.longest / inputs.config.task_spec.sequences_per_example
    projections = 4 * shape.hidden * (queries + shape.kv_heads * shape.head_dim)
    return 2 * attended * queries, projections, 2 * shape.hidden * shape.intermediate * (3 if shape.gated else 2)


def attention_share(inputs: PlannerInputs) -> float:
    """Of a layer's forward pass over the longest example."""
    flops = _layer_flops(inputs)
    return flops[0] / sum(flops)


def extra_passes(inputs: PlannerInputs, plan: Plan) -> float:
    """What a plan's memory savings cost, in forward passes."""
    flops = _layer_flops(inputs)
    if not plan.gradient_checkpointing:
        return plan.tiled_feed_forward * 2 / 3 * flops[2] / sum(flops)
    passes = 1 - plan.keeps_attention * attention_share(inputs)
    if plan.activation_offload:
        copying = kept_by_checkpoint(inputs, plan) / (1e9 * PCIE_GB_PER_SECOND)
        computing = sum(flops) / rates_of(inputs, plan).flops
        # The copies out hide behind the forward pass, and those back behind the longer backward pass.
        passes += COPYING_PASSES + max(0, copying / computing - 1) + max(0, copying / computing - 2)
    return passes


def forward_seconds(inputs: PlannerInputs, plan: Plan, examples: int) -> float:
    """For so many typical examples on one rank: the device's time, the host's or the links', whichever is longest."""
    shape = inputs.shape
    sizes = inputs.sizes
    rates = rates_of(inputs, plan)
    passes = math.ceil(examples / plan.micro_batch_size)
    tokens = examples * sizes.typical * (1 if plan.packing or plan.micro_batch_size == 1 else PADDING)
    tokens /= plan.context_parallel
    layers = shape.layers * (0.6 if shape.encoder_decoder else 1)
    queries = shape.heads * shape.head_dim
    keys = shape.kv_heads * shape.head_dim
    weights = shape.hidden * (2 * queries + 2 * keys + (3 if shape.gated else 2) * shape.intermediate)
    attended = sizes.typical / inputs.config.task_spec.sequences_per_example
    head = shape.vocab_size * sizes.longest_labels / sizes.longest
    flops = 2 * tokens * (layers * (weights + 2 * attended * queries) + head * shape.hidden)
    # Norms, activations, rotations and adapters compute little, but read and write each token's states.
    moved = tokens * plan.width * (layers * (40 * shape.hidden + 10 * shape.intermediate) + 4 * head)
    tower = shape.vision
    patches = tokens * tower.patches_per_token / (1 if inputs.config.train.vision == "all" else 2)  # Frozen: one way.
    flops += 2 * patches * tower.layers * tower.hidden * (6 * tower.hidden + 2 * tower.intermediate)
    moved += passes * plan.width * shape.parameters * (1 if plan.quantization == "none" else 2.25)
    device = flops / rates.flops + moved / rates.memory_bytes + tokens * _exchanging_seconds(inputs, plan)
    gathering = passes * _gathering_seconds(inputs, plan) if plan.strategy == "fsdp" else 0
    return max(device, passes * shape.layers * LAUNCH_SECONDS, gathering)


def _exchanging_seconds(inputs: PlannerInputs, plan: Plan) -> float:
    """For the ranks that share an example to exchange one token's states around each attention. Nothing hides it."""
    shape = inputs.shape
    ranks = plan.context_parallel
    states = 2 * (shape.heads + key_heads(shape, plan)) * shape.head_dim * plan.width * shape.layers
    return states * (1 - 1 / ranks) / _link_bytes(inputs, plan, ranks, is_shared=True)


def token_seconds(inputs: PlannerInputs, plan: Plan, sequences: int = 1) -> float:
    """For one more token of each of these sequences: the slowest of memory, arithmetic, the host and the links."""
    shape = inputs.shape
    rates = rates_of(inputs, plan)
    devices = max(1, plan.engine.gpus) if plan.engine else 1
    is_unpacked = plan.quantization != "none" and not plan.engine
    weights = plan.width * shape.parameters * (2.25 if is_unpacked else 1)
    cache = sequences * inputs.sizes.typical * cache_bytes_per_token(shape, plan.width)
    device = max((weights + cache) / rates.memory_bytes, 2 * sequences * shape.parameters / rates.flops) / devices
    gathers_each_token = plan.strategy == "fsdp" and not (plan.engine or plan.gathers_to_generate)
    has_graphs = plan.engine or (
        plan.cuda_graphs and plan.device == "cuda" and shape.packable and not gathers_each_token
    )
    host = shape.layers * (GRAPH_SECONDS if has_graphs else LAUNCH_SECONDS)
    return max(device, host, _gathering_seconds(inputs, plan) if gathers_each_token else 0)


def _gathering_seconds(inputs: PlannerInputs, plan: Plan) -> float:
    """For FSDP to bring all weights to one rank, once."""
    link = _link_bytes(inputs, plan, plan.shards)
    if plan.offload:
        link = min(link, PCIE_GB_PER_SECOND * 1e9 * plan.shards)
    return weight_bytes(inputs.shape, plan.quantization, plan.width) * (1 - 1 / plan.shards) / link


def _sampling(inputs: PlannerInputs, plan: Plan, completions: int) -> float:
    tokens = inputs.config.workload.generated_tokens
    if not tokens:
        return 0
    together = generation_batch(inputs.config.sampled_together, plan)
    passes = 1
    if engine := plan.engine:
        completions *= engine.gpus if engine.is_shared else plan.processes // inputs.machine.nodes
        room = engine.cache_gib * GIB / (inputs.sizes.typical * cache_bytes_per_token(inputs.shape, plan.width))
        together = max(1, min(completions, int(room)))
        passes = 2  # The trainer measures its gap to the engine.
    one_by_one = math.ceil(completions / together) * tokens * token_seconds(inputs, plan, together)
    return one_by_one + passes * forward_seconds(inputs, plan, share_of_batch(inputs, plan))
