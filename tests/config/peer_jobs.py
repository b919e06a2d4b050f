"""The jobs in tests/cases/peers, and the examples that ftlaunch makes of each once it is imported."""

import json
from itertools import groupby
from pathlib import Path

import yaml

from ftlaunch.config.compose import load_config, to_yaml
from ftlaunch.config.importing import import_config
from ftlaunch.data.raw_text import prepare_tokenizer_and_data
from ftlaunch.data.store import IGNORE_INDEX, SPLITS, Examples
from ftlaunch.model.shape import ModelShape

FOLDER = Path(__file__).parents[1] / "cases" / "peers"
JOBS = {
    tool: {name: jobs["common"] | job for name, job in jobs.items() if name != "common"}
    for tool, jobs in yaml.safe_load((FOLDER / "jobs.yaml").read_text(encoding="utf-8")).items()
}


def as_line(sequences):
    """Writes an example's sequences of (token, is learned), with what is learned in brackets.

    Nothing predicts a first token, and what follows the last label changes nothing, so neither is compared.
    """
    lines = []
    for (first, _), *rest in sequences:
        runs = groupby([(first, False), *rest], lambda pair: pair[1])
        texts = [
            ("[{}]" if learned else "{}").format(" ".join(str(token) for token, _ in run)) for learned, run in runs
        ]
        lines.append(" ".join(texts).rpartition("]")[0] + "]")
    return " | ".join(lines)


def teaching(splits):
    """Leaves out the lines without any label. axolotl keeps such rows when it cuts, and they change no weight."""
    return {split: [line for line in lines if "[" in line] for split, lines in splits.items()}


def imported_config(job, scratch):
    """Imports a job, and reads the result as a launch does. The working directory must be a copy of `FOLDER`."""
    (scratch / "theirs.yaml").write_text(yaml.safe_dump(job))
    imported = import_config(scratch / "theirs.yaml")
    assert imported.unsupported == [], imported.findings
    (scratch / "ours.yaml").write_text(to_yaml(imported.tree), encoding="utf-8")
    return load_config(config_name=str(scratch / "ours.yaml"))


def prepared(config):
    """Returns the tokenizer that the run would keep, and its data's summary."""
    rows = json.loads(Path(config.model.name, "config.json").read_text())["vocab_size"]
    shape = ModelShape(model_type="llama", vocab_size=rows, max_positions=2048)
    tokenizer, _, summary, _ = prepare_tokenizer_and_data(config, config.model.name, shape)
    return tokenizer, summary


def our_examples(config):
    """Returns the sorted lines of each split that has any."""
    folder = prepared(config)[1].folder
    lines = {}
    for split in SPLITS:
        examples = Examples(folder, split)
        lines[split] = sorted(as_line(_sequences(examples[row])) for row in range(len(examples)))
    return {split: each for split, each in lines.items() if each}


def _sequences(example):
    sides = [(example.input_ids, example.labels), (example.rejected_ids, example.rejected_labels)]
    return [
        [(token, label != IGNORE_INDEX) for token, label in zip(ids, labels, strict=True)]
        for ids, labels in sides
        if ids
    ]
