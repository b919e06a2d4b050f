"""Turns a plain tree of values into a `Config`, or refuses it with every mistake at once."""

import dataclasses
import json
import operator
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter

from ftlaunch.config.drill import parse_drills
from ftlaunch.config.keys import all_keys, alternatives, choices_of, describe_type, flatten
from ftlaunch.config.peers.tools import hint_for
from ftlaunch.config.schema import COLUMN_ROLES, TRAINER_NAMES, Config, DataConfig, DistillSettings, GenerationConfig
from ftlaunch.findings import Finding, Refusal, did_you_mean, error, nearest

BOUNDS = {
    "min": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "max": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
WITHOUT_VLLM = (GenerationConfig(), GenerationConfig(engine="builtin"))
# Names that people try, beside those in the tables of other tools' keys.
FAMILIAR_NAMES = {"steps": "train.max_steps", "rank": "lora.r", "save_steps": "checkpoint.every_steps"}


def build_config(tree: Mapping[str, Any]) -> Config:
    findings: list[Finding] = []
    config: Config = _build_section(Config, tree, "", findings)
    if config.workload.has_episodes and not (config.grpo.rewards or config.grpo.environment):
        config = dataclasses.replace(config, grpo=dataclasses.replace(config.grpo, rewards=["correct_answer"]))
    findings += _contradictions(config)
    if findings:
        raise Refusal(*findings)
    return config


def _build_section(section: Any, tree: Mapping[str, Any], prefix: str, findings: list[Finding]) -> Any:
    fields = {field.name: field for field in dataclasses.fields(section)}
    values = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if name not in fields:
            unknown = flatten(value, f"{key}.") if isinstance(value, dict) and value else [key]
            findings += [_unknown_key(each, [prefix + sibling for sibling in fields]) for each in unknown]
            continue
        field = fields[name]
        if name == "response":
            value = _columns_as_template(value)
        try:
            values[name] = _convert(value, field.type, key, findings)
        except ValueError:
            findings.append(_wrong_type(key, value, field.type))
        else:
            findings += _out_of_range(key, values[name], field.metadata)
    return section(**values)


def _columns_as_template(response: Any) -> Any:
    """Turns a list of columns into the template of one JSON object with those fields."""
    if isinstance(response, str) and re.fullmatch(r"\[[^{}]+\]", response):
        response = [name.strip().strip("'\"") for name in response[1:-1].split(",")]
    if not (isinstance(response, list) and response):
        return response
    return "{" + ", ".join(f"{json.dumps(str(name), ensure_ascii=False)}: {{{name}}}" for name in response) + "}"


def _convert(value: Any, annotation: Any, key: str, findings: list[Finding]) -> Any:
    """Validates with pydantic, after reading null as empty, one value as a list of one, and choices in any case."""
    origin = get_origin(annotation)
    options = alternatives(annotation)
    if dataclasses.is_dataclass(annotation):
        return _build_section(annotation, _convert(value, dict[Any, Any], key, findings), f"{key}.", findings)
    if origin is list:
        items = value if isinstance(value, list) else [] if value is None else [value]
        return [_convert(item, get_args(annotation)[0], f"{key}[{i}]", findings) for i, item in enumerate(items)]
    if isinstance(value, bool) and bool not in options:  # pydantic would take it for a number.
        raise ValueError
    if str(value).lower() in choices_of(annotation):
        return str(value).lower()
    if isinstance(value, str) and int in options:  # pydantic would not read `1e3` as a whole number.
        value = float(value)
    if isinstance(value, float) and {int, float} <= set(options) and value.is_integer():
        value = int(value)
    return _adapter(annotation).validate_python({} if origin is dict and value is None else value)


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))


def _unknown_key(key: str, siblings: list[str]) -> Finding:
    leaf = key.rpartition(".")[2]
    same_leaf = [known for known in all_keys() if known.endswith(f".{leaf}")]
    if not (same_leaf or leaf in FAMILIAR_NAMES) and (hint := hint_for(leaf)):
        return error("config", f"there is no setting {key}", hint)
    close = key.removesuffix(leaf) + (nearest(leaf, [sibling.rpartition(".")[2] for sibling in siblings]) or "")
    meant = (
        FAMILIAR_NAMES.get(leaf)
        or ("." in key and nearest(key, same_leaf))
        or next(iter(same_leaf), None)
        or (close in siblings and close)
        or nearest(key, [*all_keys(), f"trainer_args.{leaf}"] if key.startswith("trainer") else all_keys())
    )
    fix = f"did you mean {meant}?" if meant else "`ftlaunch --help` lists every key"
    return error("config", f"there is no setting {key}", fix)


def _wrong_type(key: str, value: Any, annotation: Any) -> Finding:
    if dataclasses.is_dataclass(annotation):
        first = dataclasses.fields(annotation)[0].name
        return error("config", f"{key} is a group of settings, not one value", f"did you mean {key}.{first}={value}?")
    if get_origin(annotation) is list:
        annotation = get_args(annotation)[0]
    fix = did_you_mean(str(value), choices_of(annotation), f"set {key} to {describe_type(annotation)}", f"{key}={{}}")
    return error("config", f"{key} takes {describe_type(annotation)}, not {value!r}", fix)


def _out_of_range(key: str, value: Any, rules: Mapping[str, Any]) -> Iterator[Finding]:
    for rule, (holds, words) in BOUNDS.items():
        if rule in rules and type(value) in (int, float) and not holds(value, rules[rule]):
            yield error("config", f"{key}={value} is out of range", f"set {key} to a value {words} {rules[rule]}")


def _contradictions_in_data(data: DataConfig) -> Iterator[Finding]:
    if data.path and data.sources:
        yield error("config", "data.path and data.sources are both set", "list every file under data.sources")
    for source in (data, *data.sources, *data.eval_sources):
        for role in source.columns.keys() - COLUMN_ROLES:
            fix = did_you_mean(role, COLUMN_ROLES, f"use {', '.join(COLUMN_ROLES)}")
            yield error("config", f"data.columns has no role {role}", fix)
        needs_columns = source.prompt_with_input or source.message_keys or source.roles
        if needs_columns and not (source.columns or data.columns) and not (source is data and data.sources):
            message = "data.prompt_with_input, data.message_keys and data.roles need the columns' names"
            yield error("config", message, "add them, as in data.columns.messages=COLUMN")
    pixels = data.image_pixels
    if pixels and not (len(pixels) == 2 and 0 <= pixels[0] <= pixels[1] > 0):
        yield error("config", f"data.image_pixels={pixels} is no range", "write [1024, 589824], for example")
    if len(data.image_size) > 2 or min(data.image_size, default=1) < 1:
        yield error("config", f"data.image_size={data.image_size} is no size", "write [512] or [640, 480]")


def _contradictions(config: Config) -> Iterator[Finding]:
    train = config.train
    grpo = config.grpo
    if config.model.quantization != "none" and not config.lora.enabled:
        yield error("config", "quantized weights cannot be trained in full", "use recipe=sft_qlora")
    if train.freeze and config.lora.enabled:
        message = "train.freeze is for full training: under an adapter, all other weights are frozen already"
        yield error("config", message, "use recipe=sft_full; or choose the adapter's layers with lora.target_modules")
    if config.lora.enabled and config.lora.experts and (config.lora.dropout or config.lora.use_dora):
        yield error(
            "config", "peft adapts experts with neither dropout nor DoRA", "set lora.dropout=0 lora.use_dora=false"
        )
    if train.router_aux_loss_coef and config.task != "sft":
        yield error("config", "only the SFT recipes have a load-balancing loss", "leave train.router_aux_loss_coef out")
    for ours, theirs in TRAINER_NAMES.items():
        if (value := getattr(train, ours)) is not None and config.trainer_args.get(theirs, value) != value:
            yield error(
                "config", f"train.{ours} and trainer_args.{theirs} disagree", f"leave out trainer_args.{theirs}"
            )
    if train.warmup and train.warmup > 1 and train.warmup % 1:
        yield error("config", f"train.warmup={train.warmup} is neither steps nor a fraction", "use 100, or 0.1")
    yield from _contradictions_in_data(config.data)
    if config.model.random_weights and config.lora.enabled:
        yield error("config", "model.random_weights leaves an adapter nothing to adapt", "use recipe=sft_full")
    if config.lora.init == "loftq" and (config.model.quantization != "4bit" or config.lora.use_dora):
        yield error(
            "config", "lora.init=loftq is for plain LoRA on 4-bit weights", "use recipe=sft_qlora, without DoRA"
        )
    if train.token_weights != "equal" and config.task != "sft":
        yield error("config", "only the SFT recipes weigh tokens", "leave train.token_weights out")
    if isinstance(train.eval_every, float) and train.eval_every > 1:
        message = f"train.eval_every={train.eval_every} is neither steps nor a fraction"
        yield error("config", message, "use 100, 0.25 or epoch")
    if (train.keep_best or train.patience) and not train.eval_every:
        yield error("config", "train.keep_best and train.patience need evaluations", "add train.eval_every=50")
    if train.eval_every and config.data.eval_size == 0 and not (config.data.eval_path or config.data.eval_sources):
        yield error("config", "train.eval_every needs held-out rows", "remove data.eval_size=0")
    if config.task == "distill" and not config.distill.teacher:
        yield error("config", "distillation needs a teacher", "name a model or a run with distill.teacher")
    if config.task != "distill" and config.distill != DistillSettings():
        yield error("config", "the keys under distill are for distillation", "use recipe=distill")
    if not config.workload.has_episodes and config.generation not in WITHOUT_VLLM:
        yield error("config", "only GRPO samples with vLLM", "leave out the keys under generation")
    if config.workload.has_episodes:
        group = grpo.num_generations
        if group > 0 and config.batch_size % group:
            below = config.batch_size // group * group
            options = " or ".join(f"train.batch_size={size}" for size in (below, below + group) if size)
            message = f"grpo.num_generations={group} does not divide train.batch_size={config.batch_size}"
            yield error("config", message, f"use {options}")
        if config.environment_gives_prompts and not train.max_steps:
            message = "without data, nothing says how long to train in the environment"
            yield error("config", message, "set train.max_steps, or name rows for `reset` with data.path")
        if grpo.reward_weights and len(grpo.reward_weights) != len(grpo.rewards):
            message = f"grpo.reward_weights has {len(grpo.reward_weights)} weights for {len(grpo.rewards)} rewards"
            yield error("config", message, "give one weight for each reward")
    elif grpo.has_turns or grpo.resample:
        yield error("config", "grpo.tools, grpo.environment and grpo.resample are for GRPO", "use recipe=grpo")
    if config.generation.engine == "builtin" and config.trainer_args.get("use_vllm"):
        yield error("config", "generation.engine and trainer_args.use_vllm disagree", "leave out trainer_args.use_vllm")
    try:
        parse_drills(config.recovery.drill)
    except Refusal as refusal:
        yield from refusal.findings
