"""Peak memory per device, from a model's shape alone. `scripts/bench_memory.py` holds it against measurements."""

import math
from dataclasses import astuple, dataclass, replace

from ftlaunch.compute.limits import (
    BLOCK_QUERIES,
    FUSED_HEAD_ELEMENTS,
    MOST_KEPT_KEYS,
    MOST_QUERIES,
    TILE_TOKENS,
    UPDATE_CHUNK,
    head_chunk_elements,
    kept_head_rows,
)
from ftlaunch.config.schema import Config
from ftlaunch.hardware.builds import version_of
from ftlaunch.model.shape import ModelShape
from ftlaunch.planning import kernels
from ftlaunch.planning.plan import Plan, PlannerInputs, Weights, weight_width

GIB = 2**30
QUANTIZED_BYTES = {"8bit": 1.01, "4bit": 0.52}
PACKED_BYTES = 0.5
"""Of a 4-bit weight, without its scales."""
# The CUDA context with its workspaces; on a CPU, the interpreter with its libraries.
RUNTIME_BYTES = {"cuda": 0.8 * GIB, "mps": 0.6 * GIB, "cpu": 0.52 * GIB}
NCCL_BYTES = 0.7 * GIB
BITSANDBYTES_IMPORTED_BYTES = 0.16 * GIB
BITSANDBYTES_IN_USE_BYTES = 0.25 * GIB
ALLOCATOR_SLACK = 1.1
UNEVEN_HEAP_SLACK = 0.4
DIVERGENCE_BYTES = 28
"""For each logit of a chunk: both distributions, the terms of their divergence, and the gradient, in fp32."""
ADAPTED_EXPERT_COPIES = 2
MULTIPROCESSORS = 132
"""An H100's. Few GPUs have more."""
UPDATE_BYTES = 28
"""For each number in a chunk of bf16 weights that is being updated: its fp32 copies, and its random bits."""
GATHERED_LAYERS = 3
"""FSDP holds the layer at work, the buffer that it came in, and the next one's."""


@dataclass(frozen=True)
class Estimate:
    """In bytes."""

    weights: float
    gradients_and_optimizer: float
    working: float
    """Activations and logits, or the generation cache, whichever is more."""
    runtime: float

    @property
    def gib(self) -> float:
        return float(sum(astuple(self))) / GIB

    @property
    def least_gib(self) -> float:
        """Without what is only allowed for. Between this and `gib`, a GPU's rehearsal decides."""
        return self.gib - (self.working * (1 - 1 / ALLOCATOR_SLACK) + self.runtime / 2) / GIB


def trainable_parameters(config: Config, shape: ModelShape) -> int:
    return shape.adapter_parameters if config.lora.enabled else shape.parameters - shape.frozen_parameters


def host_gib(inputs: PlannerInputs) -> float:
    machine = inputs.machine
    return inputs.config.hardware.host_memory_gib or machine.host_free_gib or machine.host_memory_gib


def share_of_batch(inputs: PlannerInputs, plan: Plan) -> int:
    return math.ceil(inputs.config.batch_size / plan.data_parallel)


def estimate(inputs: PlannerInputs, plan: Plan) -> Estimate:
    config = inputs.config
    shape = inputs.shape
    trainable = trainable_parameters(config, shape)
    width = weight_width(plan.weights)
    weights = _frozen_bytes(inputs, plan) + width * trainable
    training = trainable * (width + optimizer_bytes(config, plan.weights))
    working = max(_training_pass(inputs, plan), _generation(inputs, plan))

    if plan.weights == "bf16":
        working = max(working, UPDATE_BYTES * min(UPDATE_CHUNK, shape.vocab_size * shape.hidden))
    if plan.strategy == "ddp":
        training += width * trainable  # the buckets that gradients are reduced in
    if plan.strategy == "device_map":
        devices = plan.gpus or max(1, len(inputs.machine.gpus))
        logits = _logits(inputs, plan)
        weights = weights / devices
        training = training / devices
        working = working / devices + logits
    resident = 0 if plan.offload else 1 / plan.shards
    if plan.strategy == "fsdp" and config.lora.enabled:
        sharded = frozen_shard_bytes(shape, plan)
        weights += sharded * (resident - 1 + GATHERED_LAYERS / max(1, shape.layers))
    elif plan.strategy == "fsdp":
        loading = weights / plan.shards  # Shards pass through the device even on their way to the host.
        layer = (shape.parameters - shape.embedding_parameters) / max(1, shape.layers)
        gathered = GATHERED_LAYERS * layer + shape.embedding_parameters
        training = training * resident + gathered * 4
        weights = max(weights * resident + gathered * plan.width, loading - training - working)
    if inputs.teacher:  # Each rank holds all of it.
        weights += weight_bytes(inputs.teacher, config.distill.quantization, plan.width)
    if _has_fp32_states(inputs, plan):
        working += 2 * shape.parameters  # autocast's copies of the master weights
    runtime = RUNTIME_BYTES[plan.device] + NCCL_BYTES * (plan.backend == "nccl") + _flash_workspace(inputs, plan)
    if plan.quantization != "none":
        runtime += BITSANDBYTES_IN_USE_BYTES
    elif config.task_spec.imports_bitsandbytes:
        runtime += BITSANDBYTES_IMPORTED_BYTES
    # The host's heap also fragments, the more so as passes differ in size.
    unevenness = 1 - inputs.sizes.typical / inputs.sizes.longest
    slack = ALLOCATOR_SLACK + UNEVEN_HEAP_SLACK * unevenness * (plan.device == "cpu")
    return Estimate(weights, training, working * slack, runtime)


def optimizer_bytes(config: Config, weights: Weights) -> float:
    """State per trainable parameter. Paged state counts too: paging it out at every step is too slow to plan on."""
    name = str(config.all_trainer_args.get("optim", "adamw"))
    if "sgd" in name or "adafactor" in name:
        return 0.1
    reference = 4 if config.trainer_args.get("sync_ref_model") else 0  # It is kept with the optimizer's state.
    return (1 if "lion" in name else 2) * (1.02 if "8bit" in name else weight_width(weights)) + reference


def _frozen_bytes(inputs: PlannerInputs, plan: Plan) -> float:
    config = inputs.config
    shape = inputs.shape
    if not config.lora.enabled:
        reference = plan.width * shape.parameters if config.task_spec.needs_reference(config.trainer_args) else 0
        return reference + weight_width(plan.weights) * shape.frozen_parameters
    return weight_bytes(shape, plan.quantization, plan.width)


def weight_bytes(shape: ModelShape, quantization: str, width: int) -> float:
    quantized = shape.linear_parameters + shape.expert_parameters * (quantization == "4bit")
    return QUANTIZED_BYTES.get(quantization, width) * quantized + width * (shape.parameters - quantized)


def frozen_shard_bytes(shape: ModelShape, plan: Plan) -> float:
    """What FSDP shards under an adapter, over all ranks. Each has the rest whole: embeddings, towers and scales."""
    width = PACKED_BYTES if plan.quantization == "4bit" else plan.width
    return width * (shape.linear_parameters + shape.expert_parameters)


def offloaded_bytes(inputs: PlannerInputs, plan: Plan) -> float:
    """What FSDP keeps in host memory if it offloads, over all ranks."""
    if inputs.config.lora.enabled:
        return plan.replicas * frozen_shard_bytes(inputs.shape, plan)
    whole = estimate(inputs, replace(plan, strategy="single", processes=1, replicas=1))
    return plan.replicas * (whole.weights + whole.gradients_and_optimizer)


def tokens_per_pass(inputs: PlannerInputs, plan: Plan) -> int:
    """On one rank."""
    longest = inputs.sizes.longest
    return math.ceil(max(longest, min(plan.token_budget, plan.micro_batch_size * longest)) / plan.context_parallel)


def key_heads(shape: ModelShape, plan: Plan) -> int:
    """Over the ranks that share an example. Those that have queries for the same key head each get a copy."""
    return math.lcm(shape.kv_heads, plan.context_parallel)


def _has_fp32_states(inputs: PlannerInputs, plan: Plan) -> bool:
    """Whether autocast works on master weights. The states between layers are then fp32 too."""
    is_cast_by_fsdp = plan.strategy == "fsdp" and plan.precision == "bf16"
    has_masters = not inputs.config.lora.enabled and plan.weights == "fp32"
    return has_masters and plan.precision != "fp32" and not is_cast_by_fsdp


def _training_pass(inputs: PlannerInputs, plan: Plan) -> float:
    shape = inputs.shape
    per_layer = _saved_by_layer(inputs, plan)
    layers = shape.layers * (0.6 if shape.encoder_decoder else 1)  # each token passes through one of the two stacks
    if plan.gradient_checkpointing:
        # On a CPU, each layer's saved input splits the heap, and the gaps between them are only partly used again.
        live_layers = 2 + layers / 8 if plan.device == "cpu" else 2
        waiting_layers = 1 if plan.activation_offload else layers  # One is on its way back from the host.
        per_token = live_layers * per_layer + waiting_layers * kept_by_checkpoint(inputs, plan)
    else:
        per_token = (layers + 1) * per_layer
        if _copies_of_experts(inputs, plan):  # Such experts are always computed again.
            per_token -= (layers - 1) * plan.width * _saved_by_experts(inputs, plan)
    per_token += shape.vision.patches_per_token * _per_patch(inputs, plan)
    dequantized = 2 * plan.width * shape.hidden * shape.intermediate * (plan.quantization != "none")
    copies = max(dequantized, _copies_of_experts(inputs, plan))
    tokens = tokens_per_pass(inputs, plan)
    logits = _logits(inputs, plan)
    tile = _tile(inputs, plan)
    if plan.gradient_checkpointing and plan.device == "cuda":
        # The second live layer is room for attention's gradients. A tile, and a frozen head's chunks, use it first.
        room = tokens * per_layer
        tile = max(0, tile - room)
        logits = max(0, logits - room - tile) if _has_frozen_fused_head(inputs, plan) else logits
    return tokens * per_token + logits + copies + tile


def _has_frozen_fused_head(inputs: PlannerInputs, plan: Plan) -> bool:
    return inputs.config.lora.enabled and kernels.HEAD.is_planned(inputs, plan)


def kept_by_checkpoint(inputs: PlannerInputs, plan: Plan) -> float:
    """What a layer under gradient checkpointing keeps of each token."""
    shape = inputs.shape
    saved_input = shape.hidden * (4 if _has_fp32_states(inputs, plan) or plan.device == "cpu" else plan.width)
    return saved_input + plan.keeps_attention * shape.heads * (plan.width * shape.head_dim + 4)


def offloaded_activation_bytes(inputs: PlannerInputs, plan: Plan) -> float:
    """What one worker's checkpoints take of the host's memory."""
    kept = inputs.shape.layers * tokens_per_pass(inputs, plan) * kept_by_checkpoint(inputs, plan)
    return kept * plan.activation_offload


def _tile(inputs: PlannerInputs, plan: Plan) -> float:
    """One tile's gate, up and their product, with a gradient or an activation for each."""
    tokens = min(TILE_TOKENS, tokens_per_pass(inputs, plan))
    return 5 * plan.width * tokens * inputs.shape.intermediate * plan.tiled_feed_forward


def _flash_workspace(inputs: PlannerInputs, plan: Plan) -> float:
    """FlashAttention's backward pass sums the queries' gradient in fp32; if deterministic, for each thread block."""
    if not kernels.VARLEN.is_planned(inputs, plan):
        return 0
    shape = inputs.shape
    copies = shape.heads / plan.context_parallel + MULTIPROCESSORS * plan.deterministic
    return 4 * shape.head_dim * copies * min(inputs.sizes.longest, MOST_QUERIES)


def _copies_of_experts(inputs: PlannerInputs, plan: Plan) -> float:
    """A layer's fused experts are unpacked, or added to their adapter, all at once. An adapter also has a gradient."""
    shape = inputs.shape
    lora = inputs.config.lora
    is_adapted = lora.enabled and lora.experts
    is_packed = plan.quantization == "4bit"
    if not (is_adapted or is_packed):
        return 0
    return plan.width * shape.expert_parameters / max(1, shape.layers) * (ADAPTED_EXPERT_COPIES if is_adapted else 1)


def _per_patch(inputs: PlannerInputs, plan: Plan) -> float:
    """A patch's pixels, and its states in the vision tower. Some models return those of every layer."""
    tower = inputs.shape.vision
    layer = plan.width * (12 * tower.hidden + 3 * tower.intermediate)
    live_layers = 0.6
    if inputs.config.train.vision == "all":
        live_layers = 2 if plan.gradient_checkpointing else tower.layers + 1
    return (4 + plan.width) * tower.patch_values + plan.width * tower.layers * tower.hidden + live_layers * layer


def _saved_by_layer(inputs: PlannerInputs, plan: Plan) -> float:
    """What one layer keeps of each token for the backward pass."""
    shape = inputs.shape
    lora = inputs.config.lora
    used = kernels.kernels_of(inputs, plan)
    # Two norms keep their input, and the layers after them its output: under autocast, each of the five a copy.
    shares_inputs = kernels.FEED_FORWARD in used and kernels.SHARED_INPUTS in used
    outputs = (5 if _has_fp32_states(inputs, plan) and not shares_inputs else 2) * plan.width
    if kernels.NORMS in used:
        norms = shape.hidden * (outputs + 2 * (4 if _has_fp32_states(inputs, plan) else plan.width))
    else:
        norms = shape.hidden * (outputs + 2 * (4 if lora.enabled else 4 + plan.width))
    feed_forward = shape.intermediate * (4 if shape.gated else 5)
    if kernels.FEED_FORWARD in used:
        feed_forward = 0 if plan.tiled_feed_forward else 2 * shape.intermediate
    if shape.expert_parameters:
        feed_forward = _saved_by_experts(inputs, plan)
    saved = norms + plan.width * (_saved_by_attention(inputs, plan) + feed_forward)
    if plan.context_parallel > 1:  # Attention's output is kept before the ranks exchange it, and after.
        saved += plan.width * shape.heads * shape.head_dim
    # MPS trains through SDPA's plain form, which keeps all scores too.
    if plan.attention == "eager" or plan.device == "mps" or (shape.dropout and plan.device == "cpu"):
        saved += shape.heads * inputs.sizes.longest * (4 + plan.width * (2 if shape.dropout else 0.5))
    if shape.dropout:
        saved += 2 * shape.hidden * plan.width
    if lora.enabled and (lora.dropout or lora.use_dora) and kernels.LORA not in used:
        saved += (6 * shape.hidden + shape.intermediate) * (plan.width + 1)
    return saved


def _saved_by_experts(inputs: PlannerInputs, plan: Plan) -> int:
    """In numbers for each token. Every expert that it is sent to gets a copy of it, and returns one."""
    shape = inputs.shape
    lora = inputs.config.lora
    copies = shape.experts_per_token * shape.hidden
    if not kernels.EXPERTS.is_planned(inputs, plan):
        return 4 * shape.intermediate + 3 * copies
    if lora.enabled and not lora.experts:  # Only the layer at work holds copies.
        return 2 * shape.intermediate + 3 * copies // shape.layers
    return 3 * shape.intermediate + copies + 2 * copies // shape.layers


def _saved_by_attention(inputs: PlannerInputs, plan: Plan) -> float:
    """In numbers for each token: its query, key, value and output, and what the kernel adds to those."""
    shape = inputs.shape
    used = kernels.kernels_of(inputs, plan)
    queries = shape.heads * shape.head_dim
    keys = key_heads(shape, plan) * shape.head_dim
    if kernels.BLOCKS in used:
        kept = min(inputs.sizes.longest, MOST_KEPT_KEYS)
        return 2 * queries + 2 * keys + shape.heads * kept * (kept + BLOCK_QUERIES) / 2 / inputs.sizes.longest
    if kernels.VARLEN in used and not shape.dropout:
        takes_grouped_keys = version_of(inputs.machine.torch.version) >= (2, 13)
        return 2 * queries + 2 * (keys if takes_grouped_keys else queries)
    return 3 * queries + 2 * keys if plan.packing else 2 * queries + 2 * max(keys, queries // 2)


def _logits(inputs: PlannerInputs, plan: Plan) -> float:
    shape = inputs.shape
    sizes = inputs.sizes
    if inputs.config.task_spec.gives_scores:
        return 0
    is_trained = not inputs.config.lora.enabled or shape.saves_head
    tokens = tokens_per_pass(inputs, plan)
    labels = min(tokens, sizes.longest_labels * min(plan.micro_batch_size, math.ceil(tokens / sizes.typical)))
    head_gradient = weight_width(plan.weights) * shape.vocab_size * shape.hidden * is_trained
    if inputs.teacher:
        chunk = min(labels * shape.vocab_size, FUSED_HEAD_ELEMENTS[plan.device])
        return chunk * DIVERGENCE_BYTES + labels * inputs.teacher.hidden * plan.width + head_gradient
    if kernels.HEAD not in kernels.kernels_of(inputs, plan):
        return labels * shape.vocab_size * (8 + plan.width) + head_gradient
    kept = min(labels, kept_head_rows(shape.hidden)) * shape.vocab_size * plan.width * is_trained
    chunk = min(labels * shape.vocab_size, head_chunk_elements(plan.device, shape.vocab_size, plan.wide_head))
    return chunk * (4 + plan.width * (2 if plan.device == "cuda" else 1)) + kept + head_gradient


def _generation(inputs: PlannerInputs, plan: Plan) -> float:
    """The built-in generator's cache, its sampler's tables, and any copy of the weights that it works on."""
    if not inputs.config.workload.generated_tokens or plan.engine:
        return 0
    shape = inputs.shape
    sequences = generation_batch(inputs.config.sampled_together, plan)
    cache = cache_bytes_per_token(shape, plan.width) * (1 + 2 / max(1, shape.layers)) * inputs.sizes.longest
    gathered = weight_bytes(shape, plan.quantization, plan.width) if plan.gathers_to_generate else 0
    return sequences * (cache + 24 * shape.vocab_size) + gathered


def cache_bytes_per_token(shape: ModelShape, width: int) -> int:
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * width


def generation_batch(batch_size: int, plan: Plan) -> int:
    """Sequences sampled together. They need far less memory than a training pass, and shrink with it."""
    return min(math.ceil(batch_size / plan.processes), 16 * plan.micro_batch_size)
