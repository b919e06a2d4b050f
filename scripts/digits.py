"""The UCI handwritten digits (Alpaydin and Kaynak 1998), as a task with images.

python scripts/digits.py write FOLDER   PNG files and `digits.csv`, from scikit-learn, which must be installed
python scripts/digits.py score RUN      how often the first digit in an answer is right, before and after
"""

import csv
import re
import sys
from importlib import import_module
from pathlib import Path

from PIL import Image

from ftlaunch.data.store import Examples
from ftlaunch.generation.generator import Request, Sampling
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run.folder import RunFolder

WHITE = 255
MOST_INK = 16


def write(folder: Path) -> None:
    digits = import_module("sklearn.datasets").load_digits()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "digits.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "digit"])
        for number, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
            Image.fromarray((WHITE - ink * WHITE / MOST_INK).astype("uint8")).save(folder / f"{number}.png")
            table.writerow([f"{number}.png", digit])


def score(folder: Path) -> None:
    """Unlike `eval`'s exact match, this forgives the original model a full stop or a word around its digit."""
    run = RunFolder(folder)
    trained = TrainedRun.open(run, run.config())
    examples = Examples(run.data, "eval")
    for side in ("original", "tuned"):
        model = trained.load(side)
        right = 0
        for row in map(examples.row, range(len(examples))):
            (answer,) = trained.generator("tuned", model).generate(
                [Request(row.prompt_ids)], Sampling(max_new_tokens=8)
            )
            text = trained.to_text(answer.tokens).strip()
            right += re.findall(r"\d", text)[:1] == [row.reference]
        print(f"{side}: {right} of {len(examples)}", flush=True)


if __name__ == "__main__":
    {"write": write, "score": score}[sys.argv[1]](Path(sys.argv[2]))
