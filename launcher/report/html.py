"""Renders the pages' templates. Whatever they are given stays text, and shows no secret."""

from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import ChainableUndefined, Environment, FileSystemLoader

from ftlaunch.common.secrets import redacted
from ftlaunch.common.terminal import duration, printable
from ftlaunch.config.keys import spelled
from ftlaunch.report.scores import percent

LONGEST_TEXT = 4000


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=ChainableUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": duration,
        "clipped": _clipped,
        "date": _date,
        "setting": spelled,
        "percent": percent,
    }
    return environment


def _shown(value: Any) -> Any:
    """Redacts secrets: reports get passed around, and an error message can quote a token."""
    return printable(redacted(value.replace("\r\n", "\n"))) if type(value) is str else value


def _clipped(value: Any, longest: int = LONGEST_TEXT) -> str:
    text = "" if value is None else redacted(str(value))
    return text if len(text) <= longest else f"{text[:longest]} ... ({len(text):,} characters)"


def _date(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC"
