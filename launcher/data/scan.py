"""Before anything is tokenized: detects each file's layout, checks every row, and keeps only hashes."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ftlaunch.config.schema import Config
from ftlaunch.data.chat.messages import Conversation
from ftlaunch.data.columns import Column, survey
from ftlaunch.data.detection import detect_layout, header_score
from ftlaunch.data.final_answer import final_answer
from ftlaunch.data.images.placing import folder_of, images_column
from ftlaunch.data.layout import Layout
from ftlaunch.data.named_columns import named_layout
from ftlaunch.data.premade import check_ids
from ftlaunch.data.progress import FOLDER, Progress
from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.readers.sources import Source
from ftlaunch.data.row_keys import KEYS_PER_ROW, Keys, characters_in, keys_of
from ftlaunch.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Record
from ftlaunch.data.selection import RowNumbers
from ftlaunch.data.tally import Counts, Event, Tally
from ftlaunch.data.transforms import transformed
from ftlaunch.data.workers import in_batches
from ftlaunch.findings import Finding, Refusal, error, warning
from ftlaunch.model.shape import ModelShape

MOST_WORDS_IN_AN_ANSWER = 20
_KEYS_FILE = f"{FOLDER}/keys"
_Row = tuple[int, int, dict[str, Any] | BadRow]
"""A file's number, a line, and its columns."""


@dataclass
class File:
    number: int
    source: Source
    reader: Reader
    rows: range = range(0)
    """The file's rows that `data.split` takes, bad ones included. There are none where the file is refused."""
    first_row: int = 0
    """The number of the first of them, where rows are numbered through all files."""
    layout: Layout | None = None
    columns: dict[str, Column] = field(default_factory=dict)

    @property
    def span(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.rows))

    @property
    def folder(self) -> Path:
        return folder_of(self.reader.path, self.source.settings.image_dir)

    def all_records(self) -> Iterator[Record]:
        settings = self.source.settings
        return transformed(self.reader.records(partial(header_score, settings)), settings.transform)

    def records(self) -> Iterator[Record]:
        return self.records_from(self.first_row)

    def records_from(self, row: int) -> Iterator[Record]:
        """Its rows from this one on, as numbered through all files. A file that lies before that is not opened."""
        left = self.rows[max(0, row - self.first_row) :]
        return islice(self.all_records(), left.start, left.stop) if left else iter(())


@dataclass
class _Surveyed:
    """What reading a file once has shown."""

    columns: dict[str, Column]
    rows: int
    unit: str
    encoding: str | None
    findings: list[Finding]


@dataclass
class _Checked:
    """How far the check of all rows has got."""

    counts: Counts
    rows: int = 0
    images: int = 0


class Scan:
    """It keeps its progress in `folder`. `token_rows` is how many token ids the model has."""

    def __init__(
        self, sources: list[Source], config: Config, shape: ModelShape, token_rows: int, tally: Tally, folder: Path
    ) -> None:
        self._token_rows = token_rows
        self._folder = folder
        self.kind = config.task_spec.examples
        self._config = config
        self._shape = shape
        self.files: list[File] = []
        self.findings: list[Finding] = []
        for source in sources:
            self._add(source)
        first_row = 0
        for file in self.files:
            file.first_row = first_row
            first_row = first_row + len(file.rows)
            tally.add_file(file.reader, len(file.rows))

        checked = self._check_all(tally)
        if checked.rows != first_row:
            raise Refusal(error("data_format", "the data changed while it was read", "launch again once it is written"))
        self.images = checked.images
        """How many the good rows have."""
        self.keys: Keys = np.fromfile(folder / _KEYS_FILE, np.uint64).reshape(-1, KEYS_PER_ROW)
        """For each row, its `keys_of`, or zeros for a row that is left out."""
        self.openings, self.prompts, self.contents = self.keys.T

    def good_rows(self, source: Source) -> RowNumbers:
        files = [file for file in self.files if file.source is source]
        return np.concatenate([file.first_row + np.flatnonzero(self.contents[file.span]) for file in files])

    def _check_all(self, tally: Tally) -> _Checked:
        with Progress(self._folder, "check") as progress:
            checked: _Checked = progress.state or _Checked(tally.counts)
            tally.counts = checked.counts
            keys = progress.open(_KEYS_FILE)
            bare_layouts = [file.layout and file.layout.without_fixed_text() for file in self.files]
            first = checked.rows
            rows = ((file.number, *record) for file in self.files for record in file.records_from(first))
            for found, events, images in in_batches(partial(self._check, bare_layouts), rows):
                keys.write(found.tobytes())
                tally.add(events)
                checked.rows += len(found) // KEYS_PER_ROW
                checked.images += images
                progress.save_if_due(checked)
            progress.save(checked)
        return checked

    def _survey(self, file: File) -> _Surveyed:
        reader = file.reader
        progress = Progress(self._folder, f"survey-{file.number}")
        surveyed: _Surveyed | None = progress.state
        if surveyed:
            reader.unit = surveyed.unit
            reader.encoding = surveyed.encoding
            reader.findings = surveyed.findings
        else:
            surveyed = _Surveyed(*survey(file.all_records()), reader.unit, reader.encoding, reader.findings)
            progress.save(surveyed)
        return surveyed

    def _add(self, source: Source) -> None:
        self.findings += source.findings
        files = [File(number, source, reader) for number, reader in enumerate(source.readers, len(self.files))]
        self.files += files
        for file in files:
            try:
                self._detect(file)
            except Refusal as refusal:
                self.findings += refusal.findings
            self.findings += file.reader.findings
        if source.slice and (total := sum(len(file.rows) for file in files)):
            wanted = source.slice.of(total)
            before = 0
            if not wanted:
                message = f"data.split={source.settings.split} takes none of the {total:,} rows"
                self.findings.append(error("data_split", message, "widen the slice"))
            for file in files:
                own = file.rows
                file.rows = own[max(0, wanted.start - before) : max(0, wanted.stop - before)]
                before = before + len(own)

    def _detect(self, file: File) -> None:
        name = file.reader.name
        surveyed = self._survey(file)
        file.columns = surveyed.columns
        if not surveyed.rows:
            report = error if len(file.source.readers) == 1 else warning
            raise Refusal(report("data_empty", f"{name} has no rows", "check that it is the right file"))
        if file.columns:
            layout, findings = self._layout(file)
            layout = layout.with_text_in([name for name, column in file.columns.items() if column.holds_text])
            if self._config.reference_rewards and not (layout.response or layout.is_conversation):
                message = f"the reward {self._config.reference_rewards[0]} needs each row's answer, and {name} has none"
                raise Refusal(error("reward", message, "name its column with data.response"))
            if layout.is_text and self._shape.encoder_decoder:
                message = f"{name} is raw text, and an encoder-decoder model needs an input and a target"
                raise Refusal(error("data_columns", message, "name them with data.prompt=COLUMN data.response=COLUMN"))
            if all(other.layout != layout for other in self.files):
                self.findings += findings
            file.layout = layout
            for column in file.columns.values():
                if column.name not in layout.unused:  # Thousands of files would each keep megabytes.
                    column.samples.clear()
        file.rows = range(surveyed.rows)

    def _layout(self, file: File) -> tuple[Layout, list[Finding]]:
        settings = file.source.settings
        name = file.reader.name
        takes_margin = self._config.task_spec.gives_scores
        if settings.columns:
            return named_layout(settings, file.columns, name, self.kind, takes_margin=takes_margin)
        images = images_column(settings.images, file.columns, name, self._shape.takes_images)
        return detect_layout(settings, file.columns, name, self.kind, images, takes_margin=takes_margin)

    def _check(self, bare_layouts: list[Layout | None], rows: list[_Row]) -> tuple["array[int]", list[Event], int]:
        keys = array("Q")
        images = 0
        events: list[Event] = []
        for number, line, columns in rows:
            layout = bare_layouts[number]
            found = (0, 0, 0)
            try:
                if isinstance(columns, BadRow):
                    raise columns
                if layout is None:
                    raise BadRow("has no columns")
                if self.kind in ("responses", "pairs") and layout.is_undesirable(columns):
                    events.append((number, line, {f"undesirable:{layout.verdict}"}))
                elif layout.is_tie(columns):
                    events.append((number, line, {f"tie:{layout.winner and layout.winner.column}"}))
                else:
                    conversation = layout.conversation(columns, self.kind)
                    _check_reference(conversation, self._config.reference_rewards)
                    if conversation.tokens:
                        check_ids(conversation.tokens[0], self._token_rows)
                    if characters_in(conversation) > MAX_ROW_CHARACTERS:
                        raise BadRow(TOO_LARGE)
                    found = keys_of(conversation)
                    images += len(conversation.images)
            except BadRow as bad:
                events.append((number, line, bad))
            keys.extend(found)
        return keys, events, images


def _check_reference(conversation: Conversation, rewards: list[str]) -> None:
    """Raises `BadRow` where no completion could earn one of these rewards."""
    if not rewards:
        return
    if not conversation.answer:
        raise BadRow(f"has no answer for the reward {rewards[0]} to compare with", "fill them in")
    if "correct_answer" in rewards:
        final = final_answer(conversation.answer["content"])
        if not final.text or (not final.is_marked and len(final.text.split()) > MOST_WORDS_IN_AN_ANSWER):
            fix = "name a column of final answers with data.response, mark them with \\boxed{} or ####"
            raise BadRow("has no final answer that the reward correct_answer could find", fix)
