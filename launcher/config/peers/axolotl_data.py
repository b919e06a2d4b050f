"""axolotl's `datasets`, with their prompt formats."""

import re
from pathlib import PurePath
from typing import Any

from ftlaunch.config.peers.common import set_sources
from ftlaunch.config.peers.rules import Job, listed

ROLES = {"system": {"system"}, "user": {"user", "human"}, "assistant": {"assistant", "gpt", "model"}, "tool": {"tool"}}
USUAL_VALUES = {
    "field_messages": ("messages", "conversations", "conversation"),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value", "text"),
    "message_field_training": ("training", "train", "weight"),
    "field_tools": ("tools",),
    "field_thinking": ("reasoning_content", "thinking"),
    "template_thinking_key": ("reasoning_content", "thinking"),
    "ds_type": ("json", "csv", "parquet", "arrow", "text"),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "roles_to_train": (["assistant"], ["gpt"]),
    "chat_template": ("tokenizer_default",),
}
"""What our readers find by themselves."""
DIFFERENCES = {
    "drop_system_message": "the rows' system messages are kept",
    "split_thinking": "reasoning stays in the answer's text",
    "train_on_eos": "the token that ends each answer is learned, and no other",
    "train_on_eot": "the token that ends each answer is learned, and no other",
    "chat_template": "one chat template serves all data sets: set tokenizer.chat_template",
    "chat_template_jinja": "one chat template serves all data sets: set tokenizer.chat_template",
    "trust_remote_code": "a data set's own script is not run",
}
DOCUMENT_TOKENS = 512
READ = ("path", "type", "split", "name", "revision", "data_files", "field", "field_chosen", "field_rejected")
PAIRS = re.compile(r"(chatml|llama3|zephyr|chat_template|bradley_terry|passthrough)\.(\w+)")
PAIR_PROMPTS = {"intel": "question", "argilla": "instruction", "icr": "input", "chat_template": "input"}


def read_datasets(job: Job) -> None:
    key = "pretraining_dataset" if job["pretraining_dataset"] else "datasets"
    entries = listed(job["datasets"]) if key == "datasets" else _pretraining(job)
    if not entries:
        job.stop("datasets", "no data is named", "add datasets")
    set_sources(job, [_source(job, entry) for entry in entries], key)
    is_alpaca = {entry.get("type") == "alpaca" for entry in entries}
    if True in is_alpaca:
        _use_alpaca(job, is_mixed=len(is_alpaca) > 1)
    tests = listed(job["test_datasets"])
    if len(tests) == 1 and tests[0].get("split") in (None, "train", "test"):
        job.set("data.eval_path", _path(job, tests[0]), "test_datasets")
    elif tests:
        job.differs("test_datasets", "held-out rows come from the training data; data.eval_path takes one whole file")
    else:
        job.set("data.eval_size", job["val_set_size"], "val_set_size")


def _pretraining(job: Job) -> list[dict[str, Any]]:
    """axolotl streams raw text for so many steps. In its place, about as many documents are drawn."""
    examples = job["max_steps"] * job["micro_batch_size"] * job["gradient_accumulation_steps"]
    job.set("data.limit", examples * max(1, job["sequence_len"] // DOCUMENT_TOKENS), "pretraining_dataset")
    job.differs(
        "pretraining_dataset", f"it is not streamed: data.limit rows are drawn, taken to have {DOCUMENT_TOKENS} tokens"
    )
    entries = [dict(each) if isinstance(each, dict) else {"path": each} for each in listed(job["pretraining_dataset"])]
    for entry in entries:
        entry |= {"type": "completion", "field": entry.pop("text_column", None) or entry.get("field")}
    return entries


def _use_alpaca(job: Job, is_mixed: bool) -> None:
    if is_mixed:
        job.differs("datasets.type", "Alpaca rows get the chat template of the other data sets, not Alpaca's prompt")
    else:
        job.set("tokenizer.chat_template", "alpaca", "datasets")
        job.differs("datasets.type", "a row's `input` follows its instruction, with no `### Input:` heading")


def _source(job: Job, entry: dict[str, Any]) -> dict[str, Any]:
    for key, value in entry.items():
        if not (key in READ or value in (None, False) or _is_usual(key, value)):
            if key in DIFFERENCES:
                job.differs(f"datasets.{key}", DIFFERENCES[key])
            else:
                job.stop(f"datasets.{key}", "ftlaunch cannot read rows in that way", "rename or prepare the columns")
    split = None if entry.get("split") == "train" else entry.get("split")
    return {"path": _path(job, entry), "split": split, "subset": entry.get("name"), **_columns(job, entry)}


def _is_usual(key: str, value: Any) -> bool:
    if key == "message_property_mappings":
        return all(each in USUAL_VALUES.get(f"message_field_{name}", ()) for name, each in value.items())
    if key == "roles":
        return all(set(names) <= ROLES.get(role, set()) for role, names in value.items())
    return value in USUAL_VALUES.get(key, ())


def _path(job: Job, entry: dict[str, Any]) -> str:
    path, files = entry["path"], listed(entry.get("data_files"))
    if len(files) == 1 and (path in ("json", "csv", "parquet", "text") or re.match(r"[./~]", path)):
        return str(PurePath(path, files[0])) if re.match(r"[./~]", path) else str(files[0])
    if files:
        job.stop("datasets.data_files", "files cannot be chosen from a data set", "download them, and give their path")
    return f"{path}@{entry['revision']}" if entry.get("revision") else str(path)


def _columns(job: Job, entry: dict[str, Any]) -> dict[str, Any]:
    kind = entry.get("type")
    if kind in ("alpaca", "chat_template"):
        return {}
    if kind == "completion":
        return {"response": entry.get("field") or "text"}
    if isinstance(kind, dict) and "field_instruction" in kind:
        return _own_format(job, kind)
    if isinstance(kind, str) and re.fullmatch(r"alpaca[:_.][\w.]+", kind):
        job.differs("datasets.type", f"rows get the model's chat template, in place of {kind}'s prompt")
        return {}
    if pairs := PAIRS.fullmatch(str(kind)):
        if pairs[1] in ("chatml", "llama3", "zephyr"):
            job.differs("datasets.type", f"rows get the model's chat template, in place of {pairs[1]}'s markers")
        has_columns = pairs[1] != "chat_template" or pairs[2] == "default"
        prompt = PAIR_PROMPTS.get(pairs[2]) if has_columns else None
        return {"prompt": prompt, "response": entry.get("field_chosen"), "rejected": entry.get("field_rejected")}
    what = (
        "rows that are tokenized already" if not kind else f"the type {kind}" if isinstance(kind, str) else "that type"
    )
    job.stop("datasets.type", f"ftlaunch cannot read {what}", "write the rows as messages, and use chat_template")
    return {}


def _own_format(job: Job, kind: dict[str, Any]) -> dict[str, Any]:
    columns = {name: "{" + str(kind.get(f"field_{name}") or name) + "}" for name in ("instruction", "input", "system")}
    job.differs("datasets.type", "the prompt is that of `format`, inside the model's chat template")
    return {
        "prompt": re.sub(r"\{(instruction|input|system)\}", lambda name: columns[name[1]], kind.get("format") or "")
        or kind["field_instruction"],
        "response": kind.get("field_output") or "output",
        "system": kind.get("system_prompt") or None,
    }
