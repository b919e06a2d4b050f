"""Lets `data.prompt=COLUMN` name another file's column, and keeps the wording that training put around it."""

from dataclasses import replace

from ftlaunch.config.schema import Config, DataConfig
from ftlaunch.data.fields import names_in
from ftlaunch.run.folder import RunFolder


def with_trained_templates(run: RunFolder, config: Config) -> Config:
    """Returns the config, in which a bare column that replaces a template of one field fills that template."""
    return with_templates_of(run.settings().data, config)


def with_templates_of(stored: DataConfig, config: Config) -> Config:
    filled = {
        key: _filled(getattr(stored, key), getattr(config.data, key)) for key in ("prompt", "response", "rejected")
    }
    return replace(config, data=replace(config.data, **filled))  # type: ignore[arg-type]


def _filled(template: str | None, column: str | None) -> str | None:
    if not (template and column) or "{" in column:
        return column
    field, *others = set(names_in(template))
    if others or f"{{{field}}}" not in template:
        return column
    return template.replace(f"{{{field}}}", f"{{{column}}}")
