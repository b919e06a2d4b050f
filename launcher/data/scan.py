"""The first pass over the data: detects each file's layout, checks every row, and keeps only hashes."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np
import xxhash

from ftlaunch.config.tasks import ExampleKind
from ftlaunch.data.chat.messages import Conversation, Message
from ftlaunch.data.detection import detect_layout, is_header
from ftlaunch.data.fields import listed
from ftlaunch.data.layout import Layout
from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.readers.sources import Source
from ftlaunch.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Record
from ftlaunch.data.selection import Keys, RowNumbers
from ftlaunch.data.tally import Tally
from ftlaunch.findings import Finding, Refusal, error, note, warning

_DETECTION_ROWS = 200


@dataclass
class File:
    number: int
    source: Source
    reader: Reader
    first_row: int
    """Rows are numbered through all files, bad ones included."""
    layout: Layout | None = None

    def records(self) -> Iterator[Record]:
        return self.reader.records(partial(is_header, self.source.settings))


class Scan:
    def __init__(self, kind: ExampleKind, encoder_decoder: bool, tally: Tally) -> None:
        self.kind, self.encoder_decoder, self.tally = kind, encoder_decoder, tally
        self.files: list[File] = []
        self.findings: list[Finding] = []
        self._prompts, self._contents = array("Q"), array("Q")

    @property
    def keys(self) -> tuple[Keys, Keys]:
        """For each row, a hash of its prompt and one of all its text."""
        return np.array(self._prompts, dtype=np.uint64), np.array(self._contents, dtype=np.uint64)

    def add(self, source: Source) -> RowNumbers:
        """Reads a source, and returns the numbers of its good rows."""
        good = array("q")
        self.findings += source.findings
        for reader in source.readers:
            file = File(len(self.files), source, reader, len(self._prompts))
            self.files.append(file)
            try:
                self._read(file, good)
            except Refusal as refusal:
                self.findings += refusal.findings
            self.tally.totals[file.number] = len(self._prompts) - file.first_row
            self.findings += reader.findings
        return np.array(good, dtype=np.int64)

    def _read(self, file: File, good: "array[int]") -> None:
        records = file.records()
        head = list(islice(records, _DETECTION_ROWS))
        if not head:
            report = error if len(file.source.readers) == 1 else warning
            raise Refusal(report("data_empty", f"{file.reader.name} has no rows", "check that it is the right file"))
        if rows := [record.columns for record in head if isinstance(record.columns, dict)]:
            file.layout = detect_layout(file.source.settings, rows, file.reader.name, self.kind)
            self._report(file.reader.name, file.layout)
        for record in chain(head, records if file.layout else ()):
            keys = (0, 0)
            try:
                if isinstance(record.columns, BadRow):
                    raise record.columns
                assert file.layout is not None
                if self.kind != "prompts" and file.layout.is_undesirable(record.columns):
                    self.tally.remark(file.number, file.reader, record.line, {"undesirable"})
                else:
                    keys = _keys(file.layout.conversation(record.columns, self.kind))
                    good.append(len(self._prompts))
            except BadRow as bad:
                self.tally.bad(file.number, file.reader, record.line, bad)
            self._prompts.append(keys[0])
            self._contents.append(keys[1])

    def _report(self, name: str, layout: Layout) -> None:
        if layout.is_text and self.encoder_decoder:
            message = f"{name} is raw text, and an encoder-decoder model needs an input and a target"
            raise Refusal(error("data_columns", message, "name them with data.prompt=COLUMN data.response=COLUMN"))
        if any(file.layout == layout for file in self.files[:-1]):
            return
        if layout.rejected and self.kind == "responses":
            message = f"{name} has preference pairs; only the chosen answers are learned"
            self.findings.append(note("data_pairs", message, "to learn from both answers, use recipe=dpo"))
        if layout.unused and self.kind != "prompts":
            message = f"{name}: the model does not see {listed(layout.unused)}"
            fix = "to use a column, name it in data.prompt or data.response"
            self.findings.append(note("data_unused_columns", message, fix))


def _keys(conversation: Conversation) -> tuple[int, int]:
    """Hashes that ignore case and spacing, since rows that differ only in those are duplicates to a model."""
    if conversation.text is not None:
        prompt, rest = conversation.text, ""
    else:
        prompt = "\0".join(map(_text, conversation.history))
        rest = "\0".join(_text(each) for each in (conversation.answer, conversation.rejected) if each)
        rest += json.dumps(conversation.tools, ensure_ascii=False, default=str) if conversation.tools else ""
    if len(prompt) + len(rest) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)
    try:
        key = xxhash.xxh3_64_intdigest(" ".join(prompt.casefold().split()).encode())
        return key, xxhash.xxh3_64_intdigest(" ".join(rest.casefold().split()).encode(), key)
    except UnicodeEncodeError:
        raise BadRow("has bytes that are not valid text", "save the file as UTF-8 or set data.encoding") from None


def _text(message: Message) -> str:
    return str(message["content"]) if len(message) == 2 else json.dumps(message, ensure_ascii=False, default=str)
