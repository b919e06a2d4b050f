"""What a checkpoint costs, in host memory and in time."""

import math

from ftlaunch.config.schema import Config
from ftlaunch.data.batches import total_steps
from ftlaunch.model.shape import ModelShape
from ftlaunch.planning.memory import (
    GIB,
    offloaded_activation_bytes,
    offloaded_bytes,
    optimizer_bytes,
    trainable_parameters,
)
from ftlaunch.planning.plan import Plan, PlannerInputs, Weights, weight_width

SLOW_DISK_BYTES_PER_SECOND = 200e6
MOST_STEPS_WITH_EPISODES = 100
STORED_BYTES_PER_TOKEN = 70
"""As JSON: its id, its text, and two log-probabilities."""
HOST_RUNTIME_GIB = 3.0
"""What a worker on a GPU is allowed on the host: its libraries, the driver, and the piece that is being saved."""


def checkpoint_gib(config: Config, shape: ModelShape, weights: Weights) -> float:
    return trainable_parameters(config, shape) * (weight_width(weights) + optimizer_bytes(config, weights)) / GIB


def save_seconds(config: Config, shape: ModelShape, strategy: str, ranks: int) -> float:
    """Estimates a save, cautiously. FSDP's ranks each write a shard, except of adapters, which are never sharded."""
    writers = ranks if strategy == "fsdp" and not config.lora.enabled else 1
    return checkpoint_gib(config, shape, "fp32") * GIB / writers / SLOW_DISK_BYTES_PER_SECOND


def steps_between_checkpoints(config: Config) -> int | None:
    """Returns the most that there may be. Episodes are kept until a checkpoint covers them, so their steps are few."""
    return config.checkpoint.every_steps or (MOST_STEPS_WITH_EPISODES if config.workload.has_episodes else None)


def episodes_gib(inputs: PlannerInputs) -> float:
    """What stored episodes take at most: those since the checkpoint before the last, while a third is written."""
    config = inputs.config
    if not config.workload.has_episodes:
        return 0
    steps = min(3 * (steps_between_checkpoints(config) or 0), total_steps(config, inputs.sizes.examples))
    batches = math.ceil(steps / config.workload.steps_per_batch)
    return batches * config.sampled_together * inputs.sizes.longest * STORED_BYTES_PER_TOKEN / GIB


def disk_gib(inputs: PlannerInputs, weights: Weights, saved: int = 0) -> float:
    """What a run writes at most, beyond `saved` checkpoints that are there already."""
    config = inputs.config
    shape = inputs.shape
    # A new checkpoint is whole before the oldest goes, and a mirror holds on to the one that it is sending.
    copies = config.checkpoint.keep + 1 + config.train.keep_best + bool(config.checkpoint.mirror)
    result = weight_width(weights) * trainable_parameters(config, shape) + 2**20
    for_engine = 2 * result if config.uses_vllm else 0
    checkpoints = max(1, copies - saved) * checkpoint_gib(config, shape, weights)
    return checkpoints + (result + for_engine) / GIB + episodes_gib(inputs)


def host_gib_with_copy(inputs: PlannerInputs, plan: Plan) -> float:
    """What a node's workers hold on the host while a copy of the checkpoint is written from there."""
    nodes = inputs.machine.nodes
    is_sharded = plan.strategy == "fsdp" and not inputs.config.lora.enabled
    copy = checkpoint_gib(inputs.config, inputs.shape, plan.weights) / (nodes if is_sharded else 1)
    worker = HOST_RUNTIME_GIB if plan.device == "cuda" else plan.memory.estimate_gib
    worker += offloaded_activation_bytes(inputs, plan) / GIB
    offloaded = offloaded_bytes(inputs, plan) / GIB / nodes if plan.offload else 0
    return worker * (plan.processes // nodes) + offloaded + copy
