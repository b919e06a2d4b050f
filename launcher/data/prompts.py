"""Formats a user's prompt exactly as training formatted its rows."""

import json
from pathlib import Path
from typing import Any

from ftlaunch.config.schema import Config
from ftlaunch.data.chat.messages import Conversation, Message, read_messages
from ftlaunch.data.chat.parts import IMAGE, read_tools
from ftlaunch.data.chat.turns import Piece
from ftlaunch.data.encoder import Draft, Encoder
from ftlaunch.data.fields import Field
from ftlaunch.data.images.placing import place_images, sources_in
from ftlaunch.data.images.processor import load_processor
from ftlaunch.data.layout import Layout
from ftlaunch.data.lengths import LengthLimit
from ftlaunch.data.rows import BadRow, as_text
from ftlaunch.data.store import ImageTokens, read_manifest
from ftlaunch.findings import refuse
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary

MARK = "Qzxqmarkq"
"""Stands for a message's text, to show what the templates put around it."""


def prompt_format(layouts: list[Layout], vocabulary: Vocabulary, shape: ModelShape) -> dict[str, Any]:
    """What `encode_prompt` needs to know, as JSON. Of several sources, the first with prompts sets the format."""
    layout = next((layout for layout in layouts if not layout.is_text), Layout(is_text=True))
    prompt = layout.prompt
    return {
        "is_text": layout.is_text,
        "template": vars(prompt) if prompt and prompt.names and not prompt.is_column else None,
        "question": prompt.texts[0] if prompt and not prompt.names else None,
        "system": layout.system.texts[0] if layout.system and not layout.system.names else None,
        "takes_images": shape.takes_images,
        "end_ids": vocabulary.end_ids,
        "positions": shape.max_positions,
    }


def encode_prompt(
    tokenizer: Any,
    data_folder: str | Path,
    config: Config,
    prompt: str | list[Message] | dict[str, Any],
    *,
    image_folder: Path | None = None,
) -> list[int]:
    """Tokenizes the user's text, a chat history, or an object of `messages`, `tools` and `images`.

    Images may be embedded. Their paths start at `image_folder`, and without one no file is read and no URL fetched.
    A prompt that leaves the model no room to answer is refused.
    """
    manifest = read_manifest(data_folder)
    saved = manifest["prompts"]
    encoder = Encoder(config, tokenizer, saved["end_ids"], LengthLimit(), manifest["encoder_decoder"])
    try:
        tools = read_tools(prompt.get("tools")) if isinstance(prompt, dict) else None
        turns = prompt.get("messages") if isinstance(prompt, dict) else prompt
        messages = read_messages([{"role": "user", "content": turns}] if isinstance(turns, str) else turns)
        given = sources_in(prompt.get("images")) if isinstance(prompt, dict) else []
        messages, images = place_images(_as_trained(messages, saved), given or None)
        as_text([messages, tools]).encode()
        if saved["is_text"] and not images:
            text = "".join(message["content"] for message in messages)
            ids = encoder.started(encoder.tokens.encode([[Piece(text, False)]])[0][0])
        else:
            draft = draft_prompt(encoder, Conversation(messages, tools=tools, images=images), saved, image_folder)
            (encoded,) = encoder.encode([draft])
            if isinstance(encoded, BadRow):
                raise encoded
            ids = with_images(encoded.prompt_ids, draft, encoder)
    except BadRow as bad:
        detail = f": {bad.detail}" if bad.detail else ""
        fix = bad.fix if "image" in bad.problem else "give text, or role and content messages"
        raise refuse("prompt", f"the prompt {bad.problem}{detail}", fix) from None
    except UnicodeEncodeError:
        raise refuse("prompt", "the prompt has bytes that are not valid text", "give it as UTF-8") from None
    if saved["positions"] and len(ids) >= saved["positions"]:
        message = f"the prompt has {len(ids):,} tokens, and the model has {saved['positions']:,} positions"
        raise refuse("index_out_of_range", message, "shorten the prompt")
    return ids


def draft_prompt(encoder: Encoder, asked: Conversation, saved: dict[str, Any], image_folder: Path | None) -> Draft:
    """Renders a prompt with its images. `saved` is the run's `prompt_format`."""
    if asked.images and (saved["is_text"] or not saved.get("takes_images")):
        raise BadRow("has an image, and this run's model reads only text", "leave it out")
    if not image_folder and any(isinstance(each, str) and not each.startswith("data:") for each in asked.images):
        raise BadRow("has an image that is named, not embedded", "send it as a data: URL in base64")
    draft = encoder.draft(asked, checked=False)
    if asked.images:
        encoder.add_images(draft, asked.images, image_folder or Path(), load_processor(_processor_folder(encoder)))
    return draft


def with_images(ids: list[int], draft: Draft, encoder: Encoder) -> list[int]:
    return ImageTokens(ids, draft.images, _processor_folder(encoder)) if draft.images else ids


def _processor_folder(encoder: Encoder) -> Path:
    return Path(encoder.tokens.tokenizer.name_or_path)


def _as_trained(messages: list[Message], saved: dict[str, Any]) -> list[Message]:
    if saved["template"]:
        template = Field(tuple(saved["template"]["texts"]), tuple(saved["template"]["names"]))
        messages = [
            each | {"content": _filled_behind_images(template, each["content"])} if each["role"] == "user" else each
            for each in messages
        ]
    if saved["system"] and messages[0]["role"] != "system":
        return [{"role": "system", "content": saved["system"]}, *messages]
    return messages


def _filled_behind_images(template: Field, text: str) -> str:
    question = text.lstrip(IMAGE)
    return text.removesuffix(question) + _filled(template, question)


def _filled(template: Field, text: str) -> str:
    try:
        values = json.loads(text)
        # JSON with more keys than a lone field's is itself that field's text.
        if isinstance(values, dict) and (len(set(template.names)) > 1 or len(values) == 1):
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
