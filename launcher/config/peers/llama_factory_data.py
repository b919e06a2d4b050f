"""LLaMA-Factory's data sets, which its configs name and its `dataset_info.json` describes."""

import json
from pathlib import Path
from typing import Any

from ftlaunch.config.peers.common import set_sources
from ftlaunch.config.peers.rules import Job, listed
from ftlaunch.findings import did_you_mean

INFO = "dataset_info.json"
USUAL_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools",),
    "history": ("history",),
    "kto_tag": ("kto_tag", "label"),
}
USUAL_TAGS = {"role", "from", "content", "value", "user", "human", "assistant", "gpt", "system", "tool"}
USUAL_TAGS |= {"observation", "function_call"}
OUR_NAMES = {"response": "response", "chosen": "response", "rejected": "rejected", "system": "system"}


def read_datasets(job: Job) -> None:
    job.set("data.eval_size", job["val_size"], "val_size")
    names, held_out = listed(job["dataset"]), listed(job["eval_dataset"])
    if not names:
        job.stop("dataset", "no data is named", "add dataset")
    if not (found := _dataset_info(job, [*names, *held_out])):
        return
    folder, info = found
    for name in (name for name in [*names, *held_out] if name not in info):
        job.stop("dataset", f"{folder / INFO} has no {name}", did_you_mean(name, info, "describe it there"))
        return
    sources = [_source(job, folder, info[name]) for name in names]
    if job["mix_strategy"] != "concat":
        weights = map(float, listed(job["interleave_probs"]) or [1] * len(sources))
        sources = [source | {"weight": weight} for source, weight in zip(sources, weights, strict=True)]
        job.differs("mix_strategy", "an epoch has as many rows as all sources together, in these shares")
    set_sources(job, sources, "dataset", "dataset_dir", "max_samples", "mix_strategy", "interleave_probs")
    if held_out:
        del job.settings["data.eval_size"]
        job.set("data.eval_path", _source(job, folder, info[held_out[0]])["path"], "eval_dataset")
    if len(held_out) > 1:
        job.differs("eval_dataset", "only the first of them is held out")


def _dataset_info(job: Job, names: list[str]) -> tuple[Path, dict[str, Any]] | None:
    """Looks where the tool would from here, and then from the config's folder and those above it."""
    named = str(job["dataset_dir"])
    if named == "ONLINE":
        return Path(), {name: {"hf_hub_url": name} for name in names}
    if named.startswith("REMOTE:"):
        job.stop("dataset_dir", f"its {INFO} is on the hub", "download that file, and name its folder")
        return None
    above = job.file.resolve().parents
    for folder in (Path(named), *(each for parent in above for each in (parent / named, parent))):
        if (folder / INFO).is_file():
            try:
                return folder, dict(json.loads((folder / INFO).read_bytes()))
            except ValueError as problem:
                job.stop("dataset_dir", f"{folder / INFO} is not a JSON object: {problem}", "correct it")
                return None
    job.stop("dataset_dir", f"there is no {INFO} in {named}", "import from the folder where you run LLaMA-Factory")
    return None


def _source(job: Job, folder: Path, entry: dict[str, Any]) -> dict[str, Any]:
    path = entry.get("hf_hub_url") or (entry.get("file_name") and str(folder / entry["file_name"]))
    if not path or entry.get("folder"):
        job.stop("dataset", "only files and whole data sets of the Hugging Face hub are read", "download the rows")
    if not set(map(str, entry.get("tags", {}).values())) <= USUAL_TAGS:
        job.stop("dataset", "its messages have tags of their own", 'write them as {"role", "content"}')
    split, count = entry.get("split", "train"), job["max_samples"]
    if entry.get("num_samples"):
        count = min(entry["num_samples"], count or entry["num_samples"])
        job.differs("dataset", "num_samples takes the first rows, and repeats none")
    split = f"{split}[:{int(count)}]" if count else None if split == "train" else split
    return {"path": path, "split": split, "subset": entry.get("subset"), **_columns(job, entry)}


def _columns(job: Job, entry: dict[str, Any]) -> dict[str, Any]:
    columns = {name: column for name, column in entry.get("columns", {}).items() if column}
    for name, column in columns.items():
        if name in ("videos", "audios"):
            job.stop("dataset", f"ftlaunch does not train on {name}")
        elif column not in USUAL_COLUMNS.get(name, (column,)):
            job.differs("dataset", f'the column "{column}" is not taken for {name}: rename it to "{name}"')
    ours = {OUR_NAMES[name]: column for name, column in columns.items() if name in OUR_NAMES}
    ours["images"] = columns.get("images")
    if job["stage"] == "pt":
        return {"response": columns.get("prompt", "instruction")}
    if entry.get("formatting", "alpaca") != "alpaca":
        return ours
    if not columns or (columns.get("prompt"), columns.get("query")) == ("instruction", "input"):
        job.differs("dataset", "a row's `input` follows its instruction after an empty line, not on the next line")
        return ours
    prompt = "{" + columns["prompt"] + "}\n{" + columns["query"] + "}" if "query" in columns else columns["prompt"]
    return {"prompt": prompt} | ours
