"""Paths inside a config."""

import glob
from dataclasses import replace
from pathlib import Path

from ftlaunch.config.schema import Config


def as_absolute(text: str | None) -> str | None:
    """Makes a local path or glob absolute, and leaves anything else, such as a hub id, as it is."""
    if not text or "\n" in text or len(text) > 1000:
        return text
    path = Path(text).expanduser() if text.startswith("~/") else Path(text)
    is_local = glob.glob(glob.escape(str(path))) or glob.glob(str(path), recursive=True)  # noqa: PTH207
    return str(path.absolute()) if is_local else text


def with_absolute_paths(config: Config) -> Config:
    """Makes local paths absolute, so that the stored config means the same from any folder."""

    def code(reference: str) -> str:
        file, _, name = reference.rpartition(":")
        return f"{Path(file).resolve()}:{name}" if file.endswith(".py") and Path(file).is_file() else reference

    def reward(spec: str) -> str:
        is_model = any((Path(spec) / name).exists() for name in ("run.json", "config.json", "adapter_config.json"))
        return str(Path(spec).absolute()) if is_model else code(spec)

    data, template = config.data, config.tokenizer.chat_template
    sources = [
        replace(each, path=as_absolute(each.path), image_dir=as_absolute(each.image_dir)) for each in data.sources
    ]
    data = replace(data, image_dir=as_absolute(data.image_dir), sources=sources)
    return replace(
        config,
        trainer=code(config.trainer),
        model=replace(config.model, name=as_absolute(config.model.name) or ""),
        tokenizer=replace(
            config.tokenizer, chat_template=template if "{" in (template or "") else as_absolute(template)
        ),
        data=replace(data, path=as_absolute(data.path), eval_path=as_absolute(data.eval_path)),
        grpo=replace(config.grpo, rewards=list(map(reward, config.grpo.rewards))),
    )
