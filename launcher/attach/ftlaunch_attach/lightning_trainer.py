"""Wraps the loop of Lightning's `fit`, and describes it to the supervisor."""

from __future__ import annotations

import functools
import hashlib
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from .lightning_fit import OPENED, Fit, randomness_of
from .link import Link
from .ranks import Ranks
from .rows import scan
from .training import Description, Training
from .weights import watch_draws, weight_digests

OLDEST = (2, 5)


def attach(module: Any) -> None:
    version = sys.modules[module.__name__.partition(".")[0]].__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST:
        Link().send("note", message=f"Lightning {version} is older than 2.5, so its fit is not saved or resumed")
        return
    watch_draws()
    run = module._FitLoop.run
    open_epoch = module._DataFetcher.__iter__

    @functools.wraps(open_epoch)
    def noting_the_random_state(fetcher: Any) -> Any:
        """The first epoch may be opened long before the loop runs, by `estimated_stepping_batches`."""
        setattr(fetcher, OPENED, randomness_of(fetcher).capture())
        return open_epoch(fetcher)

    @functools.wraps(run)
    def supervised_run(loop: Any) -> None:
        trainer = loop.trainer
        loop.setup_data()
        if loop.skip or trainer.fast_dev_run or _is_tuning():
            run(loop)
            return
        ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        training = Training(ranks, functools.partial(_describe, trainer))
        with training.running(), ExitStack() as stack:
            Fit(training, trainer).run(stack, functools.partial(run, loop))

    module._DataFetcher.__iter__ = noting_the_random_state
    module._FitLoop.run = supervised_run


def _is_tuning() -> bool:
    """Returns whether Lightning's finder of a rate or a batch size runs the loop. It undoes its trials afterwards."""
    return any(".tuner." in frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))


def _describe(trainer: Any) -> Description:
    model = trainer.lightning_module
    shapes = [(name, tuple(weight.shape)) for name, weight in model.named_parameters()]
    identity = {
        "the kind of trainer": "Lightning",
        "the model/shapes": hashlib.sha256(str(shapes).encode()).hexdigest()[:16],
    }
    if not trainer.ckpt_path:  # Otherwise the script has loaded a checkpoint of its own.
        identity |= weight_digests(model, trainer.world_size)
    identity["the number of processes"] = str(trainer.world_size)
    identity["accumulate_grad_batches"] = str(trainer.accumulate_grad_batches)
    identity["gradient_clip_val"] = str(trainer.gradient_clip_val)
    for index, optimizer in enumerate(trainer.optimizers):
        prefix = type(optimizer).__name__ + (str(index + 1) if index else "")
        identity[f"the kind of optimizer/{index}"] = prefix
        identity |= {f"{prefix}'s {name}": str(value) for name, value in optimizer.defaults.items()}
    notes = []
    for index, loader in enumerate(trainer.fit_loop._combined_loader.flattened):
        rows = scan(getattr(loader, "dataset", loader), None)
        identity |= rows.identity(f"the data/{index}")
        identity[f"batch_size/{index}"] = str(getattr(loader, "batch_size", None))
        notes += rows.notes()
    if trainer.strategy.root_device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
        notes.append("a restart may not end with the very same weights, unless the Trainer has deterministic=True")
    return Description(identity, str(Path(trainer.default_root_dir).absolute()), notes=notes)
