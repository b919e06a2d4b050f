"""Tokenizes the chosen rows and writes them to the store."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ftlaunch.data.chat.saving import Sample, write_samples
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.rows import BadRow
from ftlaunch.data.scan import File
from ftlaunch.data.selection import RowNumbers
from ftlaunch.data.store import SPLITS, Chunk, Row, Split, SplitWriter
from ftlaunch.data.tally import Event, Tally
from ftlaunch.data.workers import in_batches

HELD_OUT = -1
_Chosen = tuple[int, int, int, dict[str, Any]]
"""A file's number, a line, the row's use, and its columns."""
_Form = tuple[frozenset[str], bool, frozenset[str]]
"""The steps that a prompt needs, whether it has tools, and its roles."""


@dataclass
class _Encoded:
    chunks: dict[Split, Chunk]
    events: list[Event] = field(default_factory=list)
    samples: dict[_Form, Sample] = field(default_factory=dict)


def write_examples(
    folder: Path, files: list[File], uses: RowNumbers, encoder: Encoder, tally: Tally
) -> tuple[dict[Split, SplitWriter], set[str]]:
    """Writes both splits, and also returns the steps of `adaptations.STEPS` that the rows needed.

    `uses` says for each row how often it is trained on, or that it is `HELD_OUT`.
    """
    samples: dict[_Form, Sample] = {}
    with ExitStack() as stack:
        writers = {split: stack.enter_context(closing(SplitWriter(folder, split))) for split in SPLITS}
        for encoded in in_batches(partial(_encode, files, encoder), _chosen(files, uses)):
            tally.add(encoded.events)
            samples = encoded.samples | samples
            for split, chunk in encoded.chunks.items():
                writers[split].write(chunk)
    steps = {step for needed, _, _ in samples for step in needed}
    write_samples(folder, steps, list(samples.values()))
    return writers, steps


def _chosen(files: list[File], uses: RowNumbers) -> Iterator[_Chosen]:
    for file in files:
        own = uses[file.span]
        for use, (line, columns) in zip(own.tolist() if own.any() else (), file.records(), strict=False):
            if use and not isinstance(columns, BadRow):
                yield file.number, line, use, columns


def _encode(files: list[File], encoder: Encoder, rows: list[_Chosen]) -> _Encoded:
    result = _Encoded({split: Chunk(encoder.encoder_decoder) for split in SPLITS})
    drafted, drafts = [], []
    for number, line, use, columns in rows:
        layout, keeps_row = files[number].layout, use == HELD_OUT or encoder.kind == "prompts"
        assert layout is not None
        try:
            conversation = layout.conversation(columns, encoder.kind)
            drafts.append(encoder.draft(conversation, with_prompt=keeps_row))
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
        if draft.rendered:
            messages, tools = draft.rendered
            result.samples.setdefault(
                (draft.steps, bool(tools), frozenset([each["role"] for each in messages])), draft.rendered
            )
        row = None if history is None else Row(history, draft.reference, encoded.prompt_ids, columns)
        result.chunks["eval" if use == HELD_OUT else "train"].add(encoded.examples, row, number, line, abs(use))
    result.events.sort(key=lambda event: event[:2])
    return result
