"""`train.lr=auto` beside a grid of seven rates, on three jobs. Finished runs in --folder are not repeated."""

import argparse
import csv
import json
import random
import subprocess
from pathlib import Path

from measuring import FTLAUNCH, events

JOBS = {
    "lora": (["recipe=sft_lora", "data.response=category"], 1e-3),
    "full": (["recipe=sft_full", "data.response=category"], 2e-4),
    "dpo": (["recipe=dpo", "data.response=category", "data.rejected=other", "train.batch_size=4"], 4e-4),
}
"""Each job's settings, and the middle of its grid."""
COMMON = ["data.prompt=text", "data.system=Classify.", "data.eval_size=96", "hardware.threads=1"]


def write_rows(data: Path, file: Path) -> None:
    """Writes banking77's rows, each with another row's label as a rejected answer."""
    with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as source:
        rows = list(csv.DictReader(source))
    labels = sorted({row["category"] for row in rows})
    dice = random.Random(0)
    others = (dice.choice([label for label in labels if label != row["category"]]) for row in rows)
    file.write_text("".join(json.dumps(row | {"other": other}) + "\n" for row, other in zip(rows, others, strict=True)))


def held_out_loss(run: Path, words: list[str]) -> float:
    """Trains, and returns infinity for a run that diverges. Only the events and the search are kept."""
    if not events(run, "end"):
        subprocess.run([*FTLAUNCH, *words, f"run.dir={run}"], capture_output=True)
        subprocess.run([*FTLAUNCH, "clean", run], capture_output=True)
    has_finished = events(run, "end")[-1]["status"] == "finished"
    return float(events(run, "eval")[-1]["loss"]) if has_finished else float("inf")


def search_share(run: Path) -> float:
    """Returns the search's time, as a share of the training that followed it."""
    attempts = events(run, "attempt")
    return float((attempts[-1]["time"] - attempts[0]["time"]) / (events(run, "end")[-1]["time"] - attempts[-1]["time"]))


def main(options: argparse.Namespace) -> None:
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = options.folder / "rows.jsonl"
    write_rows(options.data, rows)
    for name in options.jobs:
        own, middle = JOBS[name]
        words = [*own, *COMMON, f"data.path={rows}", f"train.max_steps={options.steps}"]
        auto = options.folder / f"{name}-auto"
        found = held_out_loss(auto, [*words, "train.lr=auto"])
        chosen = json.loads((auto / "lr_search.json").read_text())["chosen"]
        print(f"{name}: auto chose {chosen:g} and ends at {found:.4f}, for {search_share(auto):.0%} more", flush=True)
        grid = {}
        for rate in (middle * 2**power for power in range(-3, 4)):
            grid[rate] = held_out_loss(options.folder / f"{name}-{rate:g}", [*words, f"train.lr={rate}"])
            print(f"  {rate:g}: {grid[rate]:.4f}", flush=True)
        print(f"  auto is {found / min(grid.values()) - 1:+.1%} from the best", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with banking77/train.csv")
    parser.add_argument("--folder", type=Path, default=Path("build/lr-search"))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, default=56)
    main(parser.parse_args())
