"""Tokenizes the chosen rows and writes them to the store."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ftlaunch.data.chat.saving import Sample, write_samples
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.images import stamps
from ftlaunch.data.images.files import is_path
from ftlaunch.data.images.placing import readable
from ftlaunch.data.images.processor import ImageProcessor
from ftlaunch.data.progress import Progress
from ftlaunch.data.rows import BadRow
from ftlaunch.data.scan import File
from ftlaunch.data.selection import RowNumbers
from ftlaunch.data.splitting import HELD_OUT
from ftlaunch.data.store import SPLITS, Row, Split
from ftlaunch.data.store_writer import Chunk, Measures, SplitWriter, write_by_length
from ftlaunch.data.tally import Counts, Event, Tally
from ftlaunch.data.workers import in_batches

IMAGE_ROWS_PER_BATCH = 4
_Chosen = tuple[int, int, int, dict[str, Any]]
"""A file's number, a line, the row's use, and its columns."""
_Form = tuple[frozenset[str], bool, frozenset[str]]
"""The steps that a prompt needs, whether it has tools, and its roles."""


@dataclass
class _Encoded:
    rows: int
    chunks: dict[Split, Chunk]
    events: list[Event] = field(default_factory=list)
    samples: dict[_Form, Sample] = field(default_factory=dict)
    stamps: list[str] = field(default_factory=list)
    pixels_per_token: float = 0.0


@dataclass
class Written:
    """What has been written so far."""

    counts: Counts
    measures: dict[Split, Measures] = field(default_factory=lambda: {split: Measures() for split in SPLITS})
    rows: int = 0
    """How many of the chosen rows have been tokenized."""
    samples: dict[_Form, Sample] = field(default_factory=dict)
    pixels_per_token: float = 0.0
    """The most pixel values that an example has for each of its tokens."""

    @property
    def steps(self) -> set[str]:
        """The steps of `adaptations.STEPS` that the rows needed."""
        return {step for needed, _, _ in self.samples for step in needed}


def write_examples(
    folder: Path,
    files: list[File],
    uses: RowNumbers,
    encoders: list[Encoder],
    tally: Tally,
    processor: ImageProcessor | None,
) -> Written:
    """Writes both splits, with an encoder for each file.

    `uses` says for each row how often it is trained on, or that it is `HELD_OUT`.
    """
    work = partial(_encode, files, encoders, processor)
    with_margins = any(file.layout and file.layout.margin for file in files)
    with Progress(folder, "tokenize") as progress:
        written: Written = progress.state or Written(tally.counts)
        tally.counts = written.counts
        open_split = partial(SplitWriter, progress, with_images=bool(processor), with_margins=with_margins)
        writers = {split: open_split(split, written.measures[split]) for split in SPLITS}
        noted = progress.open(stamps.FILE) if processor else None
        for encoded in in_batches(work, _chosen(files, uses, written.rows), IMAGE_ROWS_PER_BATCH if processor else 0):
            if noted:
                noted.write("".join(encoded.stamps).encode())
            tally.add(encoded.events)
            for split, chunk in encoded.chunks.items():
                writers[split].write(chunk)
            written.rows += encoded.rows
            written.samples = encoded.samples | written.samples
            written.pixels_per_token = max(written.pixels_per_token, encoded.pixels_per_token)
            progress.save_if_due(written)
        progress.save(written)
    write_samples(folder, list(written.samples.values()))
    for split in SPLITS:
        write_by_length(folder, split)
    return written


def _chosen(files: list[File], uses: RowNumbers, done: int) -> Iterator[_Chosen]:
    """Yields the rows that are used, except for the first `done` of them."""
    first = int(np.flatnonzero(uses)[done - 1]) + 1 if done else 0
    for file in files:
        own = uses[max(first, file.span.start) : file.span.stop]
        if own.any():
            for use, (line, columns) in zip(own.tolist(), file.records_from(first), strict=False):
                if use and not isinstance(columns, BadRow):
                    yield file.number, line, use, columns


def _encode(
    files: list[File], encoders: list[Encoder], processor: ImageProcessor | None, rows: list[_Chosen]
) -> _Encoded:
    result = _Encoded(len(rows), {split: Chunk(encoders[0].encoder_decoder) for split in SPLITS})
    for encoder, own in groupby(rows, lambda row: encoders[row[0]]):
        _add_rows(result, files, encoder, processor, own)
    result.events.sort(key=lambda event: event[:2])
    return result


def _add_rows(
    result: _Encoded, files: list[File], encoder: Encoder, processor: ImageProcessor | None, rows: Iterable[_Chosen]
) -> None:
    drafted = []
    drafts = []
    for number, line, use, columns in rows:
        layout = files[number].layout
        keeps_row = use == HELD_OUT or encoder.kind == "prompts"
        assert layout is not None
        try:
            conversation = layout.conversation(columns, encoder.kind)
            draft = encoder.draft(conversation, with_prompt=keeps_row)
            if processor and conversation.images:
                folder = files[number].folder
                paths = filter(is_path, conversation.images)
                result.stamps += [stamps.stamp_line(number, str(path), folder) for path in paths]
                encoder.add_images(draft, conversation.images, folder, processor)
                conversation.history = readable(conversation.history)
                columns = _without_embedded(columns)
            drafts.append(draft)
            drafted.append((number, line, use, columns, conversation.history if keeps_row else None))
        except BadRow as bad:
            result.events.append((number, line, bad))
    for (number, line, use, columns, history), draft, encoded in zip(
        drafted, drafts, encoder.encode(drafts), strict=True
    ):
        if isinstance(encoded, BadRow):
            result.events.append((number, line, encoded))
            continue
        if encoded.remarks:
            result.events.append((number, line, encoded.remarks))
        if not encoded.examples:
            continue
        if draft.rendered and not encoder.style.template:  # Only the tokenizer's template is saved.
            messages, tools = draft.rendered
            result.samples.setdefault(
                (draft.steps, bool(tools), frozenset([each["role"] for each in messages])), draft.rendered
            )
        row = None if history is None else Row(history, draft.reference, encoded.prompt_ids, columns)
        chunk = result.chunks["eval" if use == HELD_OUT else "train"]
        chunk.add(encoded.examples, row, number, line, abs(use), draft.images)
        if draft.images:
            result.pixels_per_token = max(result.pixels_per_token, draft.pixel_values / len(encoded.prompt_ids))


def _without_embedded(value: Any) -> Any:
    """A row's columns without the images in them, which are stored apart."""
    if isinstance(value, dict):
        return {key: _without_embedded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_embedded, value))
    return None if isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:")) else value
