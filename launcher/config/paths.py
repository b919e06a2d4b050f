"""Paths inside a config."""

import glob
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ftlaunch.config.schema import Config, SourceConfig

Source = TypeVar("Source", bound=SourceConfig)


def as_absolute(text: str | None) -> str | None:
    """Makes a local path or glob absolute, and leaves anything else, such as a hub id, as it is."""
    return str(_expanded(text).absolute()) if text and is_local(text) else text


def is_local(text: str) -> bool:
    """Whether a text names or matches something on this machine."""
    if "\n" in text or len(text) > 1000:
        return False
    path = str(_expanded(text))
    return bool(glob.glob(glob.escape(path)) or glob.glob(path, recursive=True))  # noqa: PTH207


def _expanded(text: str) -> Path:
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def with_absolute_paths(config: Config) -> Config:
    """Makes local paths absolute, so that the stored config means the same from any folder."""

    def code(reference: str) -> str:
        file, _, name = reference.rpartition(":")
        return f"{Path(file).resolve()}:{name}" if file.endswith(".py") and Path(file).is_file() else reference

    def reward(spec: str) -> str:
        is_model = any((Path(spec) / name).exists() for name in ("run.json", "config.json", "adapter_config.json"))
        return str(Path(spec).absolute()) if is_model else code(spec)

    def located(source: Source) -> Source:
        transform = source.transform and code(source.transform)
        return replace(
            source, path=as_absolute(source.path), image_dir=as_absolute(source.image_dir), transform=transform
        )

    template = config.tokenizer.chat_template
    command = config.generation.vllm_command
    data = replace(
        located(config.data),
        sources=list(map(located, config.data.sources)),
        eval_sources=list(map(located, config.data.eval_sources)),
        eval_path=as_absolute(config.data.eval_path),
    )
    return replace(
        config,
        trainer=code(config.trainer),
        model=replace(config.model, name=as_absolute(config.model.name) or ""),
        tokenizer=replace(
            config.tokenizer,
            name=as_absolute(config.tokenizer.name),
            chat_template=template if "{" in (template or "") else as_absolute(template),
        ),
        data=data,
        grpo=replace(
            config.grpo,
            rewards=list(map(reward, config.grpo.rewards)),
            tools=list(map(code, config.grpo.tools)),
            environment=config.grpo.environment and code(config.grpo.environment),
        ),
        distill=replace(config.distill, teacher=as_absolute(config.distill.teacher)),
        generation=replace(
            config.generation, vllm_command=command and (as_absolute(command) if "/" in command else command)
        ),
    )
