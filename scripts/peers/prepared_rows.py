"""`prepared_rows.py TOOL OUT.json JOB.yaml ...` writes the examples that the tool's own code makes for each job.

It runs in the tool's environment. An example is a list of sequences, and a sequence a list of [token, is learned].
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import yaml

ON_CPU = {"use_cpu": True, "bf16": False, "report_to": "none"}
Splits = dict[str, Any]


def of_axolotl(file: Path) -> Splits:
    from axolotl.cli.config import load_cfg
    from axolotl.common.datasets import load_datasets, load_preference_datasets
    from axolotl.train import setup_model_and_trainer

    more = {"plugins": ["axolotl_on_cpu.OnCpu"], "bf16": False, "dataset_num_proc": 1, "attn_implementation": "sdpa"}
    config = load_cfg(str(_with_keys(file, more | {"dataset_prepared_path": f"prepared/{file.stem}"})))
    if config.rl:
        trainer = setup_model_and_trainer(config, load_preference_datasets(cfg=config))[0]
        return {"train": _collated(trainer)}
    data = load_datasets(cfg=config)
    return {"train": data.train_dataset, "eval": data.eval_dataset}


def of_llama_factory(file: Path) -> Splits:
    from llamafactory.data import TEMPLATES, get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer

    model, data, training, tuning, _ = get_train_args(yaml.safe_load(file.read_text()) | ON_CPU)
    loaded = load_tokenizer(model)
    unchanged = dict(vars(TEMPLATES[data.template])) if data.template else {}
    template = get_template_and_fix_tokenizer(loaded["tokenizer"], data)
    found = get_dataset(template, model, data, training, "rm" if tuning.stage == "dpo" else tuning.stage, **loaded)
    vars(template).update(unchanged)  # The job has changed it for the whole process.
    return {"train": found["train_dataset"], "eval": found.get("eval_dataset")}


class _Prepared(Exception):
    """Carries a trainer out of its script, in place of training."""


def _stop(trainer: Any, *_: Any, **__: Any) -> None:
    raise _Prepared(trainer)


def of_trl(file: Path) -> Splits:
    from accelerate import PartialState
    from transformers import Trainer

    PartialState(cpu=True)
    Trainer.train = _stop
    is_dpo = "beta" in yaml.safe_load(file.read_text())
    script = importlib.import_module("trl.scripts.dpo" if is_dpo else "trl.scripts.sft")
    try:
        script.main(*script.make_parser().parse_args_and_config(["--config", str(_with_keys(file, ON_CPU))]))
    except _Prepared as prepared:
        trainer = prepared.args[0]
    return {"train": _collated(trainer) if is_dpo else trainer.train_dataset}


def _with_keys(file: Path, more: dict[str, Any]) -> Path:
    changed = file.with_suffix(".peer.yaml")
    changed.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | more))
    return changed


def _collated(trainer: Any) -> list[dict[str, Any]]:
    """Returns the pairs of trl's DPO trainer as its collator makes them, which is where they are cut."""
    rows = []
    for row in trainer.train_dataset:
        batch = trainer.data_collator([row])
        labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)
        pair: dict[str, list[int]] = {}
        for place, side in enumerate(("chosen_", "rejected_")):
            pair |= {f"{side}input_ids": batch["input_ids"][place].tolist(), f"{side}labels": labels[place].tolist()}
        rows.append(pair)
    return rows


def _example(row: dict[str, Any]) -> list[list[tuple[int, bool]]]:
    sequences = []
    for side in ("chosen_", "rejected_") if "chosen_input_ids" in row else ("",):
        ids = row[f"{side}input_ids"]
        labels = row.get(f"{side}labels", ids)
        sequences.append([(token, label >= 0) for token, label in zip(ids, labels, strict=True)])
    return sequences


if __name__ == "__main__":
    tool, out, *jobs = sys.argv[1:]
    prepare = {"axolotl": of_axolotl, "llama-factory": of_llama_factory, "trl": of_trl}[tool]
    results = [{split: list(map(_example, rows)) for split, rows in prepare(Path(job)).items() if rows} for job in jobs]
    Path(out).write_text(json.dumps(results))
