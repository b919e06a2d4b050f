"""Hashes the content and the order of written examples. Stored runs hold this hash: never change what goes in."""

import struct
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import xxhash

from ftlaunch.common.files import digest_of
from ftlaunch.data.checked_files import CheckedArray
from ftlaunch.data.store import RECORD, SPLITS, Split, stored_images
from ftlaunch.data.store_writer import written_file


def fingerprint(folder: Path) -> str:
    return digest_of([_hash_of(folder, split) for split in SPLITS])


def _hash_of(folder: Path, split: Split) -> str:
    rows = written_file(folder, split, "rows")
    images = written_file(folder, split, "images")
    image_index = CheckedArray(written_file(folder, split, "image_index"), "<i8")
    margins = CheckedArray(written_file(folder, split, "margins"), "<f4")
    has_images = bool(len(image_index))
    has_margins = bool(len(margins))
    digest = xxhash.xxh3_128()
    last_images = -1
    last_row = -1
    with (folder / f"{split}.tokens").open("rb") as tokens:
        for number, sizes, row, repeats in _distinct(CheckedArray(written_file(folder, split, "index"), RECORD)):
            # The examples that one row gives share its images and its text.
            if has_images and (start := int(image_index[number])) > last_images:
                last_images = start
                digest.update(b"".join(map(xxhash.xxh3_128_digest, stored_images(images, start))))
            if row > last_row:
                last_row = row
                digest.update(rows.line(row) + b"\n")
            digest.update(struct.pack("<5i", *sizes, repeats))
            digest.update(tokens.read(4 * sum(sizes)))
            if has_margins and margins[number]:
                digest.update(margins[number].tobytes())
    return digest.hexdigest()


def _distinct(index: CheckedArray) -> Iterator[tuple[int, list[int], int, int]]:
    """Yields each example once: its number, its sizes, the place of its row, and how often it is repeated."""
    records = (
        record
        for part in index.parts()
        for record in zip(part["start"].tolist(), part["sizes"].tolist(), part["row"].tolist(), strict=True)
    )
    number = 0
    for _, group in groupby(records, itemgetter(0)):
        alike = list(group)
        _, sizes, row = alike[0]
        yield number, sizes, row, len(alike)
        number += len(alike)
