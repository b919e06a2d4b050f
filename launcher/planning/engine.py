"""Where vLLM goes: onto a share of the trainer's GPUs, or onto some of its own."""

import math
from collections.abc import Iterator

from ftlaunch.findings import Finding, error
from ftlaunch.planning.memory import GIB, cache_bytes_per_token
from ftlaunch.planning.plan import EnginePlan, PlannerInputs

OVERHEAD_GIB = 2.5
"""On each GPU: vLLM's context, its activations, its CUDA graphs and the adapter."""
LARGEST_SHARE = 0.6
SHARE_OF_OWN_GPU = 0.9
FEWEST_SEQUENCES = 4
LONGEST_OBSERVATION = 1024
"""Allowed for in an environment's prompts, beyond the longest of its trial."""


def engine_candidates(inputs: PlannerInputs) -> Iterator[EnginePlan]:
    """Yields the ways to place vLLM, the fastest first.

    Sampling and training take turns, so a GPU that only one of them has is idle meanwhile.
    """
    config = inputs.config
    shape = inputs.shape
    gpus = inputs.machine.gpus
    longest = inputs.sizes.longest + LONGEST_OBSERVATION * bool(config.grpo.environment)
    length = min(longest, shape.max_positions or longest)
    on_node = math.ceil(config.sampled_together / inputs.machine.nodes)
    if config.generation.url or not gpus:
        width = 4 if config.train.precision in ("auto", "fp32") else 2
        yield EnginePlan(max_length=length, cache_gib=on_node * length * cache_bytes_per_token(shape, width) / GIB)
        return

    wanted = config.generation.gpus
    counts = [count for count in range(1, len(gpus) + 1) if shape.heads % count == 0]
    shared = [count for count in counts if len(gpus) % count == 0] if wanted in ("auto", 0) else []
    own = [count for count in counts if count < len(gpus) and wanted in ("auto", count)]
    width = 4 if config.train.precision == "fp32" else 2

    def placed(count: int, sequences: int, is_shared: bool) -> EnginePlan:
        cache_gib = sequences * length * cache_bytes_per_token(shape, width) / GIB
        needed = (shape.parameters * width / GIB + cache_gib) / count + OVERHEAD_GIB
        share = math.ceil(100 * needed / min(gpu.memory_gib for gpu in gpus)) / 100
        return EnginePlan(max_length=length, cache_gib=cache_gib, gpus=count, is_shared=is_shared, memory_share=share)

    for fraction in (1, 1 / 4, 0):
        for count in shared:
            plan = placed(count, max(FEWEST_SEQUENCES, math.ceil(fraction * on_node * count / len(gpus))), True)
            if plan.memory_share <= LARGEST_SHARE:
                yield plan
    for count in own:
        least = placed(count, FEWEST_SEQUENCES, is_shared=False)
        share = min(SHARE_OF_OWN_GPU, *(gpu.free_gib / gpu.memory_gib - 0.02 for gpu in gpus[-count:]))
        if least.memory_share <= share:
            spare_gib = (share - least.memory_share) * gpus[-1].memory_gib * count
            yield EnginePlan(
                max_length=length, cache_gib=least.cache_gib + spare_gib, gpus=count, memory_share=round(share, 2)
            )


def no_room_for_engine(inputs: PlannerInputs) -> Finding:
    weights = 2 * inputs.shape.parameters / GIB
    message = f"vLLM needs a copy of the weights ({weights:.1f} GiB) and its cache, and they do not fit beside training"
    if inputs.config.generation.gpus not in ("auto", 0):
        message += (
            f" with generation.gpus={inputs.config.generation.gpus}, which must divide {inputs.shape.heads} heads"
        )
    return error("engine", message, "use generation.engine=builtin, which samples from the trainer's own weights")


def check_engine(inputs: PlannerInputs) -> Iterator[Finding]:
    """Refuses adapters that vLLM cannot load."""
    lora = inputs.config.lora
    unloadable = {
        "lora.use_dora": lora.use_dora,
        "lora.modules_to_save": lora.modules_to_save,
        "lora.experts": lora.experts,
        "lora.init=loftq": lora.init == "loftq",
    }
    for key in (key for key, is_set in unloadable.items() if is_set and lora.enabled):
        yield error("engine", f"vLLM cannot be given an adapter with {key}", "use generation.engine=builtin")


def engine_reason(inputs: PlannerInputs, engine: EnginePlan) -> str:
    sizes = f"sequences of up to {engine.max_length:,} tokens and {engine.cache_gib:.1f} GiB of cache"
    if inputs.config.generation.url:
        return f"vLLM at {inputs.config.generation.url} samples; it must take {engine.max_length:,} tokens."
    if not engine.gpus:
        return f"vLLM samples on the CPU, with {sizes}."
    if engine.is_shared:
        each = f"one engine to every {engine.gpus} GPU(s)"
        return f"vLLM samples in {engine.memory_share:.0%} of each GPU, {each}, with {sizes}; training has the rest."
    return f"vLLM samples on {engine.gpus} GPU(s) of its own on each node, with {sizes}."
