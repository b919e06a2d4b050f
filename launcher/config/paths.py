"""Paths inside a config."""

import glob
from dataclasses import replace
from pathlib import Path

from ftlaunch.config.schema import Config


def with_absolute_paths(config: Config) -> Config:
    """Makes local paths absolute, so that the stored config means the same from any folder."""

    def absolute(text: str | None) -> str | None:
        if not text or "\n" in text or len(text) > 1000:
            return text
        path = Path(text).expanduser() if text.startswith("~/") else Path(text)
        is_local = glob.glob(glob.escape(str(path))) or glob.glob(str(path), recursive=True)  # noqa: PTH207
        return str(path.absolute()) if is_local else text

    def code(reference: str) -> str:
        file, _, name = reference.rpartition(":")
        return f"{Path(file).resolve()}:{name}" if file.endswith(".py") and Path(file).is_file() else reference

    def reward(spec: str) -> str:
        is_model = any((Path(spec) / name).exists() for name in ("run.json", "config.json", "adapter_config.json"))
        return str(Path(spec).absolute()) if is_model else code(spec)

    data, template = config.data, config.tokenizer.chat_template
    sources = [replace(source, path=absolute(source.path)) for source in data.sources]
    return replace(
        config,
        trainer=code(config.trainer),
        model=replace(config.model, name=absolute(config.model.name) or ""),
        tokenizer=replace(config.tokenizer, chat_template=template if "{" in (template or "") else absolute(template)),
        data=replace(data, path=absolute(data.path), eval_path=absolute(data.eval_path), sources=sources),
        grpo=replace(config.grpo, rewards=list(map(reward, config.grpo.rewards))),
    )
