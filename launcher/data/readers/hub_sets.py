"""One split of a hub data set, at one commit. Only that split is fetched, and of a large one only what is needed."""

import glob
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from huggingface_hub import HfApi

from ftlaunch.common.files import cache_root, digest_of
from ftlaunch.common.serialization import from_json, read_json, write_json
from ftlaunch.model.hub_retries import status_behind, with_retries

LARGE_BYTES = 2**31
SAMPLE_BYTES = 2**30
"""Under `data.limit`, rows of a split above the first size are drawn from files of about the second."""


@dataclass(frozen=True, kw_only=True)
class Wanted:
    name: str
    subset: str | None
    splits: tuple[str, ...]
    rows: int | None
    """How many rows will be drawn; None for all."""
    seed: int | None
    files: list[str] = field(default_factory=list, repr=False)
    """Patterns of the only files to read, or one folder that ends in `/`."""

    def record_name(self, revision: str | None) -> str:
        return f"{digest_of([self, revision, *self.files])}.json"

    @property
    def choice_of_files(self) -> dict[str, Any]:
        """The arguments for `datasets`."""
        if len(self.files) == 1 and self.files[0].endswith("/"):
            return {"data_dir": self.files[0].rstrip("/")}
        return {"data_files": self.files} if self.files else {}


@dataclass(frozen=True, kw_only=True)
class Fetched:
    commit: str
    split: str
    arrow_files: list[str]
    files_used: int
    files_in_split: int

    def open(self) -> Any:
        return datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in self.arrow_files])


def fetch_split(wanted: Wanted, revision: str | None, choose: Callable[[list[str]], str]) -> Fetched:
    """Fetches a split. A known commit needs no network, and a branch needs it only to see whether it has moved."""
    records = cache_root() / "hub"
    known = _read_record(records / wanted.record_name(revision))
    if known and re.fullmatch("[0-9a-f]{40}", revision or ""):
        return known

    def describe() -> Any:
        return HfApi().dataset_info(wanted.name, revision=revision, files_metadata=True)

    try:
        info = describe() if known else with_retries(describe)
    except Exception as problem:
        if known and status_behind(problem) not in (401, 403, 404):
            return known
        raise
    fetched = known if known and known.commit == info.sha else with_retries(lambda: _fetch(wanted, info, choose))
    with suppress(OSError):
        records.mkdir(parents=True, exist_ok=True)
        for name in {revision, info.sha}:
            write_json(records / wanted.record_name(name), fetched)
    return fetched


def _read_record(file: Path) -> Fetched | None:
    with suppress(OSError, ValueError, TypeError):
        known = from_json(Fetched, read_json(file))
        return known if all(Path(each).exists() for each in known.arrow_files) else None
    return None


def _fetch(wanted: Wanted, info: Any, choose: Callable[[list[str]], str]) -> Fetched:
    builder = datasets.load_dataset_builder(wanted.name, wanted.subset, revision=info.sha, **wanted.choice_of_files)
    by_split = {str(name): list(files) for name, files in builder.config.data_files.items()}
    files = by_split[split := choose(list(by_split))]

    def load(chosen: list[str]) -> Any:
        # The whole set shares its cache with other programs, which may have prepared it already.
        is_whole = chosen == files and (len(by_split) == 1 or Path(builder.cache_dir).exists())
        part = {"data_files": {split: list(map(glob.escape, chosen))}, "features": builder.info.features}
        options = {} if is_whole and not wanted.files else part | {"verification_mode": "no_checks"}
        return datasets.load_dataset(wanted.name, wanted.subset, revision=info.sha, split=split, **options)

    stored_sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or []}
    sizes = np.array([stored_sizes.get(file.partition(f"{info.sha}/")[2], 0) for file in files])
    order = np.random.RandomState(wanted.seed or 0).permutation(len(files))
    count = len(files)
    if wanted.rows and sizes.sum() > LARGE_BYTES:
        count = int(np.searchsorted(sizes[order].cumsum(), SAMPLE_BYTES)) + 1
    while True:
        rows = load([files[each] for each in sorted(order[:count])])
        if count == len(files) or len(rows) >= (wanted.rows or 0):
            break
        count = min(2 * count, len(files))
    arrow_files = [each["filename"] for each in rows.cache_files]
    return Fetched(commit=info.sha, split=split, arrow_files=arrow_files, files_used=count, files_in_split=len(files))
