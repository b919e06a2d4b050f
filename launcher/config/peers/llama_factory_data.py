"""LLaMA-Factory's data sets, which its configs name and its `dataset_info.json` describes."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftlaunch.config.peers.job import Job, Section, as_flag, listed
from ftlaunch.config.peers.llama_factory_formats import FORMATS
from ftlaunch.config.peers.rules import Noted, Stops, Table
from ftlaunch.config.peers.sources import Source, fixed_text, set_held_out_share, set_sources
from ftlaunch.config.peers.templates import Format
from ftlaunch.findings import did_you_mean

INFO = "dataset_info.json"
USUAL_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
"""Of a data set that lists no columns. One that lists any has only those."""
OUR_ROLES = {"query": "input", "chosen": "response", "kto_tag": "verdict"}
SPEAKERS = {
    "user_tag": "human",
    "assistant_tag": "gpt",
    "observation_tag": "observation",
    "function_tag": "function_call",
    "system_tag": "system",
}
"""Each tag, and a name under which ftlaunch knows that speaker."""
USUAL_SPEAKERS = {"user_tag": "user", "assistant_tag": "assistant", "observation_tag": "tool"}
TEMPLATE_KEYS = ("template", "default_system", "enable_thinking", "preserve_thinking")
IMAGE_KEYS = ("media_dir", "image_max_pixels", "image_min_pixels", "image_resolution")
VISION_KEYS = ("freeze_vision_tower", "freeze_multi_modal_projector", "train_mm_proj_only")
NESTED_KEYS: Table = {
    "*dataset.ms_hub_url *dataset.om_hub_url *dataset.file_sha1": Noted(
        "the rows come from the file, or from the Hugging Face hub"
    ),
    "*dataset.columns.videos *dataset.columns.audios": Stops("training on video and audio"),
    "*dataset.columns.* *dataset.tags.* *dataset.tags": Noted(
        "LLaMA-Factory does not read it in this stage and format"
    ),
    "*dataset.*": Noted(f"LLaMA-Factory does not read this key of {INFO}"),
}


def read_datasets(job: Job) -> None:
    names = {key: list(map(str, listed(job[key]))) for key in ("dataset", "eval_dataset")}
    if not names["dataset"]:
        job.stop("dataset", "no data is named", "add dataset")
        return
    if not (found := _dataset_info(job, [name for each in names.values() for name in each])):
        return
    folder, info = found
    sources: dict[str, list[Source]] = {key: [] for key in names}
    for key, listed_names in names.items():
        for name in listed_names:
            if name not in info:
                job.stop(key, f"{folder / INFO} has no {name}", did_you_mean(name, info, "describe it there"))
                return
            sources[key].append(_source(job, folder, Section(key, info[name], job.opened)))
    training = _mixed(job, sources["dataset"])
    held_out = sources["eval_dataset"]
    _set_images(job, folder, [*training, *held_out])
    _set_template(job, [*training, *held_out])
    keys = ["dataset", "dataset_dir", "max_samples", "mix_strategy", "interleave_probs"]
    set_sources(job, training, held_out, keys, ["eval_dataset"])
    if "tokenizer.chat_template" in job.settings:
        job.origins["tokenizer.chat_template"] = TEMPLATE_KEYS
    set_held_out_share(job, "val_size", job["val_size"], held_out)


def _mixed(job: Job, sources: list[Source]) -> list[Source]:
    if job["mix_strategy"] == "concat" or len(sources) == 1:
        return sources
    job.differs("mix_strategy", "an epoch has as many rows as all sources together, in these shares")
    weights = map(float, listed(job["interleave_probs"]) or [1] * len(sources))
    return [source | {"weight": weight} for source, weight in zip(sources, weights, strict=True)]


def _dataset_info(job: Job, names: list[str]) -> tuple[Path, dict[str, Any]] | None:
    """Returns the folder of the data, and what its file says."""
    named = str(job["dataset_dir"])
    if named == "ONLINE":
        return Path(), {name: {"hf_hub_url": name} for name in names}
    file = _download_info(job, named.removeprefix("REMOTE:")) if named.startswith("REMOTE:") else _find_info(job, named)
    if not file:
        return None
    try:
        return file.parent, dict(json.loads(file.read_bytes()))
    except ValueError as problem:
        job.stop("dataset_dir", f"{file} is not a JSON object: {problem}", "correct it")
        return None


def _find_info(job: Job, named: str) -> Path | None:
    """Looks where the tool would from here, and then from the config's folder and those above it."""
    above = job.file.resolve().parents
    for folder in (Path(named), *(each for parent in above for each in (parent / named, parent))):
        if (folder / INFO).is_file():
            return folder / INFO
    job.stop("dataset_dir", f"there is no {INFO} in {named}", "import from the folder where you run LLaMA-Factory")
    return None


def _download_info(job: Job, repository: str) -> Path | None:
    from huggingface_hub import hf_hub_download  # It is slow to import, and nothing else here needs the network.

    try:
        return Path(hf_hub_download(repository, INFO, repo_type="dataset"))
    except Exception as problem:  # The hub's, the network's and the disk's errors
        why = f"its {INFO} did not load from the hub ({type(problem).__name__})"
        job.stop("dataset_dir", why, "download that file, and name its folder")
        return None


def _source(job: Job, folder: Path, entry: Section) -> Source:
    file = entry.take("file_name")
    path = entry.take("hf_hub_url") or (file and str(folder / file))
    if not path or "script_url" in entry:
        job.stop(entry.name, "only files and data sets of the Hugging Face hub are read", "download the rows")
    source = {"path": path, "subset": entry.take("subset")}
    if inside := entry.take("folder"):
        source["files"] = [f"{inside}/"]
    split = entry.take("split", "train")
    most = job["max_samples"]
    if count := entry.take("num_samples"):
        source["sample"] = min(int(count), int(most or count))
    elif most:
        split = f"{split}[:{int(most)}]"
    return source | {"split": split} | _reading(job, entry)


def _reading(job: Job, entry: Section) -> Source:
    """Returns the settings that read exactly the columns that LLaMA-Factory reads in this stage."""
    formatting = entry.take("formatting", "alpaca")
    is_ranking = as_flag(entry.take("ranking"))
    if formatting not in ("alpaca", "sharegpt", "openai"):
        job.stop(f"{entry.name}.formatting", f"ftlaunch cannot read {formatting}", "use alpaca or sharegpt")
    if is_ranking != (job["stage"] in ("dpo", "rm")):
        job.stop(f"{entry.name}.ranking", "the stages dpo and rm need it, and no other takes it", "choose other data")
    if formatting == "openai":
        job.differs(f"{entry.name}.formatting", 'no "detailed thinking off" is added to the system message')
    theirs = ["prompt", "query", "history"] if formatting == "alpaca" else ["messages"]
    theirs += ["chosen", "rejected"] if is_ranking else ["response"] if formatting == "alpaca" else []
    theirs += ["system", "tools", "images", *(["kto_tag"] if job.task == "kto" else [])]
    take = entry.section("columns").take if "columns" in entry else USUAL_COLUMNS.get
    columns = {OUR_ROLES.get(name, name): column for name in theirs if (column := take(name))}
    if "input" in columns and "prompt" not in columns:
        columns["prompt"] = columns.pop("input")
    if not columns.keys() & {"prompt", "messages"}:
        job.stop(f"{entry.name}.columns", "no column is named for the prompt", f"add {theirs[0]}")
        return {}
    if job["stage"] == "pt":
        return {"columns": {"text": columns["prompt"]}, "long_rows": "split" if _packs(job) else "cut_end"}
    reading: Source = {"columns": columns, "tokenize": "apart", "long_rows": "cut_turns"}
    if "input" in columns:
        reading["prompt_with_input"] = f"{{{columns['prompt']}}}\n{{{columns['input']}}}"
    return reading if formatting == "alpaca" else reading | _tags(entry.section("tags"))


def _packs(job: Job) -> bool:
    return job["packing"] is None or job.flag("packing")


def _tags(tags: Section) -> Source:
    keys = {"role": tags.take("role_tag", "from"), "content": tags.take("content_tag", "value")}
    named = {tag: tags.take(tag, ours) for tag, ours in SPEAKERS.items()}
    roles = {name: SPEAKERS[tag] for tag, name in named.items() if name not in (SPEAKERS[tag], USUAL_SPEAKERS.get(tag))}
    return {"message_keys": keys, "roles": roles}


def _has(sources: list[Source], role: str) -> bool:
    return any(role in source.get("columns", ()) for source in sources)


def _set_images(job: Job, folder: Path, sources: list[Source]) -> None:
    if not _has(sources, "images"):
        job.without_effect("without images", *IMAGE_KEYS, *VISION_KEYS)
        return
    job.set("data.image_dir", job["media_dir"] or str(folder), "media_dir", "dataset_dir")
    most = job["image_resolution"] or job["image_max_pixels"]
    job.set("data.image_pixels", [job["image_min_pixels"], most], *IMAGE_KEYS[1:])
    if job.flag("train_mm_proj_only"):
        job.stop("train_mm_proj_only", "ftlaunch lacks training a projector alone")
    trained = "frozen" if job.flag("freeze_multi_modal_projector") else "projector"
    job.set("train.vision", trained if job.flag("freeze_vision_tower") else "all", *VISION_KEYS)


def _set_template(job: Job, sources: list[Source]) -> None:
    """Gives each source the template's format; or the model's own template, where only that can write its rows."""
    if job["stage"] == "pt":
        job.without_effect("with raw text", *TEMPLATE_KEYS)
        job.differs("stage", "each text begins with the tokenizer's start token, which LLaMA-Factory may leave out")
        return
    job.set("data.train_on_separator", True, "template")
    name = job["template"]
    known = _format(job)
    needs_own = [role for role in ("images", "tools") if _has(sources, role)]
    if known and not needs_own:
        if name == "chatml":
            earlier = job.settings.get("tokenizer.add_tokens", [])
            job.set("tokenizer.add_tokens", [*earlier, "<|im_end|>", "<|im_start|>"], "template")
        for source in sources:
            source["own_template"] = known.template()
        return
    if name and needs_own:
        how = f"the model's own chat template writes {' and '.join(needs_own)}, and is used in place of {name}"
        job.differs("template", how)
    elif name:
        job.differs(
            "template", f"the model's own chat template is used in place of {name}, or a plain one if it has none"
        )
    if system := known.default_system if known else job["default_system"]:
        job.set("data.system", fixed_text(system), "template", "default_system")
    if str(name).endswith("_nothink") or _thinks(job) is False:
        job.set("tokenizer.template_args", {"enable_thinking": False}, "template", "enable_thinking")
    else:
        job.without_effect("but ask for the template's usual way", "enable_thinking")
    if job.flag("preserve_thinking"):
        job.differs("preserve_thinking", "the chat template decides whether earlier answers keep their reasoning")


def _thinks(job: Job) -> bool | None:
    return None if job["enable_thinking"] is None else job.flag("enable_thinking")


def _format(job: Job) -> Format | None:
    if not (known := FORMATS.get(job["template"])):
        return None
    if job["default_system"] is not None:
        known = replace(known, default_system=str(job["default_system"]))
    if not known.empty_thought:
        return known
    if _thinks(job) is None:
        job.stop("enable_thinking", "a row cannot decide whether the model thinks", "set it to true or false")
    is_last_only = job.task != "sft" or job.flag("mask_history")
    return replace(
        known,
        empty_thought="answer" if _thinks(job) else "prompt",
        drops_earlier_thoughts=is_last_only and not job.flag("preserve_thinking"),
    )
