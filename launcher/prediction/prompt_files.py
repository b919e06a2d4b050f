"""The rows of a user's file as prompts. It is read as training reads files, and needs no answers."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ftlaunch.common.terminal import print_findings
from ftlaunch.config.schema import SourceConfig
from ftlaunch.config.tasks import ExampleKind
from ftlaunch.data.chat.messages import Conversation
from ftlaunch.data.columns import Column, survey
from ftlaunch.data.detection import SYSTEMS, TOOLS, detect_layout, header_score
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.fields import Field, listed, names_in
from ftlaunch.data.images.files import is_path, path_of
from ftlaunch.data.images.placing import folder_of, images_column, with_placeholders
from ftlaunch.data.layout import Layout
from ftlaunch.data.lengths import length_limit
from ftlaunch.data.named_columns import named_layout
from ftlaunch.data.prompts import draft_prompt, encode_prompt, with_images
from ftlaunch.data.readers.formats import format_by_name
from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.readers.sources import find_source, training_settings
from ftlaunch.data.readers.tables import repeated_column
from ftlaunch.data.readers.text_files import file_encoding, open_text
from ftlaunch.data.rows import BadRow, Record, as_text, plain_name
from ftlaunch.data.store import Examples, read_manifest
from ftlaunch.data.transforms import transformed
from ftlaunch.findings import Finding, Refusal, note, refuse
from ftlaunch.inference.models import TrainedRun

SURROGATE = re.compile("[\ud800-\udfff]")


class Prompt(NamedTuple):
    ids: list[int]
    is_cut: bool = False


class Place(NamedTuple):
    file: int
    """Which of the readers the row is in."""
    line: int


def _stem(column: str) -> str:
    return plain_name(re.split(r"[.\[]", column)[0])


def _check_unambiguous(reader: Reader, layout: Layout) -> None:
    """Columns may share a name, unless the model is to see one of them."""
    if not reader.table:
        return
    names = [layout.system_column, layout.context, layout.history, layout.tools, layout.images]
    for field in filter(None, (layout.prompt, layout.response, layout.system)):
        names.extend(field.names)
    for name in filter(None, names):
        if {plain_name(name), _stem(name)}.intersection(reader.table.repeated):
            raise repeated_column(reader.name, reader.table, name)


class PromptFile:
    """One pass finds the columns and counts the rows. No row is kept in memory.

    `typed` has the keys that the user has set for this file. With `copies`, it is read from a copy in that folder.
    """

    def __init__(self, trained: TrainedRun, path: str, typed: Collection[str] = (), copies: Path | None = None) -> None:
        self._trained = trained
        self._typed = typed
        config = trained.config
        stored = trained.run.config().data
        # The sheet and the encoding of the training data say nothing about this file's.
        given = {key: getattr(config.data, key) for key in ("split", "subset", "encoding") if f"data.{key}" in typed}
        source = find_source(
            SourceConfig(path=path, **given), replace(config, data=replace(stored, limit=None)), held_out=True
        )
        if source.slice:
            raise refuse("data_split", "every row of the file is answered", "leave the slice out of data.split")
        self._kind: ExampleKind = "responses" if config.task_spec.gives_scores else "prompts"
        is_renamed = any(f"data.{key}" in typed for key in ("prompt", "response", "images"))
        self._formats = [config.data] if is_renamed else training_settings(config)
        self.readers = source.readers
        self.findings: list[Finding] = list(source.findings)
        self.count = 0
        self.columns: set[str] = set()
        self._layouts: list[Layout] = []
        self._needs_image = Examples(trained.run.data, "train").all_have_images
        for number, reader in enumerate(self.readers):
            reader.holds_prompts = True
            if copies:
                reader.read_from_copy(copies / str(number))
            columns, count = survey(self._checked(reader))
            if not columns:
                raise refuse("data_empty", f"{reader.name} has no rows", "a table needs a header, and rows below it")
            self._layouts.append(self._layout(reader.name, columns))
            _check_unambiguous(reader, self._layouts[-1])
            self.count += count
            self.columns.update(columns)
        self.findings = list(dict.fromkeys([*self.findings, *(f for each in self.readers for f in each.findings)]))

    def _records(self, reader: Reader) -> Iterator[Record]:
        return transformed(reader.records(self.header_score), self._formats[0].transform)

    def header_score(self, cells: list[str]) -> int:
        prompts = [None, *(each.prompt for each in self._formats)]
        return max(header_score(SourceConfig(prompt=prompt), cells) for prompt in prompts)

    def _checked(self, reader: Reader) -> Iterator[Record]:
        for record in self._records(reader):
            if isinstance(record.columns, BadRow) and self._trained.config.data.on_bad_rows != "skip":
                message = f"{reader.name} {reader.unit} {record.line} {record.columns.problem}"
                raise refuse(
                    "data_rows", message, "correct it, or leave it without an answer with data.on_bad_rows=skip"
                )
            yield record

    def _layout(self, name: str, columns: dict[str, Column]) -> Layout:
        """The training's own; failing that, its format around whichever column holds the prompt."""
        failure = None
        for settings in self._formats:
            try:
                return self._as_trained(settings, name, columns)
            except Refusal as refusal:
                failure = failure or refusal
        assert failure
        settings = self._formats[0]
        (first, *others) = columns.values()
        is_only_text = not others and any(map(str.isalpha, "".join(map(str, first.samples))))  # Numbers would be ids.
        fields = set(names_in(settings.prompt or ""))
        if self._kind != "prompts" or len(fields) > 1 or "data.prompt" in self._typed:
            raise failure
        try:
            named = SourceConfig(prompt=first.name if is_only_text else None, system=settings.system)
            layout, _ = detect_layout(named, columns, name, "prompts", self._images(settings, name, columns))
        except Refusal:
            message = f"cannot tell which column of {name} is the prompt; its columns are {listed(columns)}"
            raise refuse("data_columns", message, "name it with data.prompt=COLUMN") from None
        assert layout.prompt
        why = f"{name} lacks the training's columns, so" if self._trained.record.data.columns else f"in {name},"
        self.findings.append(note("data_columns", f"{why} the prompt is {layout.prompt}"))
        if settings.prompt and not layout.is_conversation:
            template = Field.parse("prompt", settings.prompt, list(fields), name)
            layout = replace(layout, prompt=Field(template.texts, layout.prompt.names * len(template.names)))
        return replace(layout, response=None, rejected=None)

    def _as_trained(self, settings: SourceConfig, name: str, columns: dict[str, Column]) -> Layout:
        if settings.columns:
            return self._as_named(settings, name, columns)
        if self._kind == "responses":  # A reward model scores each row's answer.
            return detect_layout(replace(settings, rejected=None, preferred="none"), columns, name, "responses")[0]
        images = self._images(settings, name, columns)
        if not settings.prompt:
            # A column that training did not have must not win the detection, or join the prompt.
            known = (*self._trained.record.data.columns, *SYSTEMS, *TOOLS, *names_in(settings.system or ""))
            used = set(map(_stem, known))
            columns = {key: column for key, column in columns.items() if _stem(key) in used}
        named = SourceConfig(prompt=settings.prompt, system=settings.system, images=settings.images)
        return replace(detect_layout(named, columns, name, "prompts", images)[0], response=None, rejected=None)

    def _as_named(self, settings: SourceConfig, name: str, columns: dict[str, Column]) -> Layout:
        """Reads the columns of `data.columns`. A file of prompts need have none of them but the prompt's own."""
        needed = ("prompt", "messages", "response")
        roles = {role: spec if role in needed else f"{spec.rstrip('?')}?" for role, spec in settings.columns.items()}
        if "messages" in roles and "conversation " in self._trained.record.data.description:
            roles.pop("prompt", None)
        return named_layout(replace(settings, columns=roles), columns, name, self._kind)[0]

    def _images(self, settings: SourceConfig, name: str, columns: dict[str, Column]) -> str | None:
        """A model that was trained on text alone is not shown the images that a file happens to list."""
        if not (settings.images or self._trained.record.data.images):
            return None
        return images_column(settings.images, columns, name, takes_images=True)

    def name_of(self, place: Place) -> str:
        reader = self.readers[place.file]
        return f"{reader.name} {reader.unit} {place.line}"

    def conversations(self, skip: int = 0) -> Iterator[tuple[Place, Conversation | BadRow]]:
        """Each row's place, and its messages before the answer."""
        records = ((file, record) for file, reader in enumerate(self.readers) for record in self._records(reader))
        for file, (line, columns) in islice(records, skip, None):
            place = Place(file, line)
            reader = self.readers[file]
            layout = self._layouts[file]
            try:
                if isinstance(columns, BadRow):
                    raise columns
                conversation = layout.conversation(columns, self._kind)
                folder = folder_of(reader.path, self._trained.config.data.image_dir).absolute()
                images = [str(path_of(str(each), folder)) if is_path(each) else each for each in conversation.images]
                if self._needs_image and not images:
                    raise BadRow("has no image, unlike every row of the training data")
                yield place, replace(conversation, images=images)
            except BadRow as bad:
                yield place, bad


def prompts_in(trained: TrainedRun, path: Path) -> list[Any]:
    """For `generate`: each row as text, or as an object of `messages` and `tools`. Plain text has one on each line."""
    if path.is_file() and format_by_name(path) in (None, "text"):
        with open_text(path, file_encoding(path, str(path))) as text:
            lines = [line.strip() for line in text if line.strip()]
        if not lines:
            raise refuse("data_empty", f"{path} is empty", "write a prompt on each line")
        if "\t" not in lines[0]:  # Excel saves tables as text too.
            return lines
    file = PromptFile(trained, str(path))
    prompts = list[Any]()
    print_findings(file.findings)
    for place, each in file.conversations():
        if isinstance(each, BadRow):
            message = f"{file.name_of(place)} {each.problem}"
            raise refuse("data_rows", message, "correct it; `ftlaunch predict` passes over such rows")
        is_plain = [message["role"] for message in each.history] == ["user"]
        messages = with_placeholders(each.history)
        asked = messages[0]["content"] if is_plain else messages
        prompts.append({"messages": asked, "tools": each.tools, "images": each.images})
    return prompts


class PromptEncoder:
    """Tokenizes many conversations at once. Only `data.max_length` cuts one, as in training."""

    def __init__(self, trained: TrainedRun, answer_tokens: int) -> None:
        self._trained = trained
        shape = trained.record.shape
        self._saved = read_manifest(trained.run.data)["prompts"]
        self._with_answers = trained.config.task_spec.gives_scores
        limit = length_limit(trained.config, shape)
        if shape.max_positions and not (shape.encoder_decoder or self._with_answers):
            # A prompt that is cut anyway leaves room for its answer. Any other keeps all that leaves room for a token.
            reserved = min(answer_tokens, shape.max_positions // 2) if limit.may_cut else 1
            limit = replace(limit, tokens=min(limit.tokens, shape.max_positions - reserved))
        end_ids = trained.record.vocabulary.end_ids
        self._encoder = Encoder(trained.config, trained.tokenizer, end_ids, limit, shape.encoder_decoder)

    def encode(self, conversations: list[Conversation | BadRow]) -> list[Prompt | BadRow]:
        results: dict[int, Prompt | BadRow] = {}
        drafts = {}
        for place, conversation in enumerate(conversations):
            try:
                if isinstance(conversation, BadRow):
                    raise conversation
                if SURROGATE.search(as_text([conversation.history, conversation.tools])):
                    raise BadRow("has bytes that are not valid text")
                if self._saved["is_text"]:
                    results[place] = Prompt(self._as_text(conversation))
                else:
                    asked = replace(conversation, answer=conversation.answer if self._with_answers else None)
                    drafts[place] = draft_prompt(self._encoder, asked, self._saved, Path.cwd())
            except BadRow as bad:
                results[place] = bad
        for place, encoded in zip(drafts, self._encoder.encode(list(drafts.values())), strict=True):
            if isinstance(encoded, BadRow):
                results[place] = encoded
                continue
            ids = encoded.examples[0].input_ids if self._with_answers else encoded.prompt_ids
            is_cut = bool({"prompt_cut", "answer_cut"} & encoded.remarks)
            results[place] = Prompt(with_images(ids, drafts[place], self._encoder), is_cut)
        return [results[place] for place in range(len(conversations))]

    def _as_text(self, conversation: Conversation) -> list[int]:
        trained = self._trained
        try:
            return encode_prompt(trained.tokenizer, trained.run.data, trained.config, conversation.history)
        except Refusal as refusal:
            raise BadRow("cannot be answered", detail=str(refusal)) from None
