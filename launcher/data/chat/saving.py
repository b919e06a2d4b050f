"""Saves the chat template that renders the training format by itself, and proves that on rows of the data."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ftlaunch.common.serialization import read_json
from ftlaunch.config.schema import Config
from ftlaunch.data.chat.adaptations import adapted
from ftlaunch.data.chat.messages import Message, Tools
from ftlaunch.data.chat.template import BREAK, ChatTemplate
from ftlaunch.data.store import read_manifest
from ftlaunch.findings import refuse

_FILE = "template_rows.json"
Sample = tuple[list[Message], Tools]
"""A row's prompt."""


def write_samples(folder: Path, samples: list[Sample]) -> None:
    """Keeps, with the tokens, prompts on which the saved template is tried."""
    (folder / _FILE).write_text(json.dumps({"samples": samples}), encoding="utf-8")


def _read_samples(folder: Path) -> list[Sample]:
    return read_json(folder / _FILE)["samples"] if (folder / _FILE).exists() else []


def standalone_template(tokenizer: Any, config: Config, steps: Iterable[str]) -> str | dict[str, str]:
    """Returns the tokenizer's template with what training added to it: its arguments, and the formats that it lacked.

    `steps` are those of `adaptations.STEPS` that the rows needed.
    """
    source = tokenizer.chat_template
    arguments = config.tokenizer.template_args
    if isinstance(source, dict):
        return {name: adapted(each, set(steps), arguments) for name, each in source.items()}
    return adapted(source, set(steps), arguments)


def check_template(saved: Any, source: Any, template: ChatTemplate, data_folder: Path) -> None:
    """Refuses unless plain transformers, with the tokenizer `saved` and this template, prompts as training does.

    `source` is Jinja, several named templates, or None for the tokenizer's own.
    """
    for messages, tools in _read_samples(data_folder):
        own = (
            source.get("tool_use" if tools and "tool_use" in source else "default")
            if isinstance(source, dict)
            else source
        )
        try:
            found = saved.apply_chat_template(
                messages, tools=tools, chat_template=own, add_generation_prompt=True, tokenize=False
            )
        except Exception as failure:  # A template is a program, and can raise anything.
            found = f"an error: {failure}"
        trained = template.render(messages, tools, template.steps_for(messages, tools), prompt=True)
        if found.replace(BREAK, "") != trained.replace(BREAK, ""):
            message = f"the chat template that is saved gives {found[-200:]!r} where training has {trained[-200:]!r}"
            raise refuse("chat_template", message, "give another template with tokenizer.chat_template")


def save_chat_template(folder: Path, config: Config, data_folder: Path, steps: Iterable[str]) -> None:
    """Gives the copy of the run's tokenizer in `folder` the standalone template, and checks it as others load it."""
    from transformers import AutoTokenizer

    load = partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=config.model.trust_remote_code)
    tokenizer = load()
    if not tokenizer.chat_template:
        return
    end_ids = read_manifest(data_folder)["prompts"]["end_ids"]
    trained = ChatTemplate(tokenizer, config.tokenizer.template_args, end_ids)
    if (standalone := standalone_template(tokenizer, config, steps)) != tokenizer.chat_template:
        tokenizer.chat_template = standalone
        tokenizer.save_pretrained(folder)
        tokenizer = load()
    check_template(tokenizer, None, trained, data_folder)
