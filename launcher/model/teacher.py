"""What a run knows of the model that it distils. It imports no torch."""

from dataclasses import dataclass, replace

from ftlaunch.config.schema import Config, LoraSettings, ModelConfig, TrainConfig
from ftlaunch.model.identity import Identity
from ftlaunch.model.rope_scaling import as_trained
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.source import ModelFiles


@dataclass(frozen=True, kw_only=True)
class Teacher:
    files: ModelFiles
    shape: ModelShape
    identity: Identity | None = None
    """None until its weights have been fetched."""


def teachers_model(config: Config) -> ModelConfig:
    """Returns the teacher's name, as the functions that find a model take it."""
    return ModelConfig(name=config.distill.teacher or "", trust_remote_code=config.model.trust_remote_code)


def teachers_config(config: Config, files: ModelFiles) -> Config:
    """Returns a config whose model is the teacher, as the functions that describe and load a model take it."""
    model = as_trained(teachers_model(config), files)
    return replace(config, model=model, lora=LoraSettings(enabled=False), train=TrainConfig())
