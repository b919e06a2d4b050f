"""Other settings and machines, each tried on the planner before it is named."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from ftlaunch.config.keys import spelled
from ftlaunch.config.schema import Config
from ftlaunch.data.batches import total_steps
from ftlaunch.findings import Finding, Refusal, note
from ftlaunch.hardware.catalog import machine_named
from ftlaunch.planning.plan import Plan, PlannerInputs, with_batch_size
from ftlaunch.planning.planner import SATURATING_TOKENS, fits, make_plan
from ftlaunch.planning.speed import step_seconds

RENTABLE = ("rtx4090", "l40s", "a100-80gb", "h200")
RENTABLE_NODES = ("2x8xh100", "4x8xh100", "8x8xh100")
SHORTEST = 256
WORTHWHILE_GAIN = 1.5
FEWEST_STEPS = 100
Change = dict[str, Any]


def _plan_if_it_fits(inputs: PlannerInputs) -> Plan | None:
    try:
        plan = make_plan(inputs)[0]
    except Refusal:
        return None
    return plan if fits(plan) else None


def ways_to_fit(inputs: PlannerInputs) -> str:
    """The fix for a run that is too large."""
    ways = []
    if settings := _settings_that_fit(inputs):
        ways.append(f"it fits with {', or with '.join(settings)}")
    if machines := _machines_that_fit(inputs):
        ways.append(
            f"as it is, it fits on {' or '.join(machines)} (see `ftlaunch plan hardware.profile={machines[0]}`)"
        )
    return "; ".join(ways) or "use a smaller model, or several nodes"


def _settings_that_fit(inputs: PlannerInputs) -> list[str]:
    """The smallest sets of changes."""
    changes = list(_leaner_settings(inputs))
    for count in range(1, 5):
        found: dict[frozenset[str], str] = {}
        for some in combinations(changes, count):
            merged = {key: value for change in some for key, value in change.items()}
            is_new = len(merged) == sum(map(len, some)) and frozenset(merged) not in found
            if is_new and _plan_if_it_fits(_changed(inputs, merged)):
                found[frozenset(merged)] = _spelled(inputs.config, merged)
        if found:
            return list(found.values())[:3]
    return []


def _leaner_settings(inputs: PlannerInputs) -> Iterator[Change]:
    """Of those for one key, the mildest comes first."""
    config = inputs.config
    pinned = {
        "strategy": config.strategy,
        "train.gradient_checkpointing": config.train.gradient_checkpointing,
        "train.precision": config.train.precision,
        "train.weights": config.train.weights,
        "hardware.offload": config.hardware.offload,
        "hardware.processes": config.hardware.processes,
        "parallel.context": config.parallel.context,
        "parallel.replicas": config.parallel.replicas,
    }
    yield from ({key: "auto"} for key, value in pinned.items() if value != "auto")
    if not config.lora.enabled:
        yield {"lora.enabled": True}
        yield {"lora.enabled": True, "model.quantization": "4bit"}
    elif config.model.quantization != "4bit":
        yield {"model.quantization": "4bit"}
    length = 2 ** (_longest_sequence(inputs) - 1).bit_length()
    while (length := length // 2) >= SHORTEST:
        yield {"data.max_length": length}


def _longest_sequence(inputs: PlannerInputs) -> int:
    task = inputs.config.task_spec
    generated = inputs.config.workload.generated_tokens
    return (inputs.sizes.longest - generated) // task.sequences_per_example


def _changed(inputs: PlannerInputs, change: Change) -> PlannerInputs:
    config = inputs.config
    shape = inputs.shape
    sizes = inputs.sizes
    for key, value in change.items():
        section, _, name = key.rpartition(".")
        update = {section: replace(getattr(config, section), **{name: value})} if section else {name: value}
        config = replace(config, **update)
    if "lora.enabled" in change:  # The size of an adapter on all linear layers of a model like Llama.
        adapter = config.lora.r * shape.layers * (11 * shape.hidden + 3 * shape.intermediate)
        shape = replace(shape, adapter_parameters=adapter, sites=[*shape.sites, "adapters"])
        config = replace(config, train=replace(config.train, weights="auto"))
    if length := change.get("data.max_length"):
        longest = sizes.longest - (_longest_sequence(inputs) - length) * config.task_spec.sequences_per_example
        labels = min(sizes.longest_labels, longest)
        typical = min(sizes.typical, longest)
        sizes = replace(sizes, longest=longest, longest_labels=labels, typical=typical)
    return replace(inputs, config=config, shape=shape, sizes=sizes)


def _spelled(config: Config, change: Change) -> str:
    words = {key: spelled(value) for key, value in change.items()}
    if config.recipe in ("sft_full", "sft_lora") and words.keys() & {"lora.enabled", "model.quantization"}:
        words.pop("lora.enabled", None)  # A recipe brings the learning rate that suits it.
        words = {"recipe": "sft_qlora" if words.pop("model.quantization", None) else "sft_lora"} | words
    return " ".join(f"{key}={value}" for key, value in words.items())


def _machines_that_fit(inputs: PlannerInputs) -> list[str]:
    """The two with the least GPU memory, on which nothing has to be kept on the host."""
    config = replace(inputs.config, hardware=replace(inputs.config.hardware, host_memory_gib=None, processes="auto"))
    found = {}
    for card in RENTABLE:
        for name in (card, *(f"{count}x{card}" for count in (2, 4, 8))):
            machine = machine_named(name)
            assert machine
            plan = _plan_if_it_fits(replace(inputs, config=config, machine=machine, given_processes=None))
            if plan and not plan.offload:
                found[name] = sum(gpu.memory_gib for gpu in machine.gpus)
                break
    return sorted(found, key=found.__getitem__)[:2] or _nodes_that_fit(replace(inputs, config=config))


def _nodes_that_fit(inputs: PlannerInputs) -> list[str]:
    for name in RENTABLE_NODES:
        machine = machine_named(name)
        assert machine
        plan = _plan_if_it_fits(replace(inputs, machine=machine, given_processes=None))
        if plan and not plan.offload:
            return [name]
    return []


def check_batch(inputs: PlannerInputs, plan: Plan) -> list[Finding]:
    """Says so when the default batch leaves the GPUs waiting for the host, and the data has room for a larger one."""
    config = inputs.config
    sizes = inputs.sizes
    if plan.device != "cuda" or config.train.batch_size or config.task_spec.generates:
        return []
    gains = {}
    tokens = 1024
    while (tokens := 2 * tokens) <= SATURATING_TOKENS["cuda"] * max(1, len(inputs.machine.gpus)):
        train = replace(config.train, batch_tokens=tokens, max_steps=None)
        larger = replace(inputs, config=with_batch_size(replace(config, train=train), sizes))
        if total_steps(larger.config, sizes.examples) >= FEWEST_STEPS and (other := _plan_if_it_fits(larger)):
            gains[tokens] = _examples_per_second(larger, other) / _examples_per_second(inputs, plan)
    if (best := max(gains.values(), default=0)) < WORTHWHILE_GAIN:
        return []
    tokens = next(each for each, gain in gains.items() if gain >= 0.85 * best)
    message = (
        f"the default batch has about {config.batch_size * sizes.typical:,} tokens, too few to keep the GPUs busy; "
        f"a larger one would pass over the data an estimated {gains[tokens]:.1f} times as fast"
    )
    return [
        note("small_batch", message, f"use train.batch_tokens={tokens}; its fewer steps may want a higher train.lr")
    ]


def _examples_per_second(inputs: PlannerInputs, plan: Plan) -> float:
    return inputs.config.batch_size / step_seconds(inputs, plan)
