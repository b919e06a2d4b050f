"""What a checkpoint costs, in host memory and in time."""

from ftlaunch.config.schema import Config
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
HOST_RUNTIME_GIB = 3.0
"""What a worker on a GPU is allowed on the host: its libraries, the driver, and the piece that is being saved."""


def checkpoint_gib(config: Config, shape: ModelShape, weights: Weights) -> float:
    return trainable_parameters(config, shape) * (weight_width(weights) + optimizer_bytes(config, weights)) / GIB


def save_seconds(config: Config, shape: ModelShape, strategy: str, ranks: int) -> float:
    """Estimates a save, cautiously. FSDP's ranks each write a shard, except of adapters, which are never sharded."""
    writers = ranks if strategy == "fsdp" and not config.lora.enabled else 1
    return checkpoint_gib(config, shape, "fp32") * GIB / writers / SLOW_DISK_BYTES_PER_SECOND


def disk_gib(config: Config, shape: ModelShape, weights: Weights, saved: int = 0) -> float:
    """What checkpoints and the result take at most, beyond `saved` checkpoints that are there already."""
    # A new checkpoint is whole before the oldest goes, and a mirror holds on to the one that it is sending.
    copies = config.checkpoint.keep + 1 + config.train.keep_best + bool(config.checkpoint.mirror)
    result = weight_width(weights) * trainable_parameters(config, shape) + 2**20
    return max(1, copies - saved) * checkpoint_gib(config, shape, weights) + result / GIB


def host_gib_with_copy(inputs: PlannerInputs, plan: Plan) -> float:
    """What a node's workers hold on the host while a copy of the checkpoint is written from there."""
    nodes = inputs.machine.nodes
    is_sharded = plan.strategy == "fsdp" and not inputs.config.lora.enabled
    copy = checkpoint_gib(inputs.config, inputs.shape, plan.weights) / (nodes if is_sharded else 1)
    worker = HOST_RUNTIME_GIB if plan.device == "cuda" else plan.memory.estimate_gib
    worker += offloaded_activation_bytes(inputs, plan) / GIB
    offloaded = offloaded_bytes(inputs, plan) / GIB / nodes if plan.offload else 0
    return worker * (plan.processes // nodes) + offloaded + copy
