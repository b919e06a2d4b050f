"""Makes a resumed Trainer go on exactly as the first would have. Its own checkpoint is not enough for that."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback

from . import saving, shards
from .attributes import Attributes
from .patching import nothing, override, wrap
from .pickles import only_weights
from .randomness import Randomness, State, has_changed_numbers
from .rows import has_length
from .streams import Stream
from .training import Training

LOSS_TOTALS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
"""What the logged losses and the result's mean are made from."""
LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")


class Resuming:
    """Writes checkpoints and, for a training that has one, reads it back."""

    def __init__(self, training: Training, trainer: Any) -> None:
        self._training = training
        self._trainer = trainer
        self._checkpoint = training.checkpoint
        self._saved = training.read_extras()
        self._is_resuming = bool(self._saved)
        self._loads_skipped_batches = training.loader_draws or has_changed_numbers(self._saved.get("random", {}))
        self._batches_to_skip = 0
        self._iterator: Any = None
        self._at_epoch_start: State = {}
        self._at_last_fetch: State = {}
        self._trained: set[str] = set()
        self._stream = None if has_length(trainer.train_dataset) else Stream(training, trainer)

    def attach(self, stack: ExitStack) -> None:
        trainer = self._trainer
        library = sys.modules["transformers.trainer"]
        wrap(stack, trainer, "get_batch_samples", self._fetch)
        if not self._checkpoint:
            return
        saving.allow_random_state()
        for owner, name in (*((trainer, name) for name in LOADERS), (library, "deepspeed_load_checkpoint")):
            wrap(stack, owner, name, self._load)
        self._load_random_state = trainer._load_rng_state
        if not self._saved:
            return
        wrap(stack, library, "skip_first_batches", self._skip)
        wrap(stack, trainer, "_load_from_checkpoint", self._load_weights)
        override(stack, trainer, _load_rng_state=nothing)
        if self._stream and self._saved["stream"]:
            wrap(stack, trainer, "_init_training_state", partial(self._stream.find_place, self._saved["stream"]))
        self._evaluates_on_start = trainer.args.eval_on_start
        override(stack, trainer.args, eval_on_start=False)

    def begin(self) -> None:
        """Call it once the Trainer has loaded its own checkpoint, and the script's callbacks have begun."""
        trainer = self._trainer
        saved = self._saved
        loader = trainer.callback_handler.train_dataloader
        self._randomness = Randomness(loader=loader, dataset=trainer.train_dataset, collator=trainer.data_collator)
        callbacks = filter(_decides_something, trainer.callback_handler.callbacks)
        self._attributes = Attributes(callbacks, trainer=trainer, model=trainer.model)
        self._trained = set(saved.get("weights", ())) | _trainable(trainer.model)
        if not (saved and self._checkpoint):
            return
        self._attributes.restore(saved["attributes"])
        vars(trainer).update(saved["loss_totals"])
        shards.load_local_weights(trainer.model, saved.pop("weights"))
        if "optimizer" in saved:
            shards.load_local_optimizer_state(trainer.optimizer, saved.pop("optimizer"))
            trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            for name, weight in trainer.model.named_parameters():
                weight.requires_grad_(name in saved["trainable"])
        saving.find_best(trainer, self._checkpoint, self._training.ranks.is_first)
        self._start_persistent_workers()
        if self._training.is_finished:
            trainer.model.train(saved["is_in_train_mode"])
            self._restore_random_state()

    def _start_persistent_workers(self) -> None:
        """Starting them draws a seed, which the first attempt has already done."""
        trainer = self._trainer
        loaders = [trainer.get_eval_dataloader(None if key == "eval" else key) for key in self._saved["eval_loaders"]]
        if trainer.args.dataloader_persistent_workers and trainer.state.epoch >= 1 and not self._training.is_finished:
            loaders.append(trainer.callback_handler.train_dataloader)
        for loader in loaders:
            iter(getattr(loader, "base_dataloader", loader))

    def write(self, folder: Path) -> Path:
        trainer = self._trainer
        model = trainer.model
        is_sharded = shards.has_own_shards(trainer)
        if is_sharded:
            shards.reshard(model)
        checkpoint = saving.save(trainer, folder)
        if self._training.ranks.is_first:
            saving.keep_best(trainer, checkpoint)
        self._trained |= _trainable(model)
        extras = {
            "random": self._randomness.capture(),
            "random_at_epoch_start": self._at_epoch_start,
            "random_at_last_fetch": self._at_last_fetch,
            "stream": self._stream.state() if self._stream else None,
            "attributes": self._attributes.changed(),
            "loss_totals": {name: getattr(trainer, name) for name in LOSS_TOTALS if hasattr(trainer, "_tr_loss")},
            "trainable": sorted(_trainable(model)),
            "eval_loaders": list(getattr(trainer, "_eval_dataloaders", {})),
            "is_in_train_mode": model.training,
            "weights": shards.local_weights(model, self._left_out(is_sharded)),
        }
        if is_sharded:
            extras["optimizer"] = shards.local_optimizer_state(trainer.optimizer)
            extras["scheduler"] = trainer.lr_scheduler.state_dict()
        self._training.write_extras(checkpoint, extras)
        return checkpoint

    def _left_out(self, is_sharded: bool) -> set[str]:
        """Names the tensors that training changes and the Trainer's checkpoint lacks."""
        trainer = self._trainer
        adapters = getattr(trainer.model, "peft_config", {})
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or not (is_sharded or adapters):
            return set()
        statistics = {name for name, _ in trainer.model.named_buffers() if "running_" in name}
        if is_sharded:
            return self._trained | statistics
        return {name for name in self._trained if not adapters.keys() & set(name.split("."))} | statistics

    def _load(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with only_weights() if self._training.link.orders["loads_only_weights"] else nullcontext():
            return original(*arguments, **options)

    def _load_weights(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        if "optimizer" in self._saved:  # `begin` loads the shards.
            return
        model = self._trainer.model
        dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
        original(*arguments, **options)
        for name, weight in model.named_parameters():
            if dtypes.get(name, weight.dtype) != weight.dtype:  # peft turns a 16-bit adapter into fp32 as it loads.
                weight.data = weight.data.to(dtypes[name])

    def _skip(self, original: Callable[..., Any], loader: Any, count: int, *more: Any, **options: Any) -> Any:
        """Passes over the epoch's first batches. Where loading them draws random numbers, `_fetch` loads them."""
        self._batches_to_skip = count
        return loader if self._loads_skipped_batches else original(loader, count, *more, **options)

    def _fetch(self, original: Callable[..., Any], iterator: Any, *more: Any, **options: Any) -> Any:
        """Gets a step's batches, and notes the random state at the moments that a resume must repeat."""
        if self._is_resuming:
            self._is_resuming = False
            self._iterator = iterator
            return original(self._resumed(iterator), *more, **options)
        if iterator is not self._iterator:
            self._iterator = iterator
            if self._stream:
                self._stream.begin_epoch()
            self._at_epoch_start = self._randomness.capture()
        return original(self._watched(iterator), *more, **options)

    def _watched(self, iterator: Any) -> Iterator[Any]:
        """The loader is always one batch ahead, so the state before its last fetch decides the next step's rows."""
        while True:
            self._at_last_fetch = self._randomness.capture()
            try:
                batch = next(iterator)
            except StopIteration:
                return
            self._count(batch)
            yield batch

    def _count(self, batch: Any) -> None:
        if self._stream and batch is not None:
            self._stream.add(batch)

    def _resumed(self, iterator: Any) -> Iterator[Any]:
        self._trainer.args.eval_on_start = self._evaluates_on_start
        if not self._batches_to_skip:
            self._restore_random_state()
            self._at_epoch_start = self._randomness.capture()
            yield from self._watched(iterator)
            return
        self._at_epoch_start = self._saved["random_at_epoch_start"]
        self._randomness.restore(self._at_epoch_start)  # The sampler draws the epoch's order again.
        if not self._loads_skipped_batches:
            first = next(iterator)
            self._restore_random_state()
            yield first
        else:
            for _ in range(self._batches_to_skip - 1):
                self._training.link.beat()
                self._count(next(iterator, None))
            self._randomness.restore(self._saved["random_at_last_fetch"] or self._randomness.capture())
            self._count(next(iterator, None))
            if self._stream:
                self._stream.compare(self._saved["stream"])
            self._restore_random_state()
        yield from self._watched(iterator)

    def _restore_random_state(self) -> None:
        self._load_random_state(str(self._checkpoint))  # It knows the devices' generators.
        self._randomness.restore(self._saved["random"])


def _trainable(model: Any) -> set[str]:
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


def _decides_something(callback: Any) -> bool:
    """The other callbacks of transformers, and ours, only report."""
    module = type(callback).__module__
    is_reporting = module.startswith(("transformers.", f"{__package__}."))
    return isinstance(callback, EarlyStoppingCallback) or not is_reporting
