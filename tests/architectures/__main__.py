"""Trains a tiny model of every causal and sequence-to-sequence type in transformers: `make test-architectures`."""

import argparse
import gc
import logging
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

from ftlaunch.findings import Refusal
from ftlaunch.inference.models import quiet_libraries
from tests.architectures.shrinking import model_types, save_tiny_model
from tests.architectures.trial import Mismatch, try_model

OUTCOMES = ("trains", "refused", "wrong", "crashed", "not built")
LEAST_SHARE = 0.9


def outcome_of(family: str, model_type: str, overrides: list[str]) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["FTLAUNCH_CACHE"] = str(folder / "cache")
        try:
            save_tiny_model(folder / "model", family, model_type)
        except Exception as problem:
            return "not built", f"{type(problem).__name__}: {' '.join(str(problem).split())[:200]}"
        try:
            try_model(folder / "model", folder, overrides)
        except Refusal as refusal:
            has_trained = any((folder / "run").glob("checkpoints/step-*"))
            return "crashed" if has_trained else "refused", str(refusal)
        except Mismatch as mismatch:
            return "wrong", str(mismatch)
        except Exception:
            return "crashed", traceback.format_exc(limit=-4)
    return "trains", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="TYPE | KEY=VALUE", help="only these types; settings for each run")
    words = parser.parse_args().words
    overrides, names = [word for word in words if "=" in word], {word for word in words if "=" not in word}
    if unknown := names - {name for _, name in model_types()}:
        parser.error(f"transformers has no causal or sequence-to-sequence type {min(unknown)}")
    quiet_libraries()
    logging.disable()
    gc.freeze()  # The libraries' million objects would be searched for garbage again and again.
    began, counts = time.monotonic(), Counter()
    for family, model_type in model_types():
        if model_type in names or not names:
            start = time.monotonic()
            outcome, reason = outcome_of(family, model_type, overrides)
            counts[outcome] += 1
            print(
                f"{outcome:<10}{family:<8}{model_type:<26}{time.monotonic() - start:4.1f} s  {reason}".rstrip(),
                flush=True,
            )
    share = counts["trains"] / counts.total()
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    print(f"{share:.1%} of all {counts.total()} train; {time.monotonic() - began:.0f} s")
    return int(bool(counts["wrong"] or counts["crashed"] or (share < LEAST_SHARE and not names)))


if __name__ == "__main__":
    sys.exit(main())
