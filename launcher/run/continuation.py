"""Whether a launch continues the run that a folder holds, or asks for a different one."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import xxhash

from ftlaunch.common.serialization import to_json
from ftlaunch.config.keys import flatten
from ftlaunch.config.schema import TRAINER_NAMES, Config, ParallelConfig
from ftlaunch.config.storing import comparable
from ftlaunch.data.summary import DataSummary
from ftlaunch.findings import Finding, Refusal, error, refuse, warning
from ftlaunch.hardware.machine import Machine
from ftlaunch.run.checkpoints import last_step
from ftlaunch.run.folder import RunFolder, RunRecord

PLANNING_KEYS = (
    "strategy",
    "hardware.",
    "model.attention",
    "train.micro_batch_size",
    "train.precision",
    "train.gradient_checkpointing",
    "train.fast",
    "train.compile",
)
EXECUTION_KEYS = (
    *PLANNING_KEYS,
    *("parallel.", "checkpoint.", "recovery.", "run.", "slurm.", "kubernetes.", "track.", "notify.", "hub.", "eval."),
    *("train.max_steps", "train.epochs", "train.eval_every", "train.keep_best", "train.patience"),
    *("train.deterministic", "model.trust_remote_code", "generation."),
    *("grpo.reward_seconds", "grpo.tool_seconds", "grpo.outage_seconds", "grpo.parallel_episodes"),
    *(f"trainer_args.{name}" for name in ("ddp_", "torch_", "tf32", "use_vllm", "log_level", "use_liger")),
)
# Files may move: what is in them is compared instead.
LOCATION_KEYS = (
    "model.name",
    "model.revision",
    "distill.teacher",
    "data.path",
    "data.eval_path",
    "data.sources",
    "data.eval_sources",
    "data.image_dir",
)
TOKEN_KEYS = ("data.", "tokenizer.", "recipe", "task", "train.seed")
"""Settings that make other tokens of the same files."""


def _settings(config: Config) -> dict[str, object]:
    size = None if config.train.batch_tokens else config.batch_size  # It follows from the data.
    settings = flatten(dataclasses.asdict(config) | {"trainer_args": config.all_trainer_args})
    for ours, theirs in TRAINER_NAMES.items():  # Either spelling is the same run.
        settings[f"train.{ours}"] = settings.pop(f"trainer_args.{theirs}", None)
    return settings | {"train.batch_size": size}


def changes_between(old: Config, new: Config) -> dict[str, str]:
    before = _settings(comparable(old))
    after = _settings(comparable(new))
    changed = (key for key in before | after if before.get(key) != after.get(key))
    return {key: f"{key} was {before.get(key)!r}, is now {after.get(key)!r}" for key in changed}


class DifferentRun(Refusal):
    """The folder holds a run that learns something else. `difference` says what."""

    def __init__(self, run: RunFolder, difference: str) -> None:
        fix = f"choose another run.dir; or continue it as it was, with `ftlaunch resume {run.path}`"
        super().__init__(error("run_changed", f"{run.path} holds a different run: {difference}", fix))
        self.difference = difference


def _learning_changes(run: RunFolder, config: Config) -> str:
    changes = changes_between(run.settings(), config.with_policy(run.record().data.has_labels))
    return "; ".join(text for key, text in changes.items() if not key.startswith(EXECUTION_KEYS + LOCATION_KEYS))


def check_stored_settings(run: RunFolder) -> None:
    """Refuses a `config.yaml` that was edited to describe other training than the run has had."""
    if edited := _learning_changes(run, run.config()):
        fix = "undo that edit; to train with it, launch a copy of the file with a new run.dir"
        raise refuse("run_changed", f"{run.config_file} was edited: {edited}", fix)


def check_settings(run: RunFolder, config: Config) -> None:
    if learning := _learning_changes(run, config):
        check_stored_settings(run)
        raise DifferentRun(run, learning)


def asks_for_more(run: RunFolder, config: Config, total_steps: int) -> bool:
    """Whether a finished run is to go on: it is made longer, or it stopped early and is given more patience."""
    planned = run.record().total_steps
    before = run.settings().train.patience
    now = config.train.patience
    stopped_early = (run.finished_at() or planned) < min(planned, total_steps)
    return total_steps > planned or bool(stopped_early and before and (not now or now > before))


def names_same_model(run: RunFolder, config: Config) -> bool:
    """Whether `config` names the run's model. The run then keeps its commit, wherever the branch has moved."""
    before = run.settings().model
    return config.model.name == before.name and config.model.revision in (before.revision, run.record().model.revision)


def _other_data(run: RunFolder, config: Config, data: DataSummary) -> Refusal:
    changes = changes_between(run.settings(), config)
    moved = "".join(f"; {changes[key]}" for key in LOCATION_KEYS[3:] if key in changes)
    counts = f"{run.record().data.train:,} training rows then, {data.train:,} now"
    return DifferentRun(run, f"the data has changed ({data.description}; {counts}){moved}")


def _is_same_data(old: DataSummary, new: DataSummary) -> bool:
    """Compares data that was prepared afresh. Another release may make other tokens of the same files."""
    return old.fingerprint == new.fingerprint or (old.inputs != "" and old.inputs == new.inputs)


def check_data(run: RunFolder, config: Config, data: DataSummary) -> None:
    """Refuses data that is not the run's."""
    if not _is_same_data(run.record().data, data):
        raise _other_data(run, config, data)


def _teachers_weights(record: RunRecord) -> str | None:
    return record.teacher.identity.whole if record.teacher and record.teacher.identity else None


def check_contents(run: RunFolder, config: Config, new: RunRecord) -> None:
    old = run.record()
    changes = changes_between(run.settings(), config)
    if old.identity.sampled != new.identity.sampled or old.identity.whole not in ("", new.identity.whole):
        named = changes.get("model.name") or changes.get("model.revision")
        raise DifferentRun(run, named or f"the model's files in {new.model.name} have changed")
    if _teachers_weights(old) != _teachers_weights(new):
        raise DifferentRun(run, changes.get("distill.teacher") or f"the files of {config.distill.teacher} have changed")
    if old.data.fingerprint != new.data.fingerprint:
        raise _other_data(run, config, new.data)
    reached = last_step(run.checkpoints)
    if new.total_steps < reached:
        raise DifferentRun(run, f"it has reached step {reached}, and train.max_steps would be {new.total_steps}")


def changes_since(original: RunFolder, config: Config, new: RunRecord) -> Iterator[Finding]:
    """Warns where another run's `config.yaml` is launched, and the files that it names are not those of that run."""
    old = original.record()
    changed = changes_between(original.settings(), config)
    names_other_model = "model.name" in changed and Path(old.model.name).name != Path(new.model.name).name
    if old.identity.sampled != new.identity.sampled and not names_other_model and "model.revision" not in changed:
        message = (
            f"{new.model.name} is not the model that {original.path} was trained from, though its name is the same"
        )
        yield warning("model_changed", message, "to repeat that run, name a copy of its model, or its model.revision")
    makes_other_tokens = any(key.startswith(TOKEN_KEYS) and not key.startswith(LOCATION_KEYS) for key in changed)
    if not (_is_same_data(old.data, new.data) or makes_other_tokens or names_other_model):
        counts = f"{old.data.train:,} training rows then, {new.data.train:,} now"
        message = f"the data is not what {original.path} was trained on ({new.data.description}; {counts})"
        yield warning("data_changed", message, "to repeat that run, name a copy of its data with data.path")


def plan_key(config: Config, machine: Machine, given_processes: int | None) -> str:
    """Hashes what a plan was made for. Free memory is left out: it never is the same twice."""
    settings = {key: value for key, value in _settings(config).items() if key.startswith(PLANNING_KEYS)}
    del settings["hardware.price_per_hour"], settings["train.compile"]
    for name in ("deterministic", "compile"):  # Stored runs hold this key, which has these only where they are set.
        if (value := getattr(config.train, name)) != "auto":
            settings[f"train.{name}"] = value
    if config.parallel != ParallelConfig():
        settings["parallel"] = config.parallel
    if config.uses_vllm:
        settings["generation"] = config.generation
    gpus = [(gpu.name, gpu.memory_gib) for gpu in machine.gpus]
    hardware = [machine.nodes, machine.cores, machine.cpu_bf16, machine.peer_to_peer, machine.kernels, gpus]
    return xxhash.xxh3_64_hexdigest(
        to_json([settings, hardware, round(machine.host_memory_gib), given_processes]).encode()
    )
