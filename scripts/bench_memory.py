"""Holds the planner's memory estimate against the peak of real runs, and GRPO's memory against its own past.

python scripts/bench_memory.py [NUMBER ...]   the worker's peak resident memory on this CPU
python scripts/bench_memory.py --grpo         memory after 20 and after 200 steps
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from measuring import FTLAUNCH, events, measure

WORDS = "red blue green house river stone small large walk run see hear north south day night".split()  # noqa: SIM905
GPT2 = "model.name=distilgpt2"
T5 = "model.name=google/flan-t5-small"
# Words in the prompt and in the answer, the batch, and the other settings. The default model is SmolLM2-135M-Instruct.
CASES = [
    (20, 20, 4, []),
    (100, 100, 2, []),
    (500, 400, 1, []),
    (500, 400, 1, ["train.gradient_checkpointing=true"]),
    (100, 100, 1, ["recipe=sft_full"]),
    (100, 100, 1, ["recipe=sft_qlora"]),
    (50, 80, 1, ["recipe=dpo"]),
    (40, 1, 4, ["recipe=grpo", "grpo.rewards=[length]", "grpo.num_generations=2", "grpo.max_completion_length=24"]),
    (400, 400, 1, [GPT2]),
    (60, 60, 2, [GPT2, "recipe=sft_full"]),
    (400, 60, 1, [T5]),
    (200, 200, 1, [GPT2, "train.gradient_checkpointing=true"]),
    (40, 40, 2, ["recipe=sft_qlora", "model.quantization=8bit"]),
]
# Only the last step is saved, which takes no copy. The estimate leaves that copy out.
COMMON = ["hardware.device=cpu", "hardware.threads=1", "data.eval_size=0", "checkpoint.every_steps=1000"]


def write_rows(path: Path, prompt_words: int, answer_words: int) -> Path:
    dice = random.Random(0)
    sizes = {"prompt": prompt_words, "chosen": answer_words, "rejected": answer_words}
    rows = ({name: " ".join(dice.choices(WORDS, k=size)) for name, size in sizes.items()} for _ in range(32))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def real_runs(folder: Path, numbers: list[int]) -> None:
    print("| Settings | Longest example | Batch | Estimate, GiB | Measured, GiB | Error |\n" + "|---" * 6 + "|")
    for number in numbers or range(len(CASES)):
        prompt_words, answer_words, batch, settings = CASES[number]
        run = folder / f"run-{number}"
        data = write_rows(folder / "rows.jsonl", prompt_words, answer_words)
        words = [*COMMON, *settings, f"data.path={data}", f"train.batch_size={batch}", "train.max_steps=3"]
        peak = measure([*FTLAUNCH, *words, f"run.dir={run}"], folder / "log").process_gib
        estimate = json.loads((run / "plan.json").read_text())["memory"]["estimate_gib"]
        longest = json.loads((run / "run.json").read_text())["data"]["longest"]
        name = " ".join(settings[:2]) or "defaults"
        print(
            f"| `{name}` | {longest} | {batch} | {estimate:.2f} | {peak:.2f} | {estimate / peak - 1:+.0%} |", flush=True
        )


def grpo_over_time(folder: Path) -> None:
    settings = ["recipe=grpo", "grpo.rewards=[length]", "grpo.target_length=20", "grpo.num_generations=2"]
    settings += ["train.batch_size=2", "grpo.max_completion_length=6", "train.max_steps=200", "data.system=Answer."]
    data = write_rows(folder / "rows.jsonl", 4, 1)
    measure([*FTLAUNCH, *COMMON, *settings, f"data.path={data}", f"run.dir={folder / 'run'}"], folder / "log")
    early, late = (events(folder / "run", "step")[step - 1]["memory_gib"] for step in (20, 200))
    print(f"GRPO holds {early:.3f} GiB after 20 steps and {late:.3f} GiB after 200: {late / early - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("numbers", nargs="*", type=int)
    parser.add_argument("--grpo", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.grpo:
            grpo_over_time(Path(scratch))
        else:
            real_runs(Path(scratch), arguments.numbers)
