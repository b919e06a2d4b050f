"""How a run is computed. Of a plan, only precision, weights and quantization change what is learned beyond rounding."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ftlaunch.config.schema import Config
from ftlaunch.data.summary import DataSummary
from ftlaunch.hardware.machine import Machine
from ftlaunch.model.shape import ModelShape

FORMAT = 3
ASSUMED_EXAMPLES = 1000
Precision = Literal["bf16", "fp16", "fp32"]
Weights = Literal["fp32", "bf16"]
Strategy = Literal["single", "ddp", "fsdp", "device_map"]


class Layout(NamedTuple):
    """The fields of a plan that say how its ranks are arranged."""

    strategy: Strategy
    processes: int
    context_parallel: int = 1
    replicas: int = 1


@dataclass(frozen=True)
class Memory:
    """Peak use and what there is, per device."""

    estimate_gib: float = 0.0
    available_gib: float = 0.0
    measured_gib: float | None = None
    """On a GPU, the peak in the rehearsal of the longest micro-batch. None until this plan has been rehearsed."""


@dataclass(frozen=True, kw_only=True)
class EnginePlan:
    """How vLLM is started."""

    max_length: int
    cache_gib: float
    gpus: int = 0
    """Over which one engine spreads the model; 0 on a CPU, or for a server that the user runs."""
    is_shared: bool = False
    """Each of the trainer's GPUs is also part of an engine. Otherwise a node has one engine, on its last GPUs."""
    memory_share: float = 0.0
    """Of each of its GPUs."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    format: int = FORMAT
    strategy: Strategy
    processes: int
    """Over all nodes."""
    context_parallel: int = 1
    """How many neighbouring ranks share each example."""
    replicas: int = 1
    """Under FSDP, the copies of the sharded weights. Each lies on neighbouring ranks."""
    device: Literal["cuda", "mps", "cpu"]
    precision: Precision
    weights: Weights = "fp32"
    """The type of the weights that are trained, of their gradients, and of AdamW's state."""
    quantization: str
    attention: str = "sdpa"
    packing: bool = False
    micro_batch_size: int = 1
    token_budget: int = 1
    """Most tokens in one forward pass, over the ranks that share it; a longer example goes alone."""
    gradient_checkpointing: bool = False
    keeps_attention: bool = False
    """The checkpoints are selective: they also keep attention's output."""
    activation_offload: bool = False
    """What the checkpoints keep waits in host memory."""
    tiled_feed_forward: bool = False
    wide_head: bool = False
    """The fused head takes chunks that are large enough for a GPU's full speed."""
    offload: bool = False
    deterministic: bool = True
    compile: bool = False
    gpus: int = 0
    """How many GPUs `device_map` spreads over, the freest first; 0 for all."""
    background_saves: bool = False
    """The host has room for a copy of the checkpoint, which is written while training goes on."""
    cuda_graphs: bool = True
    """Whether the built-in generator may capture its decoding step."""
    gathers_to_generate: bool = False
    """Under FSDP, each rank has room to hold all weights while it generates. Otherwise each token gathers them."""
    engine: EnginePlan | None = None
    """Set where vLLM samples."""
    backend: str | None = None
    threads: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    memory: Memory = Memory()
    reasons: list[str] = field(default_factory=list)

    @property
    def layout(self) -> Layout:
        return Layout(self.strategy, self.processes, self.context_parallel, self.replicas)

    @property
    def data_parallel(self) -> int:
        """Into how many shares a batch is dealt."""
        return self.processes // self.context_parallel

    @property
    def shards(self) -> int:
        """Under FSDP, over how many ranks one copy of the weights is spread."""
        return self.processes // self.replicas

    @property
    def has_joint_passes(self) -> bool:
        """Whether ranks wait for each other inside a pass. One that runs out of memory there cannot try again."""
        return self.strategy == "fsdp" or self.context_parallel > 1

    @property
    def can_resize_weights(self) -> bool:
        """Whether an embedding can grow once it is loaded. A sharded one cannot."""
        return self.strategy != "fsdp"

    @property
    def width(self) -> int:
        """Bytes of a number in this precision."""
        return 4 if self.precision == "fp32" else 2


def weight_width(weights: Weights) -> int:
    """Bytes of a trained weight."""
    return 4 if weights == "fp32" else 2


@dataclass(frozen=True, kw_only=True)
class ExampleSizes:
    """The examples, and their sizes in tokens. A preference pair is one; so is a prompt with one completion."""

    longest: int
    longest_labels: int
    typical: int
    examples: int = ASSUMED_EXAMPLES
    held_out: int = 0


@dataclass(frozen=True, kw_only=True)
class PlannerInputs:
    """All that the planner knows."""

    config: Config
    machine: Machine
    shape: ModelShape
    sizes: ExampleSizes
    given_processes: int | None = None
    """Ranks per node that torchrun or SLURM started, which the plan must adopt."""
    teacher: ModelShape | None = None


def sizes_of(config: Config, shape: ModelShape, data: DataSummary | None) -> ExampleSizes:
    """Sizes the examples. Without data, each is taken to be as long as it may be."""
    task = config.task_spec
    limit = config.data.max_length or min(shape.max_positions or 2048, 512 if task.generates else 2048)
    longest, labels = (data.longest, data.longest_labels) if data else (limit, limit)
    added = data.added_prompt_tokens if data else 0
    longest = task.sequences_per_example * (longest + added)
    labels = task.sequences_per_example * labels
    typical = data.mean_length + added if data else longest
    if task.generates:
        labels = config.workload.generated_tokens
        longest = longest + labels
        typical = typical + labels
    sizes = ExampleSizes(longest=longest, longest_labels=labels, typical=math.ceil(min(typical, longest)))
    return replace(sizes, examples=data.train, held_out=data.eval) if data else sizes


def with_weights_of(inputs: PlannerInputs, earlier: Plan) -> PlannerInputs:
    """Pins `train.weights` to an earlier plan's choice, which a run keeps to its end."""
    config = inputs.config
    if config.train.weights != "auto":
        return inputs
    return replace(inputs, config=replace(config, train=replace(config.train, weights=earlier.weights)))


def with_batch_size(config: Config, sizes: ExampleSizes) -> Config:
    """Turns `train.batch_tokens` into a number of examples; for GRPO, of whole groups."""
    if not config.train.batch_tokens:
        return config
    group = config.workload.group_size
    size = group * max(1, round(config.train.batch_tokens / sizes.typical / group))
    return replace(config, train=replace(config.train, batch_size=size))
