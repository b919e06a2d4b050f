"""`first_batch.py FILE MODULE ...` runs a peer until its first loss, and writes that with the batch to `FILE`."""

import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from transformers import Trainer


def write_and_exit(trainer: Any, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> None:
    batch = {name: inputs[name].tolist() for name in ("input_ids", "labels")}
    loss = trainer.compute_loss(model.float(), trainer._prepare_inputs(inputs))
    FILE.write_text(json.dumps(batch | {"loss": loss.item()}))
    os._exit(0)


if __name__ == "__main__":
    FILE = Path(sys.argv[1])
    Trainer.training_step = write_and_exit
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")
