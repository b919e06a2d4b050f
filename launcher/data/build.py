"""The second pass over the data: tokenizes the chosen rows and writes them to the store."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from ftlaunch.data.chat.messages import Message
from ftlaunch.data.encoder import Draft, Encoder
from ftlaunch.data.rows import BadRow
from ftlaunch.data.scan import File
from ftlaunch.data.selection import RowNumbers
from ftlaunch.data.store import SPLITS, Row, Split, SplitWriter
from ftlaunch.data.tally import Tally

# The tokenizer needs about a hundred bytes for each character that it holds.
_BATCH_CHARACTERS = 200_000
HELD_OUT = -1


class _Pending(NamedTuple):
    line: int
    use: int
    keeps_row: bool
    draft: Draft
    messages: list[Message]
    columns: dict[str, Any]


def write_examples(
    folder: Path, files: list[File], uses: RowNumbers, encoder: Encoder, tally: Tally
) -> dict[Split, SplitWriter]:
    """Writes both splits. `uses` says for each row how often it is trained on, or that it is `HELD_OUT`."""
    with ExitStack() as stack:
        writers = {
            split: stack.enter_context(closing(SplitWriter(folder, split, encoder.encoder_decoder))) for split in SPLITS
        }
        for file in files:
            own = uses[file.first_row : file.first_row + tally.totals[file.number]]
            for batch in _batches(file, own.tolist(), encoder, tally) if own.any() else ():
                for row, encoded in zip(batch, encoder.encode([row.draft for row in batch]), strict=True):
                    if isinstance(encoded, BadRow):
                        tally.bad(file.number, file.reader, row.line, encoded)
                        continue
                    tally.remark(file.number, file.reader, row.line, encoded.remarks)
                    kept = (
                        Row(row.messages, row.draft.reference, encoded.prompt_ids, row.columns)
                        if row.keeps_row
                        else None
                    )
                    writer = writers["eval" if row.use == HELD_OUT else "train"]
                    writer.add(encoded.examples, kept, file.number, row.line, abs(row.use))
    return writers


def _batches(file: File, uses: list[int], encoder: Encoder, tally: Tally) -> Iterator[list[_Pending]]:
    batch: list[_Pending] = []
    characters = 0
    for use, record in zip(uses, file.records(), strict=False):
        if not use or file.layout is None or isinstance(record.columns, BadRow):
            continue
        keeps_row = use == HELD_OUT or encoder.kind == "prompts"
        try:
            conversation = file.layout.conversation(record.columns, encoder.kind)
            draft = encoder.draft(conversation, with_prompt=keeps_row)
        except BadRow as bad:
            tally.bad(file.number, file.reader, record.line, bad)
            continue
        batch.append(_Pending(record.line, use, keeps_row, draft, conversation.history, record.columns))
        characters += sum(len(piece.text) for pieces in draft.sequences for piece in pieces)
        if characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch
