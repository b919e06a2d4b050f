"""Writes the files that `store.py` describes."""

import json
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ftlaunch.data.checked_files import CheckedArray, CheckedFile
from ftlaunch.data.progress import Progress
from ftlaunch.data.store import IGNORE_INDEX, LEARNED, RECORD, Example, Row, Split

_PACKED = struct.Struct("<q4iqiq")


class Chunk:
    """Examples of one split in their stored form, measured on the way. It is made wherever rows are tokenized."""

    def __init__(self, encoder_decoder: bool) -> None:
        self._encoder_decoder = encoder_decoder
        self.tokens = bytearray()
        self.index = bytearray()
        self.rows = bytearray()
        self.images = bytearray()
        self.image_index = array("q")
        self.margins = array("f")
        self.longest = self.longest_labels = 0

    def add(
        self, examples: list[Example], row: Row | None, file: int, line: int, repeats: int, images: Sequence[bytes] = ()
    ) -> None:
        row_offset = -1
        self.image_index.extend([len(self.images) if images else -1] * len(examples) * repeats)
        if images:
            self.images += struct.pack(f"<{len(images) + 1}I", len(images), *map(len, images)) + b"".join(images)
        if row is not None:
            row_offset = len(self.rows)
            self.rows += json.dumps(vars(row), default=str).encode() + b"\n"
        for example in examples:
            parts = self._parts(example.input_ids, example.labels)
            parts += self._parts(example.rejected_ids, example.rejected_labels)
            if example.desirable is False:
                parts = parts[2:] + parts[:2]
            sizes = [len(part) // 4 for part in parts]
            self.index += _PACKED.pack(len(self.tokens) // 4, *sizes, row_offset, file, line) * repeats
            self.tokens += b"".join(parts)
            self.margins.extend([example.margin or 0.0] * repeats)

    def _parts(self, ids: list[int] | None, labels: list[int] | None) -> list[bytes]:
        """Returns a sequence and its decoder's target, as they are stored."""
        if not ids or labels is None:
            return [b"", b""]
        self.longest = max(self.longest, len(ids) + (len(labels) if self._encoder_decoder else 0))
        stored = np.frombuffer(array("I", ids), np.uint32)
        is_learned = np.frombuffer(array("i", labels), np.int32) != IGNORE_INDEX
        self.longest_labels = max(self.longest_labels, int(np.count_nonzero(is_learned)))
        if self._encoder_decoder:
            return [stored.tobytes(), array("I", labels).tobytes()]
        return [(stored | is_learned * np.uint32(LEARNED)).tobytes(), b""]


@dataclass
class Measures:
    """What the examples of a split add up to."""

    count: int = 0
    tokens: int = 0
    chosen: int = 0
    chosen_tokens: int = 0
    longest: int = 0
    longest_labels: int = 0
    highest_id: int = 0


class SplitWriter:
    """Appends chunks to one split, and adds them to its `measures`."""

    def __init__(
        self, progress: Progress, split: Split, measures: Measures, *, with_images: bool, with_margins: bool
    ) -> None:
        kinds = ["tokens", "index", "rows"]
        if with_images:
            kinds += ["images", "image_index"]
        if with_margins:
            kinds.append("margins")
        self._files = {kind: progress.open(f"{split}.{kind}") for kind in kinds}
        self._measures = measures

    def write(self, chunk: Chunk) -> None:
        tokens, index, rows = (self._files[kind] for kind in ("tokens", "index", "rows"))
        if "margins" in self._files:
            self._files["margins"].write(chunk.margins.tobytes())
        if "images" in self._files:
            images = self._files["images"]
            starts = np.asarray(chunk.image_index, "<i8")
            self._files["image_index"].write(np.where(starts < 0, starts, starts + images.tell()).tobytes())
            images.write(chunk.images)
        records = np.frombuffer(chunk.index, RECORD).copy()
        records["start"] += tokens.tell() // 4
        records["row"][records["row"] >= 0] += rows.tell()
        tokens.write(chunk.tokens)
        index.write(records.tobytes())
        rows.write(chunk.rows)

        measures = self._measures
        measures.count += len(records)
        measures.tokens += int(records["sizes"].sum())
        measures.chosen += int(np.count_nonzero(records["sizes"][:, 0]))
        measures.chosen_tokens += int(records["sizes"][:, 0].sum())
        measures.longest = max(measures.longest, chunk.longest)
        measures.longest_labels = max(measures.longest_labels, chunk.longest_labels)
        ids = np.frombuffer(chunk.tokens, "<u4") & (LEARNED - 1)
        measures.highest_id = int(ids.max(initial=measures.highest_id))


def written_file(folder: Path, split: Split, kind: str) -> CheckedFile:
    """Opens a file that no manifest lists yet. One that the split lacks is empty."""
    path = folder / f"{split}.{kind}"
    return CheckedFile(path, path.stat().st_size if path.exists() else 0)


def write_by_length(folder: Path, split: Split) -> None:
    index = CheckedArray(written_file(folder, split, "index"), RECORD)
    lengths = np.concatenate([part["sizes"].sum(axis=1, dtype=np.int32) for part in index.parts()])
    np.argsort(-lengths, kind="stable").astype("<i8", copy=False).tofile(folder / f"{split}.by_length")
