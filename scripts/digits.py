"""`digits.py FOLDER`: the UCI handwritten digits (Alpaydin and Kaynak 1998) as PNG files, with `digits.csv`.

They come with scikit-learn, which must be installed.
"""

import csv
import sys
from importlib import import_module
from pathlib import Path

from PIL import Image

WHITE, MOST_INK = 255, 16


def main(folder: Path) -> None:
    digits = import_module("sklearn.datasets").load_digits()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "digits.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "digit"])
        for number, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
            Image.fromarray((WHITE - ink * WHITE / MOST_INK).astype("uint8")).save(folder / f"{number}.png")
            table.writerow([f"{number}.png", digit])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
