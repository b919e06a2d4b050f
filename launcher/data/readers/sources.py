"""Finds what a `data.path` stands for: a file, a glob, a folder, a saved data set, a URL or a hub id."""

import codecs
import fnmatch
import glob
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from ftlaunch.common.terminal import one_line
from ftlaunch.common.urls import is_url
from ftlaunch.config.schema import SHARED_SOURCE_KEYS, Config, SourceConfig
from ftlaunch.data.readers.formats import format_by_name
from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.readers.remote import list_files
from ftlaunch.data.readers.slices import Slice, parse_split
from ftlaunch.findings import Finding, Refusal, did_you_mean, note, refuse, warning
from ftlaunch.model.hub_retries import is_unreachable

_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?)(\.|$)", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", re.ASCII)


@dataclass
class Source:
    settings: SourceConfig
    readers: list[Reader]
    weight: float | None = None
    findings: list[Finding] = field(default_factory=list)
    commit: str | None = None
    """Of a hub data set."""
    split: str | None = None
    """`data.split` without its slice."""
    slice: Slice | None = None


def training_settings(config: Config) -> list[SourceConfig]:
    """Returns each training source's settings."""
    data = config.data
    if not data.sources:
        return [SourceConfig(**{each.name: getattr(data, each.name) for each in fields(SourceConfig)})]
    return completed(config, data.sources, "data.sources")


def completed(config: Config, sources: Sequence[SourceConfig], key: str) -> list[SourceConfig]:
    """Returns the entries of a list of sources, with the shared settings that they leave unset taken from `data`."""
    if not all(source.path for source in sources):
        raise refuse("data_sources", f"an entry of {key} has no path", "give each entry a `path`")
    return [
        replace(source, **{name: getattr(source, name) or getattr(config.data, name) for name in SHARED_SOURCE_KEYS})
        for source in sources
    ]


def find_source(settings: SourceConfig, config: Config, *, held_out: bool = False) -> Source:
    source = Source(settings, [], getattr(settings, "weight", None))
    source.split, source.slice = parse_split(settings.split)
    if settings.path is None:
        name = "episodes.jsonl" if config.environment_gives_prompts else config.task_spec.example_file
        kind = "the environment's, numbered" if config.environment_gives_prompts else "the packaged, model-made example"
        source.readers.append(Reader(f"{name} ({kind})", Path(str(files("ftlaunch.configs") / "example" / name))))
        return source
    _check_encoding(settings.encoding)
    splits = _splits(source.split, held_out)
    if is_url(settings.path):
        return _remote_source(source, splits, settings.path)
    path = Path(settings.path).expanduser()
    if settings.files and path.exists():
        message = f"data.files chooses files of a hub data set, and {path} is on this machine"
        raise refuse("data_missing", message, "name the files in data.path, with a glob")
    if _is_saved_set(path):
        return _saved_source(source, splits, path)
    if path.is_dir():
        paths = _folder_files(source, path, splits, path.rglob("*"))
    elif path.is_file():
        paths = [path]
    elif path.exists():
        message = f"{path} is a pipe or a device, and the data is read more than once"
        raise refuse("data_missing", message, "write the rows to a file first")
    elif re.search(r"[*?\[]", settings.path):
        paths = _matches(path)
    elif is_hub_id(settings.path):
        return _hub_source(source, splits, None if held_out or source.slice else config.data.limit, config.train.seed)
    else:
        raise _missing(path)
    if not paths:
        raise _no_data_files(settings.path)
    distinct = len({each.name for each in paths}) == len(paths)
    source.readers = [
        Reader(each.name if distinct else str(each), each, encoding=settings.encoding, sheet=settings.subset)
        for each in paths
    ]
    return source


def is_hub_id(text: str) -> bool:
    """Whether a name that matches nothing on this machine is looked for on the hub."""
    return bool(_HUB_ID.fullmatch(text)) and not format_by_name(Path(text)) and not _in_local_folder(Path(text))


def _no_data_files(path: str) -> Refusal:
    fix = "point it at JSONL, JSON, CSV, TSV, Parquet, Arrow, xlsx or text files"
    return refuse("data_missing", f"{path} holds or matches no data files", fix)


def _remote_source(source: Source, splits: tuple[str, ...], url: str) -> Source:
    """Chooses among a store's files as among those of a disk."""
    settings = source.settings
    if settings.files:
        message = f"data.files chooses files of a hub data set, and {url} is a URL"
        raise refuse("data_missing", message, "name the files in data.path, with a glob")
    found, folder = list_files(url)
    by_path = {Path(each.key): each for each in found}
    paths = sorted(by_path)
    if folder is not None:
        if any(path.name == "state.json" for path in paths):  # A saved data set has only these rows.
            paths = [path for path in paths if path.match("data-*.arrow")] or paths
        paths = _folder_files(source, Path(folder), splits, paths)
    else:  # As on a disk, a glob takes nothing hidden that it does not name.
        named = [part for part in url.split("/") if part.startswith(".")]
        paths = [path for path in paths if not any(_is_hidden(part, named) for part in path.parts)]
    if not paths:
        raise _no_data_files(url)
    distinct = len({path.name for path in paths}) == len(paths)
    for path in paths:
        remote = by_path[path]
        name = path.name if distinct else remote.url
        source.readers.append(
            Reader(name, remote.local, encoding=settings.encoding, sheet=settings.subset, remote=remote)
        )
    return source


def _is_hidden(part: str, named: list[str]) -> bool:
    return part.startswith(".") and not any(fnmatch.fnmatch(part, pattern) for pattern in named)


def would_read(settings: SourceConfig, file: Path, *, held_out: bool = False) -> bool:
    """Returns whether `file` is among a source's files, or would be once it is written."""
    if not settings.path or is_url(settings.path):
        return False
    path = Path(settings.path).expanduser()
    file = file.resolve()
    if _is_saved_set(path):
        return file.is_relative_to(path.resolve()) and file.exists()
    if path.is_dir():
        folder = path.resolve()
        contents = {*folder.rglob("*"), file} if file.is_relative_to(folder) else folder.rglob("*")
        source = Source(settings, [], split=parse_split(settings.split)[0])
        chosen = _folder_files(source, folder, _splits(source.split, held_out), contents)
        return file in map(Path.resolve, chosen)
    if path.exists():
        return file == path.resolve()
    if re.match(glob_translate(path.resolve().as_posix()), file.as_posix()):
        return True
    return file in map(Path.resolve, _matches(path))


def _splits(named: str | None, held_out: bool) -> tuple[str, ...]:
    if named:
        return (named,)
    return _HELD_OUT if held_out else ("train",)


def _is_saved_set(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _matches(pattern: Path) -> list[Path]:
    found = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207 - Path.glob takes no absolute pattern
    return sorted(path for path in found if path.is_file())


def _check_encoding(encoding: str | None) -> None:
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)
    except LookupError:
        fix = "use a Python codec name, such as utf-8, utf-16, cp1252 or shift_jis"
        raise refuse("data_encoding", f'data.encoding "{encoding}" is not a known encoding', fix) from None


def _in_local_folder(path: Path) -> bool:
    return len(path.parts) > 1 and path.parent.is_dir()


def _missing(path: Path) -> Refusal:
    siblings = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    fix = did_you_mean(
        path.name, siblings, f"check the path; relative ones start at {Path.cwd()}", str(path.parent / "{}")
    )
    return refuse("data_missing", f"{path} does not exist", fix)


def _folder_files(source: Source, folder: Path, splits: tuple[str, ...], contents: Iterable[Path]) -> list[Path]:
    """The folder's data files; if they are named for splits, only the wanted one's, so no test row is trained on."""

    def words(path: Path) -> list[str]:
        return re.findall(r"[a-z]+", str(path.relative_to(folder)).lower())

    def is_data(path: Path) -> bool:
        hidden = any(part.startswith((".", "~$", "__", "_temporary")) for part in path.relative_to(folder).parts)
        is_named_as_data = bool(format_by_name(path)) and not _NOT_DATA.match(path.name)
        return is_named_as_data and not hidden and not path.is_dir()

    paths = sorted(filter(is_data, contents))
    if any(format_by_name(path) != "text" for path in paths):
        named = next((found for split in splits if (found := [path for path in paths if split in words(path)])), [])
        if not named and source.split:
            raise refuse("data_missing", f'no file in {folder} is named for "{splits[0]}"', "name the file itself")
        unsplit = [path for path in paths if not set(words(path)) & {"train", *_HELD_OUT}]
        chosen = named or unsplit or paths
        chosen = [path for path in chosen if format_by_name(path) != "text"] or chosen
        if others := [path.name for path in paths if path not in chosen]:
            message = f"{folder}: left out {', '.join(others[:5])}{', ...' if len(others) > 5 else ''}"
            source.findings.append(note("data_files", message, "to choose the files yourself, give a glob"))
        return chosen
    return paths


def _datasets() -> Any:
    import datasets  # It is slow to import, and plain files do without it.

    datasets.disable_progress_bars()
    return datasets


def _saved_source(source: Source, splits: tuple[str, ...], folder: Path) -> Source:
    datasets = _datasets()
    try:
        loaded = datasets.load_from_disk(folder)
    except Exception as failure:  # datasets raises its own and Arrow's errors.
        message = f"{source.settings.path} cannot be loaded: {one_line(failure, 400)}"
        raise refuse("data_format", message, "save the data set again") from None
    return _with_dataset(source, str(source.settings.path), loaded, splits)


def _hub_source(source: Source, splits: tuple[str, ...], rows: int | None, seed: int) -> Source:
    from ftlaunch.data.readers.hub_sets import Wanted, fetch_split

    datasets = _datasets()
    settings = source.settings
    name, _, revision = str(settings.path).partition("@")
    wanted = Wanted(
        name=name, subset=settings.subset, splits=splits, rows=rows, seed=seed if rows else None, files=settings.files
    )
    try:
        fetched = fetch_split(wanted, revision or None, lambda names: _choose_split(source, names, splits))
    except Refusal:
        raise
    except Exception as failure:  # datasets raises its own, the hub's, the network's and Arrow's errors.
        if is_unreachable(failure) and not (revision or settings.files):
            with suppress(Exception):  # Without the hub, this finds a copy that another program has fetched.
                return _with_dataset(source, name, datasets.load_dataset(name, settings.subset), splits)
        raise refuse(
            "data_missing",
            f"{settings.path} is not a file or folder here, and did not load from the hub: {one_line(failure, 400)}",
            "check the path or id; a gated data set needs `hf auth login`, and one with several parts data.subset",
        ) from None
    source.commit = fetched.commit
    if fetched.files_used < fetched.files_in_split:
        message = f"{name} is large, so rows are drawn from {fetched.files_used} of its {fetched.files_in_split} files"
        source.findings.append(note("data_files", message, "train.seed chooses them"))
    return _with_dataset(source, name, {fetched.split: fetched.open()}, (fetched.split,))


def _choose_split(source: Source, present: list[str], splits: tuple[str, ...]) -> str:
    split = next((split for split in splits if split in present), None)
    if split is None and (source.split or len(present) > 1):
        message = f'{source.settings.path} has no split "{splits[0]}"'
        raise refuse("data_missing", message, f"set data.split to one of {present}")
    return split or present[0]


def _with_dataset(source: Source, name: str, loaded: Any, splits: tuple[str, ...]) -> Source:
    if isinstance(loaded, dict):
        split = _choose_split(source, list(loaded), splits)
        name = f"{name} ({split})"
        loaded = loaded[split]
    kinds = {column: type(feature).__name__ for column, feature in loaded.features.items()}
    unread = [column for column, kind in kinds.items() if kind in ("Audio", "Video", "Pdf")]  # They would be decoded.
    for column in unread:
        message = f'{name} has "{column}", which is not trained on'
        source.findings.append(warning("data_media", message, "leave out the rows that depend on it"))
    unread += [column for column, kind in kinds.items() if kind == "Image" and source.settings.images == "none"]
    source.readers.append(Reader(name, dataset=loaded.remove_columns(unread).with_format(None)))
    return source
