"""Finds a file's column of images, and gives each image of a row its place in the conversation."""

import re
from pathlib import Path
from typing import Any

from ftlaunch.data.chat.messages import Message
from ftlaunch.data.chat.parts import IMAGE, image_source
from ftlaunch.data.columns import Column
from ftlaunch.data.fields import Field
from ftlaunch.data.rows import BadRow, plain_name, structured

PLACEHOLDER = "<image>"
# In LLaVA's format a line break goes with the placeholder, and the chat template writes its own.
_PLACES = re.compile(f"{PLACEHOLDER}\n?|{IMAGE}")
_IMAGE_TAG = re.compile(f"<img>([^<>\n]+)</img>\n?|{IMAGE}")
_RUN_OF_TOKENS = re.compile(r"(<[^<>\s]{1,40}>|\[IMG\])\1{3,}")
_NAMES = ("images", "image")
_OTHER_NAMES = ("image_paths", "image_path", "image_urls", "image_url", "img", "picture", "photo", "file_name")
"""Text data has these as mere records of its origin, so they count only for a model that takes images."""
_LOOKS_LIKE_IMAGE = re.compile(r"(data:|https?://).*|.*\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic)", re.I | re.DOTALL)


def images_column(setting: str | None, columns: dict[str, Column], file: str, takes_images: bool) -> str | None:
    """The column that `data.images` names; unset, one that is called and looks like it."""
    if setting:
        return None if setting == "none" else Field.parse("images", setting, list(columns), file).names[0]
    by_name = {plain_name(name): column for name, column in columns.items()}
    names = (*_NAMES, *_OTHER_NAMES) if takes_images else _NAMES
    found = (by_name[name] for name in names if name in by_name)
    return next((column.name for column in found if any(map(_holds_images, column.samples))), None)


def _holds_images(cell: Any) -> bool:
    try:
        return any(isinstance(each, bytes) or _LOOKS_LIKE_IMAGE.fullmatch(each) for each in sources_in(cell))
    except BadRow:
        return False


def sources_in(cell: Any) -> list[str | bytes]:
    values = cell if isinstance(cell := structured(cell), list) else [cell]
    return list(filter(None, map(image_source, values)))


def with_tagged_images(history: list[Message]) -> list[Message]:
    """Reads Qwen-VL's `<img>PATH</img>` in a question as the image that it names."""
    return [
        _with_tags_read(each) if each["role"] == "user" and "<img>" in each["content"] else each for each in history
    ]


def _with_tags_read(message: Message) -> Message:
    own = iter(message.get("images", []))
    sources = []

    def read(found: re.Match[str]) -> str:
        if found[0] != IMAGE and not _LOOKS_LIKE_IMAGE.fullmatch(found[1].strip()):
            return found[0]
        sources.append(next(own, None) if found[0] == IMAGE else found[1].strip())
        return IMAGE

    content = _IMAGE_TAG.sub(read, message["content"])
    return message | {"content": content, "images": sources} if sources else message


def place_images(history: list[Message], given: list[str | bytes] | None) -> tuple[list[Message], list[str | bytes]]:
    """Returns messages with `IMAGE` for each image, and the images' sources in that order.

    `given` is the row's cell of images, None where there is no such column. They fill the parts that have no source and
    the `<image>` placeholders. With neither, they go before the first question.
    """
    if given is None and not any(IMAGE in message["content"] for message in history):
        return history, []
    placed = []
    places = []
    for message in history:
        own = list(message.get("images", []))
        text = message["content"]
        if text.count(IMAGE) != len(own):
            raise BadRow(f"has the noncharacter U+{ord(IMAGE):X} in its text", "remove it")
        if given is None:
            places += own
        elif message["role"] != "assistant":
            places += [own.pop(0) if mark == IMAGE else None for mark in _PLACES.findall(text)]
            text = _PLACES.sub(IMAGE, text)
        placed.append({key: value for key, value in message.items() if key != "images"} | {"content": text})
    given = list(given or [])
    if given and not places and (first := next((each for each in placed if each["role"] == "user"), None)):
        first["content"] = IMAGE * len(given) + first["content"]
        return placed, given
    if places and all(places) and len(places) == len(given):  # The column only repeats what the parts hold.
        given = []
    if places.count(None) != len(given):
        fix = f"give each image one {PLACEHOLDER} or image part, and name their column with data.images"
        detail = f"{places.count(None)} for {len(given)} image{'s' * (len(given) != 1)}"
        raise BadRow("has placeholders that do not match its images in number", fix, detail)
    return placed, [source or given.pop(0) for source in places]


def readable(messages: list[Message]) -> list[Message]:
    """The messages as people and rewards are shown them."""
    return [each | {"content": each["content"].replace(IMAGE, PLACEHOLDER)} for each in messages]


def with_placeholders(messages: list[Message]) -> list[Message]:
    """Undoes `place_images`."""
    return [each | {"content": each["content"].replace(IMAGE, f"{PLACEHOLDER}\n")} for each in messages]


def with_counts(text: str) -> str:
    """Decoded tokens, with each image's run of one token counted in place of written out."""
    return _RUN_OF_TOKENS.sub(lambda run: f"{run[1]}(x{len(run[0]) // len(run[1])})", text)


def folder_of(data_file: Path | None, image_dir: str | None) -> Path:
    """Where the relative paths of a file's images start."""
    if image_dir:
        return Path(image_dir).expanduser()
    return data_file.parent if data_file else Path.cwd()
