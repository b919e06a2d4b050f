"""Writes a job's data sets as `data.path` or `data.sources`, with what they share stated once."""

import re
from pathlib import Path, PurePath
from typing import Any

from ftlaunch.config.peers.job import Job, is_empty
from ftlaunch.config.schema import SHARED_SOURCE_KEYS

Source = dict[str, Any]
"""An entry of `data.sources`. Its `own_template` is the one that it needs, or None for the model's."""
FILE_READERS = ("json", "csv", "parquet", "arrow", "text")
"""The names under which `datasets` loads the files in `data_files`."""
_DATA_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet|arrow|txt)(\.(gz|zst|bz2|xz|zip))?")


def is_data_file(path: str) -> bool:
    return bool(_DATA_FILE.fullmatch(path))


def located(job: Job, key: str, path: Any, files: list[Any], revision: Any = None) -> list[Source]:
    """Returns the sources that `datasets.load_dataset(path, data_files=files)` reads."""
    path = path or (files and FILE_READERS[0])
    if not path:
        job.stop(key, "no data is named", "name a file, or a data set of the hub")
        return []
    path = str(path)
    files = list(map(str, files))
    if any("://" in each for each in (path, *files)):
        job.stop(key, "data is read from files and from the Hugging Face hub, not from a URL", "download the rows")
    if files and (path in FILE_READERS or is_data_file(path) or _is_local(path)):
        in_folder = [str(PurePath(path, file)) for file in files]
        return [{"path": own if Path(own).exists() else file} for own, file in zip(in_folder, files, strict=True)]
    return [{"path": f"{path}@{revision}" if revision else path, "files": files}]


def _is_local(path: str) -> bool:
    return path.startswith((".", "/", "~")) or path.endswith("/") or Path(path).exists()


def set_sources(
    job: Job, training: list[Source], held_out: list[Source], keys: list[str], eval_keys: list[str]
) -> None:
    """`keys` are the peer's keys that the training data comes from, and `eval_keys` those of the held-out data."""
    if not training:
        return
    _set_template(job, [*training, *held_out], keys)
    training = [_without_empty(each | {"split": None} if each.get("split") == "train" else each) for each in training]
    held_out = list(map(_without_empty, held_out))
    for name in SHARED_SOURCE_KEYS:
        if name in training[0] and all(each.get(name) == training[0][name] for each in (*training, *held_out)):
            job.set(f"data.{name}", training[0][name], *keys)
            for each in (*training, *held_out):
                del each[name]
    if len(training) > 1 or training[0].keys() & set(SHARED_SOURCE_KEYS):
        job.set("data.sources", training, *keys)
    else:
        for name in training[0].keys() - {"weight"}:
            job.set(f"data.{name}", training[0][name], *keys)
    if held_out:
        job.set("data.eval_sources", held_out, *eval_keys)


def _set_template(job: Job, sources: list[Source], keys: list[str]) -> None:
    """Makes one template the tokenizer's, which is saved with the result: that of conversations, if there are any."""
    prompted = [each for each in sources if each.get("own_template", "none") != "none"]
    prompted.sort(key=lambda each: (each["own_template"] is not None, "messages" not in each.get("columns", {})))
    if prompted and (template := prompted[0]["own_template"]):
        job.set("tokenizer.chat_template", template, *keys)
        for each in prompted:
            if each["own_template"] == template:
                del each["own_template"]


def _without_empty(source: Source) -> Source:
    kept = {name: value for name, value in source.items() if not is_empty(value)}
    if kept.get("split") == "train" and is_data_file(kept["path"]):
        del kept["split"]
    return kept


def set_held_out_share(job: Job, key: str, size: Any, held_out: list[Source]) -> None:
    if held_out:
        job.without_effect("beside data sets that are held out", key)
    else:
        job.set("data.eval_size", size or 0, key)


def fixed_text(text: str) -> str:
    """Returns text for a setting that takes `{column}` fields."""
    return text.replace("{", "{{").replace("}", "}}")
