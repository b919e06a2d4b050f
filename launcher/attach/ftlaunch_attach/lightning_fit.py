"""Watches, saves and resumes one `fit` of Lightning.

Lightning's own resume repeats an epoch's first batches and keeps no random state. So a checkpoint is taken just before
a batch is fetched, and a restart begins that epoch afresh, loads its batches up to there, and only then goes on.
"""

from __future__ import annotations

import copy
import inspect
import math
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch

from .attributes import Attributes
from .lightning_metrics import epoch_sums, restore_epoch_sums
from .patching import wrap
from .pickles import only_weights
from .randomness import Randomness, State
from .ranks import gradient_norm
from .training import Training

FILE = "lightning.ckpt"
OPENED = "_ftlaunch_opened"
"""On a data fetcher: the random state at which it last began an epoch."""


def randomness_of(fetcher: Any) -> Randomness:
    return Randomness(**{f"loader{index}": each for index, each in enumerate(fetcher.combined_loader.flattened)})


class Fit:
    def __init__(self, training: Training, trainer: Any) -> None:
        self._training = training
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._saved = training.read_extras()
        self._at_first_fetch: State = {}
        self._at_last_fetch: State = {}
        self._losses: list[Any] = []
        self._tokens = 0
        own = [each for each in trainer.callbacks if not type(each).__module__.startswith(_library_of(trainer))]
        self._attributes = Attributes(own, trainer=trainer.lightning_module, model=trainer.lightning_module)

    def run(self, stack: ExitStack, run_loop: Callable[[], None]) -> None:
        trainer = self._trainer
        loop = self._loop
        total = trainer.estimated_stepping_batches
        step = self._saved["step"] if self._saved else self._step
        self._training.begin(step, total if 0 < total < math.inf else None)
        if self._saved:
            self._load()
        if self._training.is_finished:
            loop.on_run_start()
            self._restore_the_rest()
            with self._training.ending(trainer.lightning_module):
                loop.on_run_end()
            return
        wrap(stack, loop.epoch_loop, "advance", self._advance)
        wrap(stack, loop.epoch_loop.val_loop, "_evaluation_step", self._evaluation_step)
        wrap(stack, loop.epoch_loop.val_loop, "run", self._evaluate)
        wrap(stack, loop, "on_run_end", self._end)
        wrap(stack, trainer.strategy, "training_step", self._training_step)
        wrap(stack, trainer.precision_plugin, "_after_closure", self._before_update)
        run_loop()

    @property
    def _step(self) -> int:
        """Unlike `global_step`, it counts a batch once, however many optimizers there are."""
        return int(self._loop.epoch_loop._batches_that_stepped)

    @property
    def _randomness(self) -> Randomness:
        return randomness_of(self._loop._data_fetcher)

    def _advance(self, original: Callable[..., Any], fetcher: Any) -> None:
        """Runs one batch. The moment before it is the only one at which a checkpoint is taken."""
        if self._saved:
            self._catch_up(fetcher)
        batch = self._loop.epoch_loop.batch_progress.current.ready
        if batch % self._trainer.accumulate_grad_batches == 0:
            self._training.save_or_stop_if_due(self._step, self._write)
            self._training.begin_step(self._step + 1)
        if not batch:
            self._at_first_fetch = self._randomness.capture()
        if fetcher.length is None:  # A stream is read one batch ahead.
            self._at_last_fetch = self._randomness.capture()
        original(fetcher)
        if not self._loop.epoch_loop._should_accumulate():
            self._end_step()

    def _training_step(self, original: Callable[..., Any], batch: Any, *more: Any, **options: Any) -> Any:
        self._training.link.beat()
        if isinstance(batch, Mapping) and torch.is_tensor(batch.get("input_ids")):
            self._tokens += batch["input_ids"].numel()
        output = original(batch, *more, **options)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if torch.is_tensor(loss):
            self._losses.append(loss.detach().float().mean())
        return output

    def _before_update(self, original: Callable[..., Any], model: Any, *more: Any, **options: Any) -> Any:
        result = original(model, *more, **options)  # The script's own hooks may mend the gradients.
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        self._training.check_gradient(float(gradient_norm(model) or 0), scaler)
        return result

    def _end_step(self) -> None:
        loss = float(torch.stack(self._losses).mean()) if self._losses else math.nan
        optimizers = self._trainer.optimizers
        lr = float(optimizers[0].param_groups[0]["lr"]) if optimizers else math.nan
        self._training.end_step(self._step + 1, loss=loss, grad_norm=None, lr=lr, tokens=self._tokens)
        self._losses = []
        self._tokens = 0

    def _evaluation_step(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._training.link.beat()
        return original(*arguments, **options)

    def _evaluate(self, original: Callable[..., Any]) -> Any:
        result = original()
        metrics = self._trainer.callback_metrics
        for name in metrics.keys() & {"val_loss", "val/loss", "valid_loss", "eval_loss"}:
            self._training.send("eval", step=self._training.link.step, loss=float(metrics[name]))
        return result

    def _end(self, original: Callable[..., Any]) -> None:
        self._training.save(self._step, self._write, is_finished=True)
        with self._training.ending(self._trainer.lightning_module):
            original()

    def _write(self, folder: Path) -> Path:
        trainer = self._trainer
        contents = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        # The script makes its hyperparameters itself, and they may be any objects.
        contents = {name: value for name, value in contents.items() if not re.search("hyper_param|hparams", name)}
        trainer.strategy.save_checkpoint(contents, folder / FILE)
        device = self._training.ranks.device
        extras = {
            "step": self._step,
            "loops": self._loop.state_dict(),
            "metrics": dict(trainer.callback_metrics),
            "epoch_sums": epoch_sums(self._loop.epoch_loop._results),
            "attributes": self._attributes.changed(),
            "random": self._randomness.capture(),
            "random_at_epoch_start": getattr(self._loop._data_fetcher, OPENED),
            "random_at_first_fetch": self._at_first_fetch,
            "random_at_last_fetch": self._at_last_fetch,
            "random_of_device": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }
        extras["loops"]["state_dict"] = {}  # A stateful loader's own position is reached by loading its batches.
        self._training.write_extras(folder, extras)
        return folder

    def _load(self) -> None:
        """Loads the checkpoint, and puts the loop at the start of that epoch."""
        assert self._training.checkpoint
        connector = self._trainer._checkpoint_connector
        own_checkpoint = connector._ckpt_path
        with only_weights() if self._training.link.orders["loads_only_weights"] else nullcontext():
            connector.resume_start(self._training.checkpoint / FILE, **_any_objects(connector))
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()
        connector.resume_end()
        connector._ckpt_path = own_checkpoint
        self._load_counters()
        epochs = self._loop.epoch_progress
        for counts in (epochs.total, epochs.current):
            counts.ready = counts.started = counts.completed

    def _load_counters(self) -> None:
        self._loop.load_state_dict(copy.deepcopy(self._saved["loops"]))
        _forget_restart(self._loop)

    def _catch_up(self, fetcher: Any) -> None:
        """Opens the epoch as it was opened before, and loads the batches that have been learned from."""
        saved = self._saved
        self._load_counters()
        self._randomness.restore(saved["random_at_epoch_start"])
        iter(fetcher)
        count = self._loop.epoch_loop.batch_progress.current.ready
        self._at_first_fetch = saved["random_at_first_fetch"]
        for index in range(count):
            if index == 0:
                self._randomness.restore(self._at_first_fetch)
            if index == count - 1 and fetcher.length is None:
                self._randomness.restore(saved["random_at_last_fetch"])
            self._training.link.beat()
            next(fetcher)
        restore_epoch_sums(self._loop.epoch_loop._results, saved["epoch_sums"], self._trainer.strategy)
        self._restore_the_rest()

    def _restore_the_rest(self) -> None:
        saved = self._saved
        self._saved = {}
        self._trainer.callback_metrics.update(saved["metrics"])
        self._attributes.restore(saved["attributes"])
        self._randomness.restore(saved["random"])
        if saved["random_of_device"] is not None and self._training.ranks.device.type == "cuda":
            torch.cuda.set_rng_state(saved["random_of_device"], self._training.ranks.device)


def _library_of(trainer: Any) -> str:
    return f"{type(trainer.fit_loop).__module__.partition('.')[0]}."


def _any_objects(connector: Any) -> dict[str, bool]:
    """A checkpoint that was written here may hold whatever the script's hooks have put in. 2.5 loads that unasked."""
    return {"weights_only": False} if "weights_only" in inspect.signature(connector.resume_start).parameters else {}


def _forget_restart(loop: Any) -> None:
    """Keeps Lightning from correcting its counters and skipping hooks, as it does after its own resume."""
    loop.on_iteration_done()
    for inner in vars(loop).values():
        if hasattr(type(inner), "on_iteration_done"):
            _forget_restart(inner)
