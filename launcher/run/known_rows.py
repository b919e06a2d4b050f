"""Finds out which rows a model has been trained on, so that they are not held out or scored unawares.

Hashes of prompts would let anyone test whether a text was in the data. So they stay in the run's `data/` and in this
machine's cache, and never lie with weights that are shared.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ftlaunch.common.files import atomic_directory, cache_root, link_or_copy
from ftlaunch.config.schema import Config
from ftlaunch.data.checked_files import CheckedArray, CheckedFile
from ftlaunch.data.prompts import MARK, encode_prompt
from ftlaunch.data.row_keys import HELD_OUT_FILE, TRAINED_FILE, Keys, KnownRows, text_key
from ftlaunch.data.store import IGNORE_INDEX, Examples, read_manifest
from ftlaunch.findings import Finding, Refusal, note
from ftlaunch.model.source import ModelFiles
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.result import Result, read_result


def rows_known_to_run(run: RunFolder) -> KnownRows:
    """The rows of this run and of the stages before it."""
    manifest = read_manifest(run.data)
    if TRAINED_FILE not in manifest["sizes"]:
        return _from_tokens(run)
    files = (CheckedFile.listed_in(manifest, run.data / name) for name in (TRAINED_FILE, HELD_OUT_FILE))
    return KnownRows(*(np.concatenate(list(CheckedArray(file, "<u8").parts())) for file in files))


def rows_known_to_model(files: ModelFiles) -> tuple[KnownRows, list[Finding]]:
    """The rows of the stages that made a model, with a note if it is ftlaunch's and they are not known here."""
    folder = Path(files.adapter or files.folder)
    result = read_result(folder)
    known = result and result.weights and KnownRows.read(_cache_entry(result))
    if known:
        return known, []
    run = RunFolder(folder.parent)
    if run.exists() and re.fullmatch(r"model(-step-[\d-]+)?", folder.name):
        with suppress(Refusal):  # Its data may be damaged.
            return rows_known_to_run(run), []
    if not result:
        return KnownRows(), []
    message = f"it is not known here which rows {folder.name} was trained on, so held-out rows may be among them"
    return KnownRows(), [note("held_out_seen", message, "if its run is at hand, name that run's model/ instead")]


def remember_rows(run: RunFolder, result: Result) -> None:
    """Notes a result's rows under its weights' checksum, by which a copy or an export finds them on this machine."""
    with suppress(OSError), atomic_directory(_cache_entry(result)) as staging:
        if (run.data / TRAINED_FILE).exists():  # They may be too many for a worker's memory.
            for name in (TRAINED_FILE, HELD_OUT_FILE):
                link_or_copy(run.data / name, staging / name)
        else:
            _from_tokens(run).write(staging)


def _cache_entry(result: Result) -> Path:
    return cache_root() / "rows" / result.weights


def _from_tokens(run: RunFolder) -> KnownRows:
    """Recovers the keys of a run that stored none, by taking the templates' own text out of its prompts."""
    from transformers import AutoTokenizer  # It imports torch.

    config = run.settings()
    tokenizer = AutoTokenizer.from_pretrained(run.tokenizer, trust_remote_code=config.model.trust_remote_code)
    fixed = _fixed_text(tokenizer, run.data, config)
    is_text = read_manifest(run.data)["prompts"]["is_text"]
    is_all_prompt = is_text or run.record().shape.encoder_decoder

    def keys(examples: Examples) -> Keys:
        found = []
        for number in range(len(examples)):
            example = examples[number]
            ids = example.input_ids
            if not is_all_prompt and example.labels[-1] != IGNORE_INDEX:
                ids = ids[: len(ids) - example.labels[::-1].index(IGNORE_INDEX)]
            text = tokenizer.decode(ids, skip_special_tokens=is_text, clean_up_tokenization_spaces=False)
            found.append(text_key(text if is_text else fixed.sub(" ", text)))
        return np.unique(np.array(found, np.uint64))

    return KnownRows(keys(Examples(run.data, "train")), keys(Examples(run.data, "eval")))


def _fixed_text(tokenizer: Any, data: Path, config: Config) -> re.Pattern[str]:
    """Matches whatever the chat template, the prompt's template and a fixed system message put around rows' text."""
    pieces = set((read_manifest(data)["prompts"]["template"] or {}).get("texts", []))
    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
        with suppress(Refusal):  # The template has no such turns.
            ids = encode_prompt(tokenizer, data, config, [{"role": role, "content": MARK} for role in roles])
            pieces.update(tokenizer.decode(ids, clean_up_tokenization_spaces=False).split(MARK))
    longest_first = sorted(filter(str.strip, pieces), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "$^")
