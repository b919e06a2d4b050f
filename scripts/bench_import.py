"""`ftlaunch import` against the peers themselves.

For one job of each, it compares the imported run's tokens, labels and first loss with the peer's. With a folder of
configs, it counts those that import instead, and lists what stops the others.
"""

import argparse
import csv
import json
import os
import subprocess
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from measuring import FTLAUNCH, ROOT, events, measure
from peers.environments import python_of
from peers.jobs import HERE, NO_TELEMETRY

from ftlaunch.config.importing import import_config
from ftlaunch.data.store import Examples

MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
BOTH = {"max_steps": 1, "learning_rate": 1e-4, "gradient_accumulation_steps": 1, "output_dir": "theirs"}
AXOLOTL = BOTH | {
    "base_model": MODEL,
    "datasets": [{"path": "rows.jsonl", "ds_type": "json", "type": "chat_template"}],
    "adapter": "lora",
    "lora_r": 8,
    "lora_alpha": 16,
    "lora_target_linear": True,
    "micro_batch_size": ROWS,
    "bf16": False,
    "dataset_num_proc": 1,
    "attn_implementation": "sdpa",
}
LLAMA_FACTORY = BOTH | {
    "model_name_or_path": MODEL,
    "stage": "sft",
    "do_train": True,
    "dataset": "rows",
    "dataset_dir": ".",
    "per_device_train_batch_size": ROWS,
    "use_cpu": True,
    "report_to": "none",
}
ON_CPU = dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False) | {
    "plugins": ["axolotl_on_cpu.OnCpu"]
}
JOBS: dict[str, tuple[str, list[str], dict[str, Any], dict[str, Any]]] = {
    "axolotl, `chat_template`": ("axolotl", ["axolotl.cli.train"], AXOLOTL, ON_CPU),
    **{
        f"LLaMA-Factory, `{name}`": (
            "llamafactory",
            ["llamafactory.cli", "train"],
            LLAMA_FACTORY | {"template": name},
            {},
        )
        for name in ("vicuna", "smollm2")
    },
}


def write_rows(banking77: Path, folder: Path) -> None:
    with banking77.open(newline="") as file:
        rows = list(islice(csv.DictReader(file), 0, 1000 * ROWS, 1000))
    chats = (
        [{"role": "user", "content": row["text"]}, {"role": "assistant", "content": row["category"]}] for row in rows
    )
    (folder / "rows.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"file_name": "rows.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    (folder / "dataset_info.json").write_text(json.dumps({"rows": entry}))


def learned(ids: list[int], labels: list[int]) -> tuple[tuple[int, int], ...]:
    """Up to the last label: what follows it changes nothing."""
    end = max(place for place, label in enumerate(labels) if label >= 0) + 1
    return tuple(zip(ids[:end], labels[:end], strict=True))


def compare(name: str, folder: Path) -> str:
    peer, program, config, only_for_the_peer = JOBS[name]
    (folder / "job.yaml").write_text(json.dumps(config))
    (folder / "peer.yaml").write_text(json.dumps(config | only_for_the_peer))
    subprocess.run([*FTLAUNCH, "import", "job.yaml", "-o", "ours.yaml"], cwd=folder, check=True, capture_output=True)
    measure([*FTLAUNCH, "ours.yaml", "run.dir=ours", "train.precision=fp32"], folder / "log", cwd=folder)
    command = [python_of(peer), str(HERE / "first_batch.py"), "batch.json", *program, "peer.yaml"]
    measure(command, folder / "log", cwd=folder, env=os.environ | NO_TELEMETRY)
    batch, examples = json.loads((folder / "batch.json").read_text()), Examples(folder / "ours/data", "train")
    theirs = set(map(learned, batch["input_ids"], batch["labels"]))
    same = sum(learned(examples[row].input_ids, examples[row].labels) in theirs for row in range(len(examples)))
    return f"| {name} | {same} of {ROWS} | {batch['loss']:.5f} | {events(folder / 'ours', 'step')[0]['loss']:.5f} |"


def count(folder: Path) -> None:
    results = {file: import_config(file) for file in sorted(folder.rglob("*.y*ml"))}
    print(f"{sum(not each.unsupported for each in results.values())} of {len(results)} import. What stops the others:")
    for key, files in Counter(each.unsupported[0] for each in results.values() if each.unsupported).most_common():
        print(f"  {key}: {files}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="?", type=Path, help="a folder of the peers' configs")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data", help="holds banking77/")
    options = parser.parse_args()
    if options.configs:
        count(options.configs)
    else:
        print("| Job | Rows with the same tokens and labels | The peer's first loss | Ours |\n|---|---|---|---|")
        for job in JOBS:
            with tempfile.TemporaryDirectory() as scratch:
                write_rows(options.data / "banking77/train.csv", Path(scratch))
                print(compare(job, Path(scratch)), flush=True)
