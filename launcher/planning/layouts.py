"""The ways to arrange a run's ranks: who shares an example, and who shares the weights."""

import math
from collections.abc import Iterator

from ftlaunch.findings import Finding, error
from ftlaunch.planning import choices
from ftlaunch.planning.plan import Layout, PlannerInputs, Strategy
from ftlaunch.planning.rules import check_strategy, requested_processes

FEWEST_SHARED_TOKENS = 512
"""Unasked, the plan gives no rank a smaller part of the longest example."""


def layouts(inputs: PlannerInputs, context: int) -> Iterator[Layout]:
    """Yields the layouts in which so many ranks share each example, the fastest first."""
    for strategy, processes in _strategies(inputs, context):
        for replicas in _replicas(inputs, strategy, processes):
            yield Layout(strategy, processes, context, replicas)


def first_context(inputs: PlannerInputs) -> int:
    """Returns how many ranks share an example, unless the plan finds that more must."""
    wanted = inputs.config.parallel.context
    return 1 if wanted == "auto" else wanted


def larger_contexts(inputs: PlannerInputs) -> list[int]:
    """Returns the numbers of ranks that the plan may choose to share an example. A user's own recipe must ask."""
    config = inputs.config
    is_free = config.parallel.context == "auto" and config.trainer.startswith("ftlaunch.")
    if not is_free or inputs.machine.device != "cuda" or why_not_context(inputs):
        return []
    most = min(_most_processes(inputs), inputs.sizes.longest // FEWEST_SHARED_TOKENS)
    return [context for context in range(2, most + 1) if inputs.shape.heads % context == 0]


def _most_processes(inputs: PlannerInputs) -> int:
    return (requested_processes(inputs) or max(1, len(inputs.machine.gpus))) * inputs.machine.nodes


def _strategies(inputs: PlannerInputs, context: int) -> list[tuple[Strategy, int]]:
    """Returns strategies with their numbers of processes. Only one node's GPUs may be left without a process."""
    config = inputs.config
    requested = requested_processes(inputs)
    most = _most_processes(inputs)
    busy = most
    if not requested and inputs.machine.nodes == 1 and context <= most:
        is_even = config.workload.has_only_full_batches
        shares = range(1, min(most // context, config.batch_size) + 1)
        busy = context * max(count for count in shares if not is_even or config.batch_size % count == 0)
        most -= most % context
    fewest = (requested or 1) * inputs.machine.nodes
    if config.strategy != "auto":
        return [(config.strategy, {"ddp": busy, "fsdp": most}.get(config.strategy, fewest))]
    if config.hardware.offload is True or config.parallel.replicas not in ("auto", 1):
        return [("fsdp", most)]
    return [("ddp" if busy > 1 else "single", busy), ("fsdp", most), ("device_map", fewest)]


def _replicas(inputs: PlannerInputs, strategy: Strategy, processes: int) -> list[int]:
    """Returns numbers of replicas, from one on each node down to one over all of them."""
    wanted = inputs.config.parallel.replicas
    nodes = inputs.machine.nodes
    if wanted != "auto":
        return [wanted]
    if strategy != "fsdp":
        return [1]
    return [count for count in range(nodes, 1, -1) if nodes % count == 0 and count < processes] + [1]


def check_layout(inputs: PlannerInputs, layout: Layout) -> Iterator[Finding]:
    if layout.context_parallel > 1:
        yield from _check_context(inputs, layout)
    if layout.replicas > 1:
        yield from _check_replicas(layout)
    yield from check_strategy(inputs, layout.strategy, layout.processes)


def why_not_context(inputs: PlannerInputs) -> str | None:
    """Returns what keeps ranks from sharing an example, however many they are."""
    config = inputs.config
    machine = inputs.machine
    if config.task_spec.generates or inputs.teacher:
        return f"{config.task} gives each rank examples of its own"
    if inputs.shape.vision.patches_per_token:
        return "examples with images are not packed"
    if not choices.choose_attention(inputs, choices.choose_precision(inputs)[0])[1]:
        return "it needs packed examples, and this model with these settings has padded ones"
    if config.trainer_args.get("neftune_noise_alpha"):
        return "NEFTune scales its noise by the tokens that a rank has"
    if machine.gpus and not machine.torch.nccl:
        return "on GPUs it needs NCCL"
    return None


def _check_context(inputs: PlannerInputs, layout: Layout) -> Iterator[Finding]:
    context = layout.context_parallel
    heads = inputs.shape.heads
    if why := why_not_context(inputs):
        yield error("strategy", f"parallel.context={context} cannot be used: {why}", "leave parallel.context out")
    elif heads % context or layout.processes % context:
        common = math.gcd(heads, layout.processes)
        fitting = [str(each) for each in range(1, common + 1) if common % each == 0]
        message = (
            f"parallel.context={context} must divide the model's {heads} attention heads "
            f"and the {layout.processes} process(es) of strategy={layout.strategy}"
        )
        fix = f"set parallel.context to {' or '.join(fitting)}"
        yield error("strategy", message, fix if heads % context else f"{fix}, or run a multiple of {context} processes")


def _check_replicas(layout: Layout) -> Iterator[Finding]:
    replicas = layout.replicas
    if layout.strategy != "fsdp":
        message = f"parallel.replicas={replicas} counts copies of shards, and strategy={layout.strategy} has none"
        yield error("strategy", message, "use strategy=fsdp, or leave parallel.replicas out")
    elif layout.processes % replicas or layout.processes == replicas:
        message = f"{layout.processes} process(es) cannot form parallel.replicas={replicas} equal groups of two or more"
        yield error("strategy", message, "leave parallel.replicas out; strategy=ddp gives each process a whole copy")
