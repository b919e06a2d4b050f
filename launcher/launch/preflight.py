"""Every check that needs the libraries and no weights. It runs in a child, and reports all mistakes at once."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from ftlaunch.common.serialization import from_json
from ftlaunch.common.user_code import load_object
from ftlaunch.config.schema import Config, LoraSettings
from ftlaunch.data.prepare import hash_inputs, prepare_data
from ftlaunch.data.tokenizer import has_tokenizer, prepare_tokenizer
from ftlaunch.findings import Finding, Refusal, note, refuse
from ftlaunch.launch.inspection import Inspection, Request
from ftlaunch.model.describe import describe_model, empty_model, fused_expert_parameters, lora_targets
from ftlaunch.model.files import fetch_weights, fingerprint, locate_model, relocate
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.source import ModelFiles
from ftlaunch.planning.memory import GIB
from ftlaunch.run.continuation import names_same_model
from ftlaunch.run.folder import RunFolder
from ftlaunch.training.arguments import check_trainer_args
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


def inspect(argument: dict[str, Any]) -> Inspection:
    request, checks = from_json(Request, argument), _Collector()
    config, run = request.config, RunFolder(Path(request.run)) if request.run else None
    if run:
        sys.path.append(run.record().working_directory)
    recipe = checks.attempt(lambda: _recipe_class(config))
    if recipe:
        checks.findings += check_trainer_args(config, recipe.arguments_type)
    pinned = run.record().model if run and names_same_model(run, config) else None
    files = checks.attempt(lambda: relocate(pinned, config.model) if pinned else locate_model(config.model))
    shape = files and checks.attempt(lambda: _describe(config, files, checks))
    if not (files and shape):
        return Inspection(findings=checks.findings)

    vocabulary = data = None
    if run and _keeps_its_tokens(run, config, checks):
        vocabulary, data = run.record().vocabulary, replace(run.record().data, folder=str(run.data))
    elif config.hardware.profile and not has_tokenizer(files.tokenizer_folder):
        checks.findings.append(note("tokenizer", "with no tokenizer, every example is taken to fill data.max_length"))
    elif prepared := checks.attempt(lambda: prepare_tokenizer(config, files.tokenizer_folder, shape)):
        tokenizer, vocabulary, findings = prepared
        checks.findings += findings
        tokenizer.save_pretrained(request.tokenizer_folder)
        if outcome := checks.attempt(lambda: prepare_data(config, tokenizer, prepared[1], shape)):
            data, findings = outcome
            checks.findings += findings
    if recipe and data:
        checks.findings += recipe.check(config, Path(data.folder))
    gpu_gib = torch.cuda.max_memory_reserved() / GIB if torch.cuda.is_initialized() else 0.0
    return Inspection(
        findings=checks.findings, model=files, shape=shape, vocabulary=vocabulary, data=data, gpu_gib=gpu_gib
    )


def _describe(config: Config, files: ModelFiles, checks: _Collector) -> ModelShape:
    model = empty_model(files.folder, config.model.trust_remote_code)
    if config.lora.enabled and checks.attempt(lambda: lora_targets(model, config.lora)) is None:
        config = replace(config, lora=LoraSettings())  # So that the data is checked all the same.
    shape = describe_model(config, files.folder, model)
    if config.lora.enabled and (experts := fused_expert_parameters(model)):
        message = f"the fused experts ({experts / shape.parameters:.0%} of the weights) are left out of the adapter"
        checks.findings.append(note("experts", message, "recipe=sft_full trains them"))
    return shape


def _keeps_its_tokens(run: RunFolder, config: Config, checks: _Collector) -> bool:
    """Prepared again, unchanged files might give other tokens after an upgrade, and the run could not go on."""
    if not (run.data.exists() and run.tokenizer.exists()):
        return False
    try:
        return hash_inputs(config, run.record().data.commits) == run.record().data.inputs
    except Refusal as refusal:
        is_gone = config.data == run.config().data and all(each.code == "data_missing" for each in refusal.findings)
        if is_gone:
            checks.findings.append(note("data_missing", f"{refusal}, so the run goes on with the tokens that it holds"))
        return is_gone


def fetch(argument: dict[str, Any]) -> list[str]:
    """Makes sure that the weights are on this node. Returns their folder and their fingerprint."""
    config = from_json(Config, argument["config"])
    files = relocate(from_json(ModelFiles, argument["model"]), config.model)
    fetch_weights(files)
    return [files.folder, fingerprint(files)]


def _recipe_class(config: Config) -> type[Recipe]:
    recipe = load_object(config.trainer, "recipe")
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise refuse("config", f"{config.trainer} is not a recipe", "derive it from ftlaunch.training.recipe.Recipe")
    return recipe
