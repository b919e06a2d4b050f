"""Every check that needs the libraries and no weights. It runs in a child, and reports all mistakes at once."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import AutoTokenizer, Trainer

from ftlaunch.common.user_code import load_object
from ftlaunch.config.schema import Config, LoraSettings
from ftlaunch.data.images.processor import copy_settings
from ftlaunch.data.prepare import has_other_images, stamps_if_unchanged
from ftlaunch.data.raw_text import prepare_tokenizer_and_data
from ftlaunch.data.splitting import split_rows
from ftlaunch.data.store import Examples
from ftlaunch.data.summary import DataSummary
from ftlaunch.data.tokenizer import has_tokenizer
from ftlaunch.findings import Finding, Refusal, error, note, refuse, warning
from ftlaunch.launch.inspection import Inspection
from ftlaunch.launch.teacher_checks import check_teacher, find_teacher
from ftlaunch.launch.vllm_checks import check_vllm
from ftlaunch.model.describe import describe_model, empty_model_for
from ftlaunch.model.files import fetch_weights, locate_model, locate_tokenizer, relocate
from ftlaunch.model.identity import Identity, find_same, identify
from ftlaunch.model.layers import lora_targets
from ftlaunch.model.probe import attends_both_ways, not_causal
from ftlaunch.model.rope_scaling import has_plain_rope, require_scaling_of
from ftlaunch.model.score_models import holds_score_model
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.source import ModelFiles
from ftlaunch.model.vocabulary import Vocabulary
from ftlaunch.planning.memory import GIB
from ftlaunch.rl.rollout import Stage
from ftlaunch.rl.trial import Trial, try_rollout
from ftlaunch.run.continuation import names_same_model
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.integrity import damaged_tokens
from ftlaunch.run.known_rows import rows_known_to_model
from ftlaunch.run.migrations.data import as_first_prepared
from ftlaunch.run.outcome import locate_as_trained, result_in
from ftlaunch.run.result import RESULT_FILE, damage_of
from ftlaunch.training.arguments import check_trainer_args
from ftlaunch.training.load_balancing import reports_routing
from ftlaunch.training.recipe import Recipe

T = TypeVar("T")


@dataclass
class _Collector:
    findings: list[Finding] = field(default_factory=list)

    def attempt(self, check: Callable[[], T]) -> T | None:
        try:
            return check()
        except Refusal as refusal:
            self.findings += refusal.findings
            return None


def inspect(config: Config, tokenizer_folder: Path, run: RunFolder | None, keeps_tokens: bool = False) -> Inspection:
    """Checks recipe, model and data, and saves the prepared tokenizer.

    `run` is the one that is being continued. With `keeps_tokens`, changes in its data's files do not stop it.
    """
    checks = _Collector()
    if run:
        sys.path.append(run.record().working_directory)
    recipe = checks.attempt(lambda: load_recipe(config))
    if recipe:
        checks.findings += check_recipe(recipe, config)
    files = checks.attempt(lambda: _model_of(run, config, checks) if run else locate_as_trained(config.model))
    shape = files and checks.attempt(lambda: _describe(config, files, checks, is_new=not run))
    if run and shape:  # A run keeps its experts quantized, or not, as it began.
        shape = replace(shape, expert_parameters=run.record().shape.expert_parameters)
    if not (files and shape):
        return Inspection(findings=checks.findings)

    vocabulary = None
    data = _own_tokens(run, config, checks, despite_changes=keeps_tokens) if run else None
    described = shape
    if run and data:
        vocabulary = run.record().vocabulary
    elif config.hardware.profile and not (config.tokenizer.name or has_tokenizer(files.tokenizer_folder)):
        unread = "the data is not read, and " if config.data.path or config.data.sources else ""
        message = f"with no tokenizer, {unread}every example is taken to fill data.max_length"
        checks.findings.append(note("tokenizer", message))
    elif prepared := checks.attempt(lambda: _prepare(config, files, described, run)):
        tokenizer, vocabulary, data, findings = prepared
        checks.findings += findings
        tokenizer.save_pretrained(tokenizer_folder)
        checks.attempt(lambda: copy_settings(files.tokenizer_folder, tokenizer_folder, config.tokenizer.processor_args))
    config = config.with_policy(not data or data.has_labels)
    teacher = checks.attempt(lambda: find_teacher(config, run)) if config.distill.teacher else None
    if teacher and data and vocabulary:
        checks.findings += check_teacher(config, teacher, _tokenizer(config, tokenizer_folder, run), vocabulary, data)
    if data and data.images:  # The vision tower's attention must stay its own.
        vision = replace(shape.vision, patches_per_token=data.pixels_per_token / shape.vision.patch_values)
        shape = replace(shape, packable=False, vision=vision)
    elif data and config.train.vision != "frozen":
        message = f"train.vision={config.train.vision} has nothing to learn from: the data has no images"
        checks.findings.append(error("config", message, "name their column with data.images, or leave it out"))
    if recipe and data and recipe.task in (None, config.task):
        checks.findings += recipe.check(config, Path(data.folder))
    trial = Trial()
    if data and vocabulary and config.workload.has_episodes:
        trial = _try_rollout(config, shape, vocabulary, data, tokenizer_folder, run)
        data = replace(
            data,
            added_prompt_tokens=max(data.added_prompt_tokens, trial.added_tokens),
            has_tools=data.has_tools or trial.has_tools,
            template_steps=sorted({*data.template_steps, *trial.template_steps}),
        )
    if config.uses_vllm and not config.hardware.profile:
        checks.findings += check_vllm(config, shape, data)
    gpu_gib = trial.gpu_gib + (torch.cuda.max_memory_reserved() / GIB if torch.cuda.is_initialized() else 0.0)
    findings = checks.findings + trial.findings
    return Inspection(
        findings, files, shape, vocabulary, data, tokenizer_folder, gpu_gib, trial.takes_messages, teacher
    )


def _tokenizer(config: Config, prepared: Path, run: RunFolder | None) -> Any:
    """Loads the tokenizer from `prepared`, unless the run keeps its own."""
    folder = prepared if prepared.exists() or not run else run.tokenizer
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=config.model.trust_remote_code)


def _try_rollout(
    config: Config, shape: ModelShape, vocabulary: Vocabulary, data: DataSummary, prepared: Path, run: RunFolder | None
) -> Trial:
    """Tries rewards, tools and environment."""
    stage = Stage(
        config=config,
        tokenizer=_tokenizer(config, prepared, run),
        vocabulary=vocabulary,
        shape=shape,
        takes_messages=run.record().rewards_take_messages if run else {},
        working_directory=run.record().working_directory if run else str(Path.cwd()),
        scratch=prepared.parent,
    )
    return try_rollout(stage, Examples(data.folder, "train"), is_continued=bool(run))


def _prepare(
    config: Config, files: ModelFiles, shape: ModelShape, run: RunFolder | None
) -> tuple[Any, Vocabulary, DataSummary, list[Finding]]:
    """Prepares tokenizer and data, and holds out no row that the starting model was trained on."""
    earlier, notes = rows_known_to_model(files)
    stored = run.record().vocabulary if run else None
    config, split = as_first_prepared(config, shape, run.record().data) if run else (config, split_rows)
    tokenizer, vocabulary, data, findings = prepare_tokenizer_and_data(
        config, locate_tokenizer(config, files), shape, stored, earlier, split
    )
    if run:
        data = replace(data, order=run.record().data.order)
    return tokenizer, vocabulary, data, findings + notes if data.eval else findings


def _model_of(run: RunFolder, config: Config, checks: _Collector) -> ModelFiles:
    record = run.record()
    named = relocate(record.model, config.model) if names_same_model(run, config) else locate_model(config.model)
    own = find_same(named, record.identity) or named
    if own != named:
        message = f"{config.model.name} has changed, so the run keeps to the earlier result that it began with"
        checks.findings.append(note("run_changed", message))
    return own


def load_recipe(config: Config) -> type[Recipe]:
    recipe = load_object(config.trainer, "recipe")
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise refuse("config", f"{config.trainer} is not a recipe", "derive it from ftlaunch.training.recipe.Recipe")
    return recipe


def check_recipe(recipe: type[Recipe], config: Config) -> Iterator[Finding]:
    if recipe.task not in (None, config.task):
        # A loss of one's own, derived from SFT's for its `items`, may well be meant for other examples.
        may_be_meant = recipe.task == "sft" and not recipe.loss.__module__.startswith("ftlaunch.")
        message = f"{config.trainer} is a recipe for task={recipe.task}, and this run has task={config.task}"
        is_default = config.trainer == Config.trainer
        fix = f"use recipe={config.task}" if is_default else f"set task={recipe.task}, or declare `task` in the class"
        yield (warning if may_be_meant else error)("config", message, fix)
    for name in set(dir(Trainer)).intersection(dir(recipe)).difference(dir(Recipe)):
        if callable(getattr(recipe, name)):
            fix = "move it to a subclass of Trainer, named as `trainer_class`"
            yield error("config", f"{config.trainer} defines {name}, which nothing would call", fix)
    yield from check_trainer_args(config, recipe.arguments_type)


def _describe(config: Config, files: ModelFiles, checks: _Collector, is_new: bool) -> ModelShape:
    model = empty_model_for(config, files.folder)
    if is_new and files.adapter and holds_score_model(files) and not config.task_spec.gives_scores:
        fix = "name it in grpo.rewards, and a language model in model.name"
        raise refuse("model", f"{config.model.name} is a reward model, which does not generate text", fix)
    if is_new and attends_both_ways(model):
        checks.findings += not_causal(model).findings
    if config.lora.enabled and checks.attempt(lambda: lora_targets(model, config.lora)) is None:
        config = replace(config, lora=LoraSettings())  # So that the data is checked all the same.
    shape = describe_model(config, files.folder, model)
    checks.findings += _check_experts(config, shape, model)
    if is_new:
        checks.findings += _check_positions(config, shape, model)
    if is_new and (adapter := files.adapter):
        checks.attempt(lambda: require_scaling_of(adapter, config.model.rope_scaling))
    return shape


def _check_positions(config: Config, shape: ModelShape, model: Any) -> Iterator[Finding]:
    wanted = config.data.max_length
    if not (wanted and shape.max_positions and wanted > shape.max_positions):
        return
    fix = f"use data.max_length={shape.max_positions}"
    if config.model.rope_scaling:
        fix += ", or raise model.rope_scaling.factor"
    elif has_plain_rope(model.config):
        factor = math.ceil(wanted / shape.max_positions)
        fix += f", or stretch them with model.rope_scaling.rope_type=yarn model.rope_scaling.factor={factor}"
    message = f"data.max_length={wanted} is more than the model's {shape.max_positions:,} positions"
    yield error("index_out_of_range", message, fix)


def _check_experts(config: Config, shape: ModelShape, model: Any) -> Iterator[Finding]:
    experts = f"the fused experts ({shape.expert_parameters / shape.parameters:.0%} of the weights)"
    if config.train.router_aux_loss_coef and not reports_routing(model):
        message = f"this {shape.model_type} model has no router that transformers balances"
        yield error("config", message, "leave train.router_aux_loss_coef out")
    if not config.lora.enabled:
        return
    if config.lora.experts and not shape.expert_parameters:
        fix = "leave it out; experts that are linear layers are adapted through lora.target_modules"
        yield error("config", f"lora.experts is set, and this {shape.model_type} model has no fused experts", fix)
    if shape.expert_parameters and not config.lora.experts:
        yield note("experts", f"{experts} are left out of the adapter", "lora.experts=true adapts them")
    if shape.expert_parameters and config.model.quantization == "8bit":
        yield warning("experts", f"8 bits leave {experts} unquantized", "model.quantization=4bit quantizes them too")


def _own_tokens(run: RunFolder, config: Config, checks: _Collector, despite_changes: bool) -> DataSummary | None:
    """The run's data, if its inputs are unchanged. Prepared again after an upgrade, they might give other tokens."""
    kept = replace(run.record().data, folder=str(run.data))
    if damage := damaged_tokens(run):
        checks.findings.append(note("data_store", f"the run's tokens are damaged ({damage}), so they are made again"))
        return None
    try:
        stamps = stamps_if_unchanged(config, kept)
        if stamps and not has_other_images(config, run.data):
            return replace(kept, stamps=stamps)
        if despite_changes and config.data == run.settings().data and config.tokenizer == run.settings().tokenizer:
            message = "the data's files have changed, and the run goes on with the tokens that it holds"
            checks.findings.append(warning("data_changed", message, "to learn the new rows, start a new run"))
            return kept
        return None
    except Refusal as refusal:
        is_gone = config.data == run.settings().data and all(each.code == "data_missing" for each in refusal.findings)
        if is_gone:
            checks.findings.append(note("data_missing", f"{refusal}, so the run goes on with the tokens that it holds"))
        return kept if is_gone else None


def fetch(config: Config, model: ModelFiles) -> str:
    """Makes sure that the weights are on this node. Returns their folder."""
    files = relocate(model, config.model)
    fetch_weights(files)
    return files.folder


def identify_model(config: Config, model: ModelFiles, known: Identity | None) -> Identity:
    """Fetches the weights, and says which they are. An earlier result must be whole for a new run to build on it."""
    files = replace(model, folder=fetch(config, model))
    for folder in map(Path, filter(None, (None if files.revision else files.folder, files.adapter))):
        # Of an adapter on the hub, only some files are here.
        if not known and Path(config.model.name).is_dir() and result_in(folder) and (damage := damage_of(folder)):
            fix = f"`ftlaunch resume` its run, or export it again; if you changed it yourself, delete its {RESULT_FILE}"
            raise refuse("model", f"{folder} is damaged: {damage}", fix)
    return identify(files, known)
