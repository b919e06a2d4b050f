"""Formats a user's prompt exactly as training formatted its rows."""

import json
import sys
from pathlib import Path
from typing import Any

from ftlaunch.config.schema import Config
from ftlaunch.data.chat.messages import Conversation, Message, read_messages
from ftlaunch.data.chat.parts import read_tools
from ftlaunch.data.chat.turns import Piece
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.fields import Field
from ftlaunch.data.layout import Layout
from ftlaunch.data.rows import BadRow, as_text
from ftlaunch.data.store import read_manifest
from ftlaunch.findings import refuse
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary


def prompt_format(layouts: list[Layout], vocabulary: Vocabulary, shape: ModelShape) -> dict[str, Any]:
    """What `encode_prompt` needs to know, as JSON. Of several sources, the first with prompts sets the format."""
    layout = next((layout for layout in layouts if not layout.is_text), Layout(is_text=True))
    return {
        "is_text": layout.is_text,
        "template": vars(layout.prompt) if layout.prompt and not layout.prompt.is_column else None,
        "system": layout.system.texts[0] if layout.system and not layout.system.names else None,
        "end_ids": vocabulary.end_ids,
        "positions": shape.max_positions,
    }


def encode_prompt(
    tokenizer: Any, data_folder: str | Path, config: Config, prompt: str | list[Message] | dict[str, Any]
) -> list[int]:
    """Tokenizes the user's text, a chat history, or an object of `messages` and `tools`.

    A prompt that leaves the model no room to answer is refused.
    """
    manifest = read_manifest(data_folder)
    saved = manifest["prompts"]
    encoder = Encoder(config, tokenizer, saved["end_ids"], sys.maxsize, manifest["encoder_decoder"])
    try:
        tools = read_tools(prompt.get("tools")) if isinstance(prompt, dict) else None
        turns = prompt.get("messages") if isinstance(prompt, dict) else prompt
        messages = read_messages([{"role": "user", "content": turns}] if isinstance(turns, str) else turns)
        as_text([messages, tools]).encode()
        if saved["is_text"]:
            text = "".join(message["content"] for message in messages)
            ids = encoder.started(encoder.tokens.encode([[Piece(text, False)]])[0][0])
        else:
            (encoded,) = encoder.encode(
                [encoder.draft(Conversation(_as_trained(messages, saved), tools=tools), checked=False)]
            )
            if isinstance(encoded, BadRow):
                raise encoded
            ids = encoded.prompt_ids
    except BadRow as bad:
        detail = f": {bad.detail}" if bad.detail else ""
        raise refuse("prompt", f"the prompt {bad.problem}{detail}", "give text, or role and content messages") from None
    except UnicodeEncodeError:
        raise refuse("prompt", "the prompt has bytes that are not valid text", "give it as UTF-8") from None
    if saved["positions"] and len(ids) >= saved["positions"]:
        message = f"the prompt has {len(ids):,} tokens, and the model has {saved['positions']:,} positions"
        raise refuse("index_out_of_range", message, "shorten the prompt")
    return ids


def _as_trained(messages: list[Message], saved: dict[str, Any]) -> list[Message]:
    if saved["template"]:
        template = Field(tuple(saved["template"]["texts"]), tuple(saved["template"]["names"]))
        messages = [
            each | {"content": _filled(template, each["content"])} if each["role"] == "user" else each
            for each in messages
        ]
    if saved["system"] and messages[0]["role"] != "system":
        return [{"role": "system", "content": saved["system"]}, *messages]
    return messages


def _filled(template: Field, text: str) -> str:
    try:
        values = json.loads(text)
        if isinstance(values, dict):
            return str(template.value(values))
    except (ValueError, RecursionError):
        pass
    except BadRow:
        if len(set(template.names)) > 1:
            raise
    has_form = text.startswith(template.texts[0]) and text.endswith(template.texts[-1])
    if len(set(template.names)) > 1 or (has_form and all(part in text for part in template.texts)):
        return text
    return template.fill([text] * len(template.names))
