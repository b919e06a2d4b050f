"""Renders the pages' templates. Whatever they are given stays text, and shows no secret."""

import re
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import ChainableUndefined, Environment, FileSystemLoader
from markupsafe import Markup

from ftlaunch.common.seals import HTML_COMMENT, seal_line
from ftlaunch.common.secrets import redacted
from ftlaunch.common.terminal import duration, printable
from ftlaunch.config.keys import spelled
from ftlaunch.report.scores import percent

LONGEST_TEXT = 4000
THUMBNAIL = re.compile(r"data:image/webp;base64,[A-Za-z0-9+/=]+")


def render(template: str, **values: Any) -> str:
    """Returns the page, with the seal that shows later whether anyone has edited it."""
    page = _environment().get_template(template).render(**values) + "\n"
    return page + seal_line(page, "report", HTML_COMMENT)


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
        "pictures": _pictures,
    }
    return environment


def _shown(value: Any) -> Any:
    """Redacts secrets: reports get passed around, and an error message can quote a token."""
    return printable(redacted(value.replace("\r\n", "\n"))) if type(value) is str else value


def _clipped(value: Any, longest: int = LONGEST_TEXT) -> str:
    text = "" if value is None else redacted(str(value))
    return text if len(text) <= longest else f"{text[:longest]} ... ({len(text):,} characters)"


def _pictures(thumbnails: Any) -> Markup:
    shown = [each for each in thumbnails if THUMBNAIL.fullmatch(str(each))] if isinstance(thumbnails, list) else []
    images = Markup().join(Markup('<img alt="An image of this row" src="{}">').format(each) for each in shown)
    return images and Markup('<span class="pictures">{}</span>').format(images)


def _date(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC"
