"""Reads and writes a run's search for its learning rate."""

from ftlaunch.common.serialization import from_json, read_json, write_json
from ftlaunch.config.schema import Config
from ftlaunch.findings import refuse
from ftlaunch.planning.lr_search import Search, first_rate
from ftlaunch.run.folder import RunFolder

FILE = "lr_search.json"


def read_search(run: RunFolder) -> Search | None:
    file = run.path / FILE
    try:
        return from_json(Search, read_json(file)) if file.exists() else None
    except ValueError:
        raise refuse("run", f"{file} is damaged", "restore it from a copy") from None


def write_search(run: RunFolder, search: Search) -> None:
    write_json(run.path / FILE, search)


def peak_lr(run: RunFolder, config: Config) -> float:
    """Returns `train.lr` as a number. Until the search has chosen, that is the rate of its first trial."""
    if config.train.lr != "auto":
        return config.train.lr
    search = read_search(run)
    return (search and search.chosen) or first_rate(config)
