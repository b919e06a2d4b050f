"""`RUN/episodes/`: each step's episodes, stored before they are learned from.

An engine, a tool or a judge need not answer the same twice. A step that is repeated reads what it got the first time.
"""

from dataclasses import dataclass, field
from pathlib import Path

from ftlaunch.common.files import atomic_write
from ftlaunch.common.serialization import from_json, read_json, to_json
from ftlaunch.rl.episodes import Episode

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The episodes of all ranks, group after group."""

    format: int = FORMAT
    lineage: str
    """Stands for whatever has decided the weights that sampled them. With other weights, they are sampled anew."""
    episodes: list[Episode]
    figures: dict[str, float] = field(default_factory=dict)
    """For the events of the steps that learn from them."""


def _file(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}.json"


def write_batch(folder: Path, step: int, batch: Batch) -> None:
    folder.mkdir(exist_ok=True)
    atomic_write(_file(folder, step), to_json(batch))


def read_batch(folder: Path, step: int) -> Batch | None:
    """Returns the batch that was sampled for this step, unless there is none or it is damaged."""
    try:
        batch = from_json(Batch, read_json(_file(folder, step)))
    except (OSError, ValueError):
        return None
    return batch if batch.format == FORMAT else None


def prune(folder: Path, first_needed: int) -> None:
    """Removes the batches of earlier steps."""
    for file in folder.glob("step-*.json"):
        number = file.stem.removeprefix("step-")
        if number.isdigit() and int(number) < first_needed:
            file.unlink(missing_ok=True)
