"""Prepared examples on disk: flat arrays and JSON. Reading needs only numpy.

A split is four files. `SPLIT.tokens` has every token as a 32-bit id whose top bit says that it is learned.
`SPLIT.index` has a record per example; repeated examples share their tokens. `SPLIT.rows` has JSON lines.
`SPLIT.by_length` has the examples' numbers, longest first.
With images there are two more: `SPLIT.images` has their files as they were, and `SPLIT.image_index` says for each
example where its own begin. Where pairs have margins, `SPLIT.margins` has a 32-bit float for each example.
"""

import json
import math
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from ftlaunch.common.files import checksums
from ftlaunch.data.checked_files import SUMS, CheckedArray, CheckedFile, write_sums
from ftlaunch.findings import refuse

FORMAT = 3
IGNORE_INDEX = -100
MANIFEST = "manifest.json"
Split = Literal["train", "eval"]
SPLITS: tuple[Split, Split] = ("train", "eval")
FEW_EXAMPLES = 2**16
"""For the lengths of more, reading all is quicker than looking each up."""
LEARNED = 1 << 31
# The four sizes: input, decoder target, rejected input, rejected decoder target.
RECORD = np.dtype([("start", "<i8"), ("sizes", "<i4", 4), ("row", "<i8"), ("file", "<i4"), ("line", "<i8")])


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

    file: CheckedFile
    start: int
    sizes: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        return self.file.read(self.start + sum(self.sizes[:place]), self.sizes[place])


def stored_images(file: CheckedFile, start: int) -> Sequence[bytes]:
    """The images that begin at this place of `SPLIT.images`: their count, their sizes, and then their files."""
    (count,) = struct.unpack("<I", file.read(start, 4))
    sizes = struct.unpack(f"<{count}I", file.read(start + 4, 4 * count))
    return _StoredImages(file, start + 4 + 4 * count, sizes)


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
    known = checksums(folder, "*", without=(MANIFEST, SUMS))
    write_sums(folder, known)
    known |= checksums(folder, SUMS)
    sizes = {name: (folder / name).stat().st_size for name in known}
    manifest = {"format": FORMAT, "sizes": sizes, "xxh3_128": known, **contents}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


class Lengths:
    """A number of tokens for each example, read as it is asked for. It is indexed like a numpy array.

    `np.asarray(lengths)` reads all of them.
    """

    def __init__(self, index: CheckedArray, sequences: slice, total: int | None) -> None:
        self._index = index
        self._sequences = sequences
        self._total = total

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, int | np.integer):
            return self._index[int(which)]["sizes"][self._sequences].sum(dtype=np.int64)
        if isinstance(which, slice) or len(which) > FEW_EXAMPLES or np.asarray(which).dtype == bool:
            return np.asarray(self)[which]
        return np.array([self[each] for each in which], np.int64)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.int64]:
        return np.concatenate(list(self._parts()), dtype=dtype)

    def sum(self) -> int:
        return sum(int(part.sum()) for part in self._parts()) if self._total is None else self._total

    def _parts(self) -> Iterator[NDArray[np.int64]]:
        return (part["sizes"][:, self._sequences].sum(axis=1, dtype=np.int64) for part in self._index.parts())


class Examples:
    """One split of a run's tokens, read from disk and checked as it is used. `len` counts its examples.

    `examples[n]` is an `Example`, with token ids and labels. `examples.row(n)` is its `Row`, with the messages and
    columns that it was made from, and `examples.origin(n)` names its file and line.
    """

    def __init__(self, folder: str | Path, split: Split) -> None:
        self.folder = Path(folder)
        self.split = split
        manifest = read_manifest(folder)

        def file(kind: str) -> CheckedFile:
            return CheckedFile.listed_in(manifest, self.folder / f"{split}.{kind}")

        def optional(kind: str, dtype: str) -> CheckedArray | None:
            return CheckedArray(file(kind), dtype) if f"{split}.{kind}" in manifest["sizes"] else None

        self._places: list[str] = manifest["places"]
        self._encoder_decoder: bool = manifest["encoder_decoder"]
        self._has_verdicts: bool = manifest.get("verdicts", False)
        self._totals: dict[str, int] = manifest.get("totals", {}).get(split, {})
        self._tokens = CheckedArray(file("tokens"), "<u4")
        self._index = CheckedArray(file("index"), RECORD)
        self._rows = file("rows")
        self._by_length = optional("by_length", "<i8")
        self._margins = optional("margins", "<f4")
        self._image_index = optional("image_index", "<i8")
        self.has_images = self._image_index is not None
        self._images = file("images") if self.has_images else None
        self.lengths = Lengths(self._index, slice(None), self._totals.get("tokens"))
        """Tokens in each example, over all of its sequences."""
        self.chosen_lengths = Lengths(self._index, slice(1), self._totals.get("chosen_tokens"))
        """Tokens in the first sequence alone; 0 for an answer whose verdict is bad."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A data loader's worker opens the files again.
        return Examples, (self.folder, self.split)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Example:
        record = self._index[index]
        start = int(record["start"])
        tokens = self._tokens.span(start, start + int(record["sizes"].sum()))
        parts = np.split(tokens, record["sizes"].cumsum()[:-1])
        images = self.images(index)
        is_chosen = bool(record["sizes"][0])
        first = self._sequence(images, *parts[:2]) if is_chosen else self._sequence(images, *parts[2:])
        if is_chosen and record["sizes"][2]:
            margin = None if self._margins is None else float(self._margins[index])
            return Example(*first, *self._sequence(images, *parts[2:]), margin=margin)
        return Example(*first, desirable=is_chosen if self._has_verdicts else None)

    @property
    def chosen_count(self) -> int:
        """How many examples are not answers with a bad verdict."""
        return self._totals["chosen"] if self._totals else int(np.count_nonzero(self.chosen_lengths))

    def longest(self, count: int, at_most: float = math.inf) -> list[int]:
        """Returns the `count` longest examples of those with `at_most` tokens, longest first."""
        order: Any = self._by_length
        if order is None:
            order = np.argsort(-np.asarray(self.lengths), kind="stable")
        first = bisect_left(order, -at_most, key=lambda number: -self.lengths[number])
        return [int(order[place]) for place in range(first, min(first + count, len(self)))]

    @property
    def all_have_images(self) -> bool:
        return self._image_index is not None and all((part >= 0).all() for part in self._image_index.parts())

    def images(self, index: int) -> Sequence[bytes]:
        """The files of an example's images."""
        if self._images is None or self._image_index is None or (start := int(self._image_index[index])) < 0:
            return []
        return stored_images(self._images, start)

    def _with_images(self, ids: list[int], images: Sequence[bytes]) -> list[int]:
        return ImageTokens(ids, images, self.folder) if images else ids

    def _sequence(
        self, images: Sequence[bytes], stored: NDArray[np.uint32], target: NDArray[np.uint32]
    ) -> tuple[list[int], list[int]]:
        ids = stored.astype(np.int64) & (LEARNED - 1)
        labels = target if self._encoder_decoder else np.where(stored >= LEARNED, ids, IGNORE_INDEX)
        return self._with_images(ids.tolist(), images), labels.tolist()

    def origin(self, index: int) -> str:
        record = self._index[index]
        return f"{self._places[record['file']]} {record['line']}"

    def row(self, index: int) -> Row:
        """The row behind an example. It is kept for held-out examples and for GRPO's prompts only."""
        offset = int(self._index[index]["row"])
        if offset < 0:
            raise LookupError(f"the {self.split} split keeps only its tokens")
        stored = json.loads(self._rows.line(offset))
        return Row(**stored | {"prompt_ids": self._with_images(stored["prompt_ids"], self.images(index))})
