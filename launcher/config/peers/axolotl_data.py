"""axolotl's `datasets`: where each is, and how its `type` reads a row."""

from dataclasses import replace

from ftlaunch.config.peers import axolotl_formats as formats
from ftlaunch.config.peers.axolotl_formats import Style
from ftlaunch.config.peers.job import Job, Section, UnreadableKey, as_flag, is_off, listed
from ftlaunch.config.peers.rules import Differs, Noted, Rule, Stops, Table
from ftlaunch.config.peers.sources import Source, fixed_text, is_data_file, located, set_held_out_share, set_sources
from ftlaunch.config.peers.templates import Format

DOCUMENT_TOKENS = 512
LONG_ROWS = {"drop": "drop", "truncate": "cut_end", "raise": "refuse"}
OWN_TYPES = ("zephyr", "orpo", "user_defined", "chat_template", "bradley_terry", *formats.PAIR_TEMPLATES)
"""The first parts of types that are axolotl's own, and no user's module."""
_ONE_END = Differs("the token that ends each answer is learned, and no other", unless=("turn",))
_ENTRY_KEYS: dict[str, Rule] = {
    "ds_type": Noted("a file's format is told from its name and content"),
    "train_on_eos train_on_eot": _ONE_END,
    "roles_to_train": Stops("a choice of roles to learn", unless=(["assistant"], ["gpt"], ["model"])),
    "split_thinking": Differs("only reasoning in <think> tags is moved to the template's place for it"),
    "template_thinking_key": Noted("reasoning is given to the template under both of its usual names"),
    "trust_remote_code": Differs("a data set's own script is not run"),
    "strict preprocess_shards": Noted("every row is checked before training"),
    "skip": Stops("that choice of rows: slice the split"),
    "message_field_training_detail": Stops("learning parts of a message"),
    "field_human field_model input_format": Noted("axolotl no longer reads it"),
    "field field_* message_* roles chat_template* conversation drop_system_message": Noted(
        "this type of data set does not read it"
    ),
    "type.field": Noted("this type of data set does not read it"),
    "input_transform": Stops("that transform of rows"),
    "logprobs_field temperature": Stops("learning from a teacher's stored probabilities"),
    "step_separator max_completion_length train_on_last_step_only": Stops("process reward models"),
    "*": Differs("it is left out, as axolotl leaves out a data set's keys that it does not know", unless=()),
}
NESTED_KEYS: Table = {" ".join(f"*dataset*.{key}" for key in keys.split()): rule for keys, rule in _ENTRY_KEYS.items()}


def read_datasets(job: Job) -> None:
    if "pretraining_dataset" in job:
        key = "pretraining_dataset"
        training = _pretraining(job)
        job.without_effect("beside pretraining_dataset", "datasets")
    else:
        key = "datasets"
        training = [source for entry in job.sections(key) for source in _sources(job, entry)]
    if key not in job:
        job.stop("datasets", "no data is named", "add datasets")
    held_out = [source for entry in job.sections("test_datasets") for source in _sources(job, entry)]
    pair_templates = [each.template() for each in formats.PAIR_TEMPLATES.values()]
    if training and all(source.get("own_template") in pair_templates for source in training):
        job.set("data.train_on_separator", True, key)  # trl adds the tokenizer's end token to the format's.
    set_sources(job, training, held_out, [key], ["test_datasets"])
    set_held_out_share(job, "val_set_size", job["val_set_size"], held_out)
    _learned(job, training)
    _account_for_templates(job)


def _learned(job: Job, training: list[Source]) -> None:
    if job.task != "sft":
        job.without_effect("outside SFT", "train_on_inputs")
    elif job.flag("train_on_inputs"):
        job.set("data.train_on", "all", "train_on_inputs")
        if any("messages" in source.get("columns", ()) for source in training):
            job.differs("train_on_inputs", "the headers of a conversation's turns are learned too")
    if "excess_length_strategy" in job:
        job.note("excess_length_strategy", "it sets data.long_rows")


def _account_for_templates(job: Job) -> None:
    """Notes the keys for conversations where no data set has used them."""
    keys = ("chat_template", "chat_template_jinja", "default_system_message")
    named = {key for each in (job.origins, job.differences, job.notes) for keys in each.values() for key in keys}
    job.without_effect("with these types of data sets", *(key for key in keys if key not in named))


def _pretraining(job: Job) -> list[Source]:
    """axolotl streams raw text for so many steps. In its place, about as many documents are drawn."""
    examples = job["max_steps"] * job["micro_batch_size"] * job["gradient_accumulation_steps"]
    job.set("data.limit", examples * max(1, job["sequence_len"] // DOCUMENT_TOKENS), "pretraining_dataset")
    how = f"it is not streamed: data.limit rows are drawn, taken to have {DOCUMENT_TOKENS} tokens"
    job.differs("pretraining_dataset", how)
    sources = []
    for entry in job.sections("pretraining_dataset"):
        if (kind := entry.take("type", "pretrain")) not in ("pretrain", "completion"):
            job.stop(f"{entry.name}.type", f"ftlaunch cannot stream the type {kind}", "list it under datasets")
        reading = _text(entry.take("text_column") or entry.take("field", "text"))
        sources += [place | reading for place in _places(job, entry)]
    return sources


def _sources(job: Job, entry: Section) -> list[Source]:
    places = _places(job, entry)
    reading = _supervised(job, entry) if job.task == "sft" else _preferences(job, entry)
    if reading is None:
        entry.abandon()
        return places
    strategy = str(job["excess_length_strategy"] or "drop").lower()
    long_rows = None if job.task == "grpo" else LONG_ROWS[strategy]
    return [place | {"tokenize": "whole", "long_rows": long_rows} | reading for place in places]


def _places(job: Job, entry: Section) -> list[Source]:
    files = listed(entry.take("data_files"))
    places = located(job, f"{entry.name}.path", entry.take("path"), files, entry.take("revision"))
    split = entry.take("split") or entry.take("train_on_split")
    if entry.name == "test_datasets" and not split:
        is_one_split = files or any(is_data_file(place["path"]) for place in places)
        split = "train" if is_one_split else "test"
    shards = int(entry.take("shards") or 1)
    if entry.take("shards_idx") or shards > 1:
        job.differs(f"{entry.name}.shards", "as many rows are drawn at random as a shard has, but other ones")
    chosen = {"split": split, "sample": 1 / shards if shards > 1 else None}
    subsets = listed(entry.take("name")) or [None]
    return [place | chosen | {"subset": subset} for place in places for subset in subsets]


def _unreadable(job: Job, entry: Section, kind: str) -> None:
    fix = "write the rows as messages, and use chat_template"
    job.stop(f"{entry.name}.type", f"ftlaunch cannot read the type {kind}", fix)


def _text(column: str) -> Source:
    return {"columns": {"text": column}, "long_rows": "split"}


def _supervised(job: Job, entry: Section) -> Source | None:
    if entry.is_mapping("type"):
        return _own_instructions(entry.section("type"))
    kind = str(entry.take("type", ""))
    name, _, style = kind.partition(":")
    if not kind:
        return {"columns": {"input_ids": "input_ids", "labels": "labels"}}
    if kind == "input_output":
        return {"columns": {"segments": "segments"}, "tokenize": "apart"}
    if kind == "completion":
        return _text(entry.take("field", "text"))
    if kind == "chat_template":
        return _conversations(job, entry, "messages|conversations", _chat_template(job, entry))
    if kind in ("sharegpt", "sharegpt.load_role", "sharegpt.load_ultrachat", "sharegpt:chat"):
        return _sharegpt(job, entry, "messages" if kind.endswith("ultrachat") else "conversations")
    if name == "alpaca_chat":
        style = entry.take("conversation", style)
    if name in formats.INSTRUCTIONS and style in ("", *formats.STYLES):
        known = formats.INSTRUCTIONS[name]
        return _instructions(known.columns, formats.STYLES.get(style, known.style))
    _unreadable(job, entry, kind)
    return None


def _instructions(columns: dict[str, str], style: Style) -> Source:
    """Reads a type such as `alpaca`."""
    if "system" in columns:
        return _formatted(columns, style, formats.around_system(style))
    if style == formats.STYLES["instruct"]:
        reading = _formatted(columns, Style("{instruction}\n\n### Input:\n{input}", "{instruction}", ""), Format())
        return reading | {"own_template": "stanford_alpaca"}
    whole = Style(
        style.system.format(system=formats.TASK_WITH_INPUT) + style.with_input,
        style.system.format(system=formats.TASK_WITHOUT_INPUT) + style.without_input,
        "{system}",
    )
    return _formatted(columns, whole, formats.around_system(whole))


def _own_instructions(kind: Section) -> Source:
    """Reads a `type` that names its own columns and formats."""
    columns = {
        "prompt": kind.take("field_instruction") or "instruction",
        "input": kind.take("field_input") or "input?",
        "response": kind.take("field_output") or "output",
        "system": f"{kind.take('field_system') or 'system'}?",
    }
    style = Style(
        _own_format(kind, "format", "instruction", "input"),
        _own_format(kind, "no_input_format", "instruction"),
        kind.take("system_format", "{system}"),
    )
    columns["input"] = columns["input"].rstrip("?") + "?"
    return _formatted(columns, style, formats.around_system(style, kind.take("system_prompt", "")))


def _own_format(kind: Section, key: str, *fields: str) -> str:
    """Takes a format that may have these fields. Without one, the fields follow each other."""
    pattern = str(kind.take(key, "".join(f"{{{name}}} " for name in fields)))
    try:
        pattern.format(**dict.fromkeys(fields, ""))
    except KeyError as field:
        problem = f"axolotl fills in {' and '.join(fields)} there, but not {field}"
        raise UnreadableKey(f"{kind.name}.{key}", problem) from None
    return pattern


def _formatted(columns: dict[str, str], style: Style, around: Format) -> Source:
    names = {"instruction": columns["prompt"], "input": columns.get("input", "").rstrip("?")}
    return {
        "columns": columns,
        "prompt": _with_columns(style.without_input, instruction=columns["prompt"]),
        "prompt_with_input": _with_columns(style.with_input, **names) if "input" in columns else None,
        "own_template": around.template(),
        "tokenize": "apart",
    }


def _with_columns(pattern: str, **columns: str) -> str | None:
    """Turns a Python format into a template of these columns. One that only repeats its column is none."""
    marks = {name: f"\0{column}\1" for name, column in columns.items()}
    filled = pattern.format(**marks)
    return None if filled == next(iter(marks.values())) else fixed_text(filled).replace("\0", "{").replace("\1", "}")


def _chat_template(job: Job, entry: Section) -> str | None:
    """Returns the data set's template, or else the job's. None is the model's own."""
    if "chat_template" in entry or "chat_template_jinja" in entry:
        key = f"{entry.name}.chat_template"
        name = entry.take("chat_template")
        jinja = entry.take("chat_template_jinja")
    else:
        key = "chat_template"
        name = job[key]
        jinja = job["chat_template_jinja"]
    name = str(name or ("jinja" if jinja else "tokenizer_default"))
    if name == "jinja" and not jinja:
        raise ValueError("chat_template_jinja is missing")
    if name == "jinja" or (name in formats.CHAT_TEMPLATES and not job["processor_type"]):
        for each in (key, f"{key}_jinja") if name == "jinja" else (key,):
            job.note(each, "conversations are written with this template")
        return str(jinja) if name == "jinja" else formats.CHAT_TEMPLATES[name].template()
    if name == "tokenizer_default":
        job.note(key, "conversations are written with the model's own template")
    else:
        how = f"prompts get the model's own chat template, or a plain one if it has none, not axolotl's copy of {name}"
        job.differs(key, f"{how}; tokenizer.chat_template takes any other")
    return None


def _conversations(job: Job, entry: Section, usual_column: str, template: str | None) -> Source:
    keys = _message_keys(entry)
    columns = {"messages": entry.take("field_messages", usual_column), "system": "system?"}
    tools = entry.take("field_tools", "tools")
    thinking = entry.take("field_thinking", "reasoning_content")
    if template not in formats.WITHOUT_TOOLS:
        columns["tools"] = f"{tools}?"
        keys["reasoning_content"] = thinking
    if flag := entry.take("message_field_training"):
        keys["weight"] = flag
    if job["processor_type"]:
        columns["images"] = "images|image?"
    roles = _roles(entry)
    if as_flag(entry.take("drop_system_message")):
        del columns["system"]
        roles |= {name: "none" for name in ("system", *roles) if roles.get(name, name) == "system"}
    return {"columns": columns, "message_keys": keys, "roles": roles, "own_template": template}


def _message_keys(entry: Section) -> dict[str, str]:
    mappings = entry.section("message_property_mappings")
    keys = {name: mappings.take(name) for name in mappings.names()}
    return {name: entry.take(f"message_field_{name}", name) for name in ("role", "content")} | keys


def _roles(entry: Section) -> dict[str, str]:
    """Returns the role that each speaker's name stands for, where that is another word."""
    section = entry.section("roles")
    former = {"input": "user", "output": "assistant"}  # The keys of `type: sharegpt`
    roles = {name: former.get(role, role) for role in section.names() for name in listed(section.take(role))}
    return {name: role for name, role in roles.items() if name != role}


def _sharegpt(job: Job, entry: Section, column: str) -> Source:
    """Reads the type that `chat_template` has replaced. Its templates were FastChat's."""
    name = entry.take("conversation") or job["chat_template"] or "vicuna_v1.1"
    template = None
    if known := formats.SHAREGPT_TEMPLATES.get(name):
        usual = "You are a helpful assistant." if name in ("chatml", "llama3") else known.default_system
        template = replace(known, default_system=job["default_system_message"] or usual).template()
        for key in filter(job.__contains__, ("default_system_message", "chat_template")):
            job.note(key, "it is part of the template for sharegpt")
    how = f"axolotl no longer has sharegpt; its rows are read as conversations, in {name if known else 'the model'}"
    job.differs(f"{entry.name}.type", f"{how}'s format")
    reading = _conversations(job, entry, entry.take("field", column), template)
    reading["roles"] |= {entry.take("field_human"): "user", entry.take("field_model"): "assistant"}
    reading["roles"].pop(None, None)
    return reading


def _preferences(job: Job, entry: Section) -> Source | None:
    """Reads a data set for any recipe but SFT. axolotl makes text of it, and hands that to trl."""
    answers = {"response": "chosen", "rejected": "rejected"}
    if job.task == "kto":
        answers = {"response": "completion", "verdict": "label"}
    if entry.is_mapping("type"):
        return _own_preferences(entry.section("type"), answers)
    kind = str(entry.take("type", "passthrough.default"))
    family, _, name = kind.rpartition(".")
    as_they_are = {"own_template": "none", "columns": {} if job.task == "grpo" else {"prompt": "prompt?"} | answers}
    if family == "passthrough":
        return as_they_are
    if family and family not in OWN_TYPES:
        job.differs(f"{entry.name}.type", "the transform gets the row, but neither axolotl's config nor a tokenizer")
        return as_they_are | {"transform": f"axolotl:{family}:{name}"}
    if family in formats.PAIR_TEMPLATES and name in formats.PAIR_PROMPTS and job.task != "grpo":
        if name in ("default", "argilla") and job.task != "kto":
            answers = {role: f"{column}|{column}_response" for role, column in answers.items()}
        prompt = {"prompt": formats.PAIR_PROMPTS[name], "system": "system?"} if formats.PAIR_PROMPTS[name] else {}
        return {"columns": prompt | answers, "own_template": formats.PAIR_TEMPLATES[family].template()}
    if kind in ("bradley_terry.chat_template", "chat_template.argilla"):
        prompt = {"prompt": "input", "system": "system?"} if job.task == "reward" else {}
        return {"columns": prompt | answers, "own_template": _chat_template(job, entry)}
    if kind in ("chat_template.default", "chat_template.argilla_chat") and job.task != "kto":
        columns = {role: entry.take(f"field_{column}", column) for role, column in answers.items()}
        if name == "default":
            columns = {"prompt": entry.take("field_messages", "messages")} | columns
        reading = {"columns": columns, "message_keys": _message_keys(entry), "roles": _roles(entry)}
        return reading | {"own_template": _chat_template(job, entry)}
    _unreadable(job, entry, kind)
    return None


def _own_preferences(kind: Section, answers: dict[str, str]) -> Source:
    columns = {role: kind.take(f"field_{name}", name) for role, name in ({"prompt": "prompt"} | answers).items()}
    pattern = kind.take("prompt_format") or "{prompt}"
    reading: Source = {"columns": columns, "own_template": "none"}
    reading["prompt"] = _with_columns(pattern, prompt=columns["prompt"], system=kind.take("field_system", "system"))
    for role, name in answers.items():
        if role != "verdict" and not is_off(pattern := kind.take(f"{name}_format")):
            reading[role] = _with_columns(pattern, **{name: columns[role]})
    return reading
