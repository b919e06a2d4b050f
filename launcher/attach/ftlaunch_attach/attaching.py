"""Wraps `Trainer.train`: check, resume, and watch."""

from __future__ import annotations

import faulthandler
import functools
import inspect
import itertools
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from packaging.version import Version

from .callback import Supervised
from .checks import Findings, check_model, check_rows, limits_of_resuming
from .identity import changes, identity_of
from .link import REFUSED, Link
from .rows import scan
from .saving import allow_random_state

OLDEST = "4.46"
GENERATING = ("GRPO", "RLOO", "Online", "PPO")


def attach(trainer_class: Any) -> None:
    link, train = Link(), trainer_class.train
    if Version(transformers.__version__).release < Version(OLDEST).release:
        version = transformers.__version__
        link.note(f"transformers {version} is older than {OLDEST}, so the Trainer is not checked, saved or resumed")
        return
    calls = itertools.count()

    @functools.wraps(train)
    def supervised_train(trainer: Any, *arguments: Any, **options: Any) -> Any:
        call = inspect.signature(train).bind(trainer, *arguments, **options)
        if next(calls) or trainer.model_init or call.arguments.get("trial"):
            link.note("this call of train() is not saved or resumed: only a script's first is, and no search's")
            return train(trainer, *arguments, **options)
        _prepare(link, trainer)
        if link.orders["checkpoint"]:  # It is verified, which the script's own are not.
            call.arguments["resume_from_checkpoint"] = link.orders["checkpoint"]
            allow_random_state()
        with Supervised(link, trainer).attached(), _taking_signals(link):
            result = train(*call.args, **call.kwargs)
        link.send("trained")
        return result

    trainer_class.train = supervised_train


def _prepare(link: Link, trainer: Any) -> None:
    generates = any(word in kind.__name__ for kind in type(trainer).__mro__ for word in GENERATING)
    rows, findings = scan(trainer.train_dataset, trainer), Findings()
    check_model(trainer, findings)
    check_rows(trainer, rows, findings)
    if not link.orders["refuses"]:
        findings = Findings(each | {"level": "warning"} for each in findings)
    identity = identity_of(trainer, rows)
    if changed := changes(link.orders["identity"], identity):
        fix = "undo that, or choose another run.dir; a split or a shuffle needs a seed to come out the same again"
        findings.error("run_changed", f"this is not the run that was saved: {changed}", fix)
    link.send("findings", findings=findings)
    if any(each["level"] == "error" for each in findings):
        sys.exit(REFUSED)
    for limit in limits_of_resuming(trainer, generates):
        link.note(limit)
    # Trainers that sample have fixed their groups by the micro-batch, and DeepSpeed has it in a config of its own.
    can_split = not (generates or trainer.is_deepspeed_enabled or trainer.args.auto_find_batch_size)
    if can_split and link.orders["micro_batch_size"]:
        _split_micro_batch(trainer, link.orders["micro_batch_size"])
    size = trainer.args.per_device_train_batch_size
    link.send("attached", identity=identity, micro_batch_size=size if can_split else 0, generates=generates)


def _split_micro_batch(trainer: Any, most: int) -> None:
    """Takes the largest micro-batch that divides the script's own, so that a step keeps its rows."""
    args, accelerator = trainer.args, trainer.accelerator
    size = max(each for each in range(1, most + 1) if args.per_device_train_batch_size % each == 0)
    if (parts := args.per_device_train_batch_size // size) == 1:
        return
    if accelerator.gradient_accumulation_steps > 1:  # Some versions let accelerate divide the loss.
        accelerator.gradient_accumulation_steps *= parts
    args.per_device_train_batch_size, args.gradient_accumulation_steps = size, args.gradient_accumulation_steps * parts
    trainer._train_batch_size = args.train_batch_size


@contextmanager
def _taking_signals(link: Link) -> Iterator[None]:
    """A scheduler signals every process of a job. Where the script has no handler, that asks for a checkpoint."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    faulthandler.register(signal.SIGUSR2, file=sys.__stderr__ or 2, all_threads=True)
    unhandled = [each for each in (signal.SIGTERM, signal.SIGUSR1) if signal.getsignal(each) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, lambda *_: (link.folder / "stop").touch())
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
