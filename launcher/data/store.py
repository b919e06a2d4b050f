"""Prepared examples on disk: flat arrays that are memory-mapped, and JSON. Reading needs only numpy.

A split is three files. `SPLIT.tokens` has every token as a 32-bit id whose top bit says that it is learned.
`SPLIT.index` has a record per example; repeated examples share their tokens. `SPLIT.rows` has JSON lines.
With images there are two more: `SPLIT.images` has their files as they were, and `SPLIT.image_index` says for each
example where its own begin. Where pairs have margins, `SPLIT.margins` has a 32-bit float for each example.
"""

import json
import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from ftlaunch.common.files import checksums
from ftlaunch.findings import refuse

FORMAT = 3
IGNORE_INDEX = -100
MANIFEST = "manifest.json"
Split = Literal["train", "eval"]
SPLITS: tuple[Split, Split] = ("train", "eval")
_LEARNED = 1 << 31
# The four sizes: input, decoder target, rejected input, rejected decoder target.
_RECORD = np.dtype([("start", "<i8"), ("sizes", "<i4", 4), ("row", "<i8"), ("file", "<i4"), ("line", "<i8")])
_PACKED = struct.Struct("<q4iqiq")


class ImageTokens(list[int]):
    """Token ids that bring their images along, to wherever they are made into a batch."""

    def __init__(self, ids: Iterable[int], images: Sequence[bytes], processor: Path) -> None:
        super().__init__(ids)
        self.images = images
        self.processor = processor

    def __add__(self, more: list[int]) -> "ImageTokens":  # type: ignore[override]
        return ImageTokens([*self, *more], self.images, self.processor)


@dataclass(frozen=True)
class _StoredImages(Sequence[bytes]):
    """An example's image files, which are read only when they are used."""

    file: Path
    start: int
    sizes: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        with self.file.open("rb") as file:
            file.seek(self.start + sum(self.sizes[:place]))
            return file.read(self.sizes[place])


def image_digests(ids: Sequence[int]) -> list[str]:
    return list(map(xxhash.xxh3_128_hexdigest, images_of(ids)))


def images_of(ids: Sequence[int]) -> Sequence[bytes]:
    return ids.images if isinstance(ids, ImageTokens) else ()


@dataclass(frozen=True)
class Example:
    """The tokens of one example. For a preference pair, `input_ids` and `labels` are those of the chosen answer."""

    input_ids: list[int]
    labels: list[int]
    """Aligned with `input_ids` and unshifted, -100 where nothing is learned; or an encoder-decoder's target."""
    rejected_ids: list[int] | None = None
    rejected_labels: list[int] | None = None
    desirable: bool | None = None
    """The verdict on an unpaired answer. A bad one is stored as a rejected answer without a chosen one."""
    margin: float | None = None
    """By how much a reward model should score the chosen answer above the rejected one."""


@dataclass(frozen=True)
class Row:
    """An example as a prompt to be answered."""

    messages: list[dict[str, Any]]
    """The conversation before the last answer; empty for raw text."""
    reference: str | None
    """The last answer as the model should write it; None for raw text, and for a prompt without one."""
    prompt_ids: list[int]
    """The tokens to generate that answer from. For raw text: its first few."""
    columns: dict[str, Any]


def read_manifest(folder: str | Path) -> dict[str, Any]:
    """Reads the manifest, and refuses a folder that is incomplete or of another format."""
    try:
        manifest: dict[str, Any] = json.loads((Path(folder) / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"its format is {manifest['format']}, and this version reads up to {FORMAT}")
        for name, size in manifest["sizes"].items():
            if (Path(folder) / name).stat().st_size != size:
                raise ValueError(f"{name} has changed size")
    except (OSError, ValueError, KeyError, TypeError) as failure:
        message = f"the prepared data in {folder} cannot be used: {failure}"
        raise refuse("data_store", message, "`ftlaunch resume RUN` prepares it again") from None
    return manifest


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    sizes = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
    manifest = {"format": FORMAT, "sizes": sizes, "xxh3_128": checksums(folder, "*"), **contents}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


class Examples:
    """One split of a run's tokens, read from disk as it is used. `len` counts its examples.

    `examples[n]` is an `Example`, with token ids and labels. `examples.row(n)` is its `Row`, with the messages and
    columns that it was made from, and `examples.origin(n)` names its file and line.
    """

    def __init__(self, folder: str | Path, split: Split) -> None:
        self.folder = Path(folder)
        self.split = split
        manifest = read_manifest(folder)
        self._places: list[str] = manifest["places"]
        self._encoder_decoder: bool = manifest["encoder_decoder"]
        self._tokens = _mapped(self.folder / f"{split}.tokens", "<u4")
        self._index = _mapped(self.folder / f"{split}.index", _RECORD)
        self.lengths: NDArray[np.int64] = np.asarray(self._index["sizes"]).sum(axis=1, dtype=np.int64)
        """Tokens in each example, over all of its sequences."""
        self.chosen_lengths: NDArray[np.int32] = self._index["sizes"][:, 0]
        """Tokens in the first sequence alone; 0 for an answer whose verdict is bad."""
        self._has_verdicts: bool = manifest.get("verdicts", False)
        self.has_images = f"{split}.image_index" in manifest["sizes"]
        self._image_index = _mapped(self.folder / f"{split}.image_index", "<i8") if self.has_images else None
        has_margins = f"{split}.margins" in manifest["sizes"]
        self._margins = _mapped(self.folder / f"{split}.margins", "<f4") if has_margins else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A data loader's worker maps the files again, in place of receiving a copy of them.
        return Examples, (self.folder, self.split)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Example:
        record = self._index[index]
        edges = record["start"] + np.cumsum([0, *record["sizes"]])
        images = self.images(index)
        is_chosen = bool(record["sizes"][0])
        first = self._sequence(images, *edges[:3]) if is_chosen else self._sequence(images, *edges[2:])
        if is_chosen and record["sizes"][2]:
            margin = None if self._margins is None else float(self._margins[index])
            return Example(*first, *self._sequence(images, *edges[2:]), margin=margin)
        return Example(*first, desirable=is_chosen if self._has_verdicts else None)

    @property
    def all_have_images(self) -> bool:
        return self._image_index is not None and bool((self._image_index >= 0).all())

    def images(self, index: int) -> Sequence[bytes]:
        """The files of an example's images."""
        if self._image_index is None or self._image_index[index] < 0:
            return []
        with (path := self.folder / f"{self.split}.images").open("rb") as file:
            file.seek(self._image_index[index])
            (count,) = struct.unpack("<I", file.read(4))
            sizes = struct.unpack(f"<{count}I", file.read(4 * count))
            return _StoredImages(path, file.tell(), sizes)

    def _with_images(self, ids: list[int], images: Sequence[bytes]) -> list[int]:
        return ImageTokens(ids, images, self.folder) if images else ids

    def _sequence(self, images: Sequence[bytes], start: int, middle: int, end: int) -> tuple[list[int], list[int]]:
        stored = np.asarray(self._tokens[start:middle], dtype=np.int64)
        ids = stored & (_LEARNED - 1)
        labels = self._tokens[middle:end] if self._encoder_decoder else np.where(stored >= _LEARNED, ids, IGNORE_INDEX)
        return self._with_images(ids.tolist(), images), labels.tolist()

    def origin(self, index: int) -> str:
        record = self._index[index]
        return f"{self._places[record['file']]} {record['line']}"

    def row(self, index: int) -> Row:
        """The row behind an example. It is kept for held-out examples and for GRPO's prompts only."""
        offset = int(self._index[index]["row"])
        if offset < 0:
            raise LookupError(f"the {self.split} split keeps only its tokens")
        with (self.folder / f"{self.split}.rows").open("rb") as file:
            file.seek(offset)
            stored = json.loads(file.readline())
        return Row(**stored | {"prompt_ids": self._with_images(stored["prompt_ids"], self.images(index))})


class Chunk:
    """Examples of one split in their stored form, measured on the way. It is made wherever rows are tokenized."""

    def __init__(self, encoder_decoder: bool) -> None:
        self._encoder_decoder = encoder_decoder
        self.tokens = bytearray()
        self.index = bytearray()
        self.rows = bytearray()
        self.hashed = bytearray()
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
            self.hashed += b"".join(map(xxhash.xxh3_128_digest, images))
        if row is not None:
            row_offset = len(self.rows)
            encoded = json.dumps(vars(row), default=str).encode() + b"\n"
            self.rows += encoded
            self.hashed += encoded
        for example in examples:
            parts = self._parts(example.input_ids, example.labels)
            parts += self._parts(example.rejected_ids, example.rejected_labels)
            if example.desirable is False:
                parts = parts[2:] + parts[:2]
            sizes = list(map(len, parts))
            stored = array("I", parts[0] + parts[1] + parts[2] + parts[3]).tobytes()
            self.index += _PACKED.pack(len(self.tokens) // 4, *sizes, row_offset, file, line) * repeats
            self.tokens += stored
            self.hashed += struct.pack("<5i", *sizes, repeats) + stored
            self.margins.extend([example.margin or 0.0] * repeats)
            if example.margin:
                self.hashed += struct.pack("<f", example.margin)

    def _parts(self, ids: list[int] | None, labels: list[int] | None) -> list[list[int]]:
        if not ids or labels is None:
            return [[], []]
        self.longest = max(self.longest, len(ids) + (len(labels) if self._encoder_decoder else 0))
        self.longest_labels = max(self.longest_labels, len(labels) - labels.count(IGNORE_INDEX))
        if self._encoder_decoder:
            return [ids, labels]
        return [[token if label < 0 else token | _LEARNED for token, label in zip(ids, labels, strict=True)], []]


class SplitWriter:
    """Appends chunks to one split, and adds up their measures."""

    def __init__(self, folder: Path, split: Split, *, with_images: bool, with_margins: bool) -> None:
        kinds = ["tokens", "index", "rows"]
        if with_images:
            kinds += ["images", "image_index"]
        if with_margins:
            kinds.append("margins")
        self._files = {kind: (folder / f"{split}.{kind}").open("wb") for kind in kinds}
        self.hash = xxhash.xxh3_128()
        self.count = self.tokens = self.longest = self.longest_labels = self.highest_id = 0

    def write(self, chunk: Chunk) -> None:
        tokens, index, rows = (self._files[kind] for kind in ("tokens", "index", "rows"))
        if "margins" in self._files:
            self._files["margins"].write(chunk.margins.tobytes())
        if "images" in self._files:
            images = self._files["images"]
            starts = np.asarray(chunk.image_index, "<i8")
            self._files["image_index"].write(np.where(starts < 0, starts, starts + images.tell()).tobytes())
            images.write(chunk.images)
        records = np.frombuffer(chunk.index, _RECORD).copy()
        records["start"] += tokens.tell() // 4
        records["row"][records["row"] >= 0] += rows.tell()
        tokens.write(chunk.tokens)
        index.write(records.tobytes())
        rows.write(chunk.rows)
        self.hash.update(chunk.hashed)
        self.count += len(records)
        self.tokens += int(records["sizes"].sum())
        self.longest = max(self.longest, chunk.longest)
        self.longest_labels = max(self.longest_labels, chunk.longest_labels)
        self.highest_id = int((np.frombuffer(chunk.tokens, "<u4") & (_LEARNED - 1)).max(initial=self.highest_id))

    def close(self) -> None:
        for file in self._files.values():
            file.close()
