"""The data of trl's command line, and of alignment-handbook's recipes."""

import re
from pathlib import Path
from typing import Any

from ftlaunch.config.peers.common import evaluation_strategy
from ftlaunch.config.peers.job import Job, Section, UnreadableKey, listed
from ftlaunch.config.peers.rules import Differs, Table
from ftlaunch.config.peers.sources import Source, fixed_text, is_data_file, located, set_sources

NAME_KEYS = ("dataset_name", "dataset_id_or_path", "dataset_path")
ONE_SET_KEYS = (*NAME_KEYS, "dataset_config", "dataset_config_name", "dataset_train_split", "dataset_splits")
TEXT_KEYS = ("dataset_text_field", "text_column")
DATA_KEYS = {
    " ".join((*NAME_KEYS, "datasets", "dataset_mixture", "dataset_mixer")): "data.path",
    "dataset_config dataset_config_name": "data.subset",
    "dataset_train_split dataset_splits": "data.split",
    "dataset_test_split": "data.eval_sources",
    "test_split_size": "data.eval_size",
    "dataset_text_field text_column": "data.response",
    "dataset_prompt_column": "data.prompt",
    "system_prompt": "data.system",
    "assistant_only_loss completion_only_loss": "data.train_on",
    "chat_template chat_template_path": "tokenizer.chat_template",
}
"""The keys that `read_datasets` takes, and ours for them."""
NESTED_KEYS: Table = {"dataset_mixture.seed": Differs("train.seed also draws the rows")}
_ENDS_WITH_LINE_BREAK = re.compile(r"""(\\n|\n)['"]\s*-?\}\}\s*\{%-?\s*endgeneration""")


def read_datasets(job: Job) -> None:
    if "dataset_mixture" in job:
        key = "dataset_mixture"
        mixture = job.section(key)
        training = [source for entry in mixture.sections("datasets") for source in _of_mixture(job, entry)]
        share = mixture.take("test_split_size")
        held_out: list[Source] = []
    elif "datasets" in job:
        key = "datasets"
        training = [source for entry in job.sections(key) for source in _of_datasets(job, entry)]
        share = job["test_split_size"]
        held_out = []
    else:
        key = "dataset_mixer" if "dataset_mixer" in job else next(filter(job.__contains__, NAME_KEYS), "dataset_name")
        training, held_out = _of_mixer(job) if key == "dataset_mixer" else _of_name(job, key)
        share = None
    if not training:
        job.stop(key, "no data is named", "add dataset_name")
    if key in ("dataset_mixture", "datasets"):
        job.without_effect(f"beside {key}", *ONE_SET_KEYS, "dataset_mixer")
    if key != "datasets":
        job.without_effect("without datasets", "test_split_size")

    is_evaluated = evaluation_strategy(job) in ("steps", "epoch") or job.flag("do_eval")
    if not is_evaluated:
        held_out = []
    elif not (share or held_out):
        share = 100
        job.differs(key, "it has no test split, so 100 of its rows are held out; data.eval_path takes a file")
    if not held_out:
        job.set("data.eval_size", share or 0, *(["test_split_size", key] if share else []))
        job.without_effect("with evaluations off, or beside a mixture", "dataset_test_split")
    keys = [key, *(ONE_SET_KEYS if key not in ("dataset_mixture", "datasets") else ())]
    keys += {"sft": TEXT_KEYS, "grpo": ("dataset_prompt_column",)}.get(job.task, ())
    set_sources(job, training, held_out, keys, ["dataset_test_split", "dataset_splits"])
    _set_template(job)
    _set_learned(job)


def _of_name(job: Job, key: str) -> tuple[list[Source], list[Source]]:
    if not job[key]:
        return [], []
    source = located(job, key, job[key], [])[0] | _reading(job)
    source["subset"] = job["dataset_config"] or job["dataset_config_name"]
    splits = [*listed(job["dataset_splits"]), None, None]
    training = source | {"split": job["dataset_train_split"] or splits[0] or "train"}
    held_out = source | {"split": job["dataset_test_split"] or splits[1] or "test"}
    return [training], [] if is_data_file(source["path"]) else [held_out]


def _of_mixer(job: Job) -> tuple[list[Source], list[Source]]:
    """The handbook's earlier form takes the first part of each set's training splits, and all of its test splits."""
    mixer = job.section("dataset_mixer")
    training = []
    held_out = []
    for name in mixer.names():
        fraction = mixer.take(name)
        if not isinstance(fraction, int | float):
            raise UnreadableKey(f"dataset_mixer.{name}", f"{fraction!r} is not a fraction of a data set")
        percent = 100 * fraction
        if percent != round(percent):
            job.differs("dataset_mixer", "a fraction is rounded to whole percents")
        part = "" if percent >= 100 else f"[:{max(1, round(percent))}%]"
        for split in listed(job["dataset_splits"]) or ["train", "test"]:
            source = {"path": name, "split": split} | _reading(job)
            if "train" in split:
                training.append(source | {"split": split + part})
            else:
                held_out.append(source)
    return training, held_out


def _of_mixture(job: Job, entry: Section) -> list[Source]:
    """The handbook's `weight` is the fraction of a set that is drawn."""
    weight = float(entry.take("weight", 1))
    more = {"subset": entry.take("config"), "split": entry.take("split", "train")}
    more |= _reading(job, listed(entry.take("columns")))
    if not 0 < weight <= 1:
        raise ValueError(f"the weight {weight} is not a fraction of its data set")
    if weight < 1:
        more["sample"] = weight
    return [place | more for place in located(job, f"{entry.name}.id", entry.take("id"), [])]


def _of_datasets(job: Job, entry: Section) -> list[Source]:
    split = entry.take("split", "train")
    if entry.is_mapping("data_files"):
        files = listed(entry.take_whole("data_files")[split.partition("[")[0]])  # It loads no other split.
        split = re.sub(r"^\w+", "train", split)
    else:
        files = listed(entry.take("data_files"))
    if folder := entry.take("data_dir"):
        files = [f"{folder}/{file}" for file in files or [""]]
    more = {"subset": entry.take("name"), "split": split, "weight": entry.take("fraction")}
    if more["weight"]:
        job.differs("datasets.fraction", "an epoch has as many rows as all sources together, in these shares")
    more |= _reading(job, listed(entry.take("columns")))
    return [place | more for place in located(job, "datasets.path", entry.take("path"), files)]


def _reading(job: Job, kept: list[str] | None = None) -> Source:
    """Returns the settings that read whichever of trl's shapes the rows have, from the `kept` columns or from all."""
    columns: dict[str, Any] = {"prompt": "prompt?", "response": "chosen", "rejected": "rejected"}
    if job.task == "sft":
        columns = {"prompt": "prompt?", "response": "completion?", "messages": "messages|conversations?"}
        columns["text"] = f"{job['dataset_text_field'] or job['text_column'] or 'text'}?"
        columns |= {"input_ids": "input_ids?", "labels": "labels?"}
    elif job.task == "kto":
        columns = {"prompt": "prompt?", "response": "completion|chosen", "rejected": "rejected?", "verdict": "label?"}
    elif job.task == "grpo":
        columns = {"prompt": job["dataset_prompt_column"] or "prompt"}
    columns |= {"tools": "tools?", "images": "images|image?"}
    if kept:
        names = {role: [name for name in spec.rstrip("?").split("|") if name in kept] for role, spec in columns.items()}
        columns = {role: "|".join(each) for role, each in names.items() if each} or columns
    # Scripts that take a system prompt or a column's name make a conversation of each row.
    is_chat = job.task == "grpo" and ("system_prompt" in job or "dataset_prompt_column" in job)
    reading: Source = {"columns": columns, "own_template": None if is_chat else "none", "tokenize": "whole"}
    if job.task != "grpo":  # trl reads no flags on turns.
        reading["message_keys"] = {"reasoning_content": "reasoning_content|thinking"}
    if job.task == "sft" and job.flag("packing") and job["packing_strategy"] in ("wrapped", "bfd_split"):
        return reading | {"long_rows": "split"}
    return reading | {"long_rows": {"reward": "drop", "grpo": None}.get(job.task, "cut_end")}


def _set_template(job: Job) -> None:
    path = job["chat_template_path"]
    if job["chat_template"]:
        job.set("tokenizer.chat_template", job["chat_template"], "chat_template", "chat_template_path")
    elif path and Path(path).suffix in (".jinja", ".j2"):
        job.set("tokenizer.chat_template", path, "chat_template_path")
    elif path:
        why = "it names another model, whose template and tokens are not copied"
        job.stop("chat_template_path", why, "save the template as a .jinja file, and name that")
    if job["system_prompt"] and job.task == "grpo":
        job.set("data.system", fixed_text(job["system_prompt"]), "system_prompt")
    elif job["system_prompt"]:
        job.differs("system_prompt", "trl does not read it, so it is left out; data.system sets one")


def _set_learned(job: Job) -> None:
    keys = ("assistant_only_loss", "completion_only_loss")
    if job.task != "grpo":
        job.without_effect("outside grpo", "dataset_prompt_column")
    if job.task != "sft":
        job.without_effect("outside sft", *keys, *TEXT_KEYS)
        job.set("data.train_on_separator", job.task != "grpo")
        return
    learns_separator = True
    if job.flag("assistant_only_loss"):
        learned = "responses"
        template = str(job["chat_template"] or "")
        learns_separator = "endgeneration" not in template or bool(_ENDS_WITH_LINE_BREAK.search(template))
    elif job["completion_only_loss"] is None or job.flag("completion_only_loss"):
        learned = "completions"
    else:
        learned = "all"
    job.set("data.train_on", learned, *keys)
    job.set("data.train_on_separator", learns_separator)
