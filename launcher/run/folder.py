"""The run folder: where its parts are, what it records, and its lock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout

from ftlaunch.common.serialization import from_json, read_json, write_json
from ftlaunch.common.terminal import findings_json
from ftlaunch.config.schema import Config
from ftlaunch.data.summary import DataSummary
from ftlaunch.findings import Finding, Refusal, did_you_mean, refuse
from ftlaunch.hardware.machine import Machine
from ftlaunch.model.identity import Identity
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.source import ModelFiles
from ftlaunch.model.teacher import Teacher
from ftlaunch.model.vocabulary import Vocabulary
from ftlaunch.planning.plan import Plan, PlannerInputs, sizes_of, with_batch_size
from ftlaunch.run.checkpoints import last_step
from ftlaunch.run.command import CommandRecord
from ftlaunch.run.events import Event, EventReader, append_event
from ftlaunch.run.migrations.commands import upgrade_command
from ftlaunch.run.migrations.records import upgrade_record
from ftlaunch.run.result import Lineage, read_result

T = TypeVar("T", "RunRecord", Plan, CommandRecord)
FORMAT = 3
RUNS = Path("runs")
BYSTANDERS = (".*", "*.log", "*.out", "*.err", "*.sbatch", "nohup*")
"""What `submit`, a shell's redirection or an interrupted start leaves in a run's folder. It is no part of the run."""
RUN_MOVED = "run_moved"
"""The code of the one refusal that can come after training has begun."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """`run.json`: what the checks before training established."""

    format: int = FORMAT
    model: ModelFiles
    identity: Identity
    shape: ModelShape
    vocabulary: Vocabulary
    data: DataSummary
    machine: Machine
    total_steps: int
    working_directory: str
    plan_key: str = ""
    """Stands for the machine and the settings that `plan.json` was made for."""
    versions: dict[str, str] = field(default_factory=dict)
    origin: Lineage | None = None
    """How the starting weights were made."""
    settings: Config | None = None
    """What the last launch ran with, without secrets. Users may edit `config.yaml`."""
    token_checksums: dict[str, str] = field(default_factory=dict)
    rewards_take_messages: dict[str, bool] = field(default_factory=dict)
    """For each of the user's reward functions, whether it gets messages, and not text."""
    teacher: Teacher | None = None
    upgrade_notes: list[str] = field(default_factory=list)
    """What has changed for this run with an upgrade of its format. Its next launch says so."""

    def planner_inputs(self, config: Config, given_processes: int | None = None) -> PlannerInputs:
        config = config.with_policy(self.data.has_labels)
        sizes = sizes_of(config, self.shape, self.data)
        config = with_batch_size(config, sizes)
        return PlannerInputs(
            config=config,
            machine=self.machine,
            shape=self.shape,
            sizes=sizes,
            given_processes=given_processes,
            teacher=self.teacher.shape if self.teacher else None,
        )

    def needs_base(self, plan: Plan) -> bool:
        """Says whether the starting weights must first be written to `base/`."""
        is_full_training = not self.shape.adapter_parameters
        must_grow = is_full_training and self.vocabulary.grows and not plan.can_resize_weights
        loads_as_stored = plan.can_resize_weights and plan.quantization == "none"
        must_convert = self.shape.stored_quantization == "mxfp4" and not loads_as_stored
        engine_lacks_tokens = bool(plan.engine and (self.vocabulary.grows or self.vocabulary.new_ids))
        return self.always_needs_base or must_convert or must_grow or engine_lacks_tokens

    @property
    def always_needs_base(self) -> bool:
        """Whether the starting weights are others than those in the model's files."""
        return bool(self.model.adapter) or self.shape.is_random


def plan_json(plan: Plan, findings: Sequence[Finding]) -> dict[str, Any]:
    return findings_json(findings) | asdict(plan)


@dataclass
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        self.config_file = self.path / "config.yaml"
        self.events_file = self.path / "events.jsonl"
        self.logs = self.path / "logs"
        self.checkpoints = self.path / "checkpoints"
        self.data = self.path / "data"
        self.tokenizer = self.path / "tokenizer"
        self.model = self.path / "model"
        self.base = self.path / "base"
        """The starting weights, where they differ from the named model's: see `worker/base_copy.py`."""
        self.samples_file = self.path / "samples.json"
        """A list of `{"prompt", "reference", "original", "tuned"}`."""
        self.eval_file = self.path / "eval.json"
        self.code_file = self.path / "code.json"
        self.episodes = self.path / "episodes"
        self.highlights_file = self.path / "highlights.json"
        """GRPO's best and worst episode, of an `early` and a `late` step."""
        self.engine = self.path / ".engine"
        """While vLLM runs: its address, and the weights that it is to load."""

    @classmethod
    def open(cls, path: str | Path, *, or_command: bool = False) -> Self:
        """Opens an existing run; the path of its `model/` will do as well."""
        path = Path(path).expanduser()
        if cls(path).is_command():
            if or_command:
                return cls(path)
            message = f"{path} supervised a command of your own, so it holds no model"
            raise refuse("run", message, "use the folder that the command saved its model in")
        for run in (cls(path), cls(path.parent)) if path.name == "model" else (cls(path),):
            if run.exists():
                return run
        if cls(path).has_lost_its_record():
            raise cls(path).missing("run.json")
        if (path / "job.sbatch").exists() or (path / ".lock").exists():
            raise refuse("run", f"{path} has not begun to train", "it is queued, in its checks, or was refused there")
        if inside := sorted(record.parent for record in path.glob("*/run.json")):
            raise refuse("run", f"{path} is not a run, but a folder of runs", f"name one, such as {inside[0]}")
        siblings = [str(record.parent) for folder in (path.parent, RUNS) for record in folder.glob("*/run.json")]
        raise refuse("run", f"{path} is not a run folder", did_you_mean(str(path), siblings, "see `ftlaunch status`"))

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def is_command(self) -> bool:
        """Whether `ftlaunch run` made it. It then has a `command.json`, and no `run.json`."""
        return (self.path / "command.json").is_file()

    def has_record(self) -> bool:
        return self.exists() or self.is_command()

    def has_lost_its_record(self) -> bool:
        has_trained = self.events_file.exists() or any(self.checkpoints.glob("step-*"))
        return has_trained and self.config_file.exists() and not self.has_record()

    def missing(self, name: str) -> Refusal:
        still = f"; {self.model} loads without it, in peft or transformers" if self.model.exists() else ""
        return refuse("run", f"{self.path / name} is missing", f"restore it from a copy{still}")

    def config(self, overrides: Sequence[str] = ()) -> Config:
        from ftlaunch.config.compose import load_stored_config  # Hydra takes 0.2 s to import.

        return load_stored_config(self.config_file, overrides)

    def settings(self) -> Config:
        """The config that the run was trained with, for describing and comparing it."""
        return self.record().settings or self.config()

    def record(self) -> RunRecord:
        return self._read("run.json", RunRecord)

    def command_record(self) -> CommandRecord:
        return self._read("command.json", CommandRecord)

    def write_command_record(self, record: CommandRecord) -> None:
        write_json(self.path / "command.json", record)

    def plan(self) -> Plan:
        return self._read("plan.json", Plan)

    def _read(self, name: str, kind: type[T]) -> T:
        try:
            stored = read_json(self.path / name)
            if stored["format"] > kind.format:
                raise refuse("run", f"{self.path} was written by a newer ftlaunch", "upgrade ftlaunch")
            if kind is CommandRecord:
                stored = upgrade_command(stored)
            if kind is RunRecord:
                stored = upgrade_record(stored, self.path)
            return from_json(kind, stored | {"format": kind.format})
        except FileNotFoundError:
            raise self.missing(name) from None
        except (ValueError, TypeError, KeyError) as problem:
            raise refuse("run", f"{self.path / name} is damaged: {problem}", "restore it from a copy") from None

    def write_record(self, record: RunRecord) -> None:
        write_json(self.path / "run.json", record)

    def write_plan(self, plan: Plan, findings: Sequence[Finding] | None = None) -> None:
        """Writes `plan.json`. Without `findings`, the stored ones stay."""
        file = self.path / "plan.json"
        write_json(file, read_json(file) | asdict(plan) if findings is None else plan_json(plan, findings))

    def events(self, *kinds: str) -> list[Event]:
        """All events; or, much faster in a long run, those of these kinds."""
        return EventReader(self.events_file).read(*kinds)

    def log_event(self, event: str, **fields: Any) -> None:
        append_event(self.events_file, event, **fields)

    def finished_at(self) -> int | None:
        """The step at which the run last finished."""
        if result := read_result(self.model):
            return result.last_step
        steps = [event["step"] for event in self.events("end") if event["status"] == "finished"]
        return steps[-1] if steps else None

    def is_finished(self) -> bool:
        """False again once a finished run has been made longer. Without a history, the result speaks for itself."""
        if marks := self.events("attempt", "end"):
            return marks[-1].get("status") == "finished" and self.model.exists()
        result = read_result(self.model)
        return result is not None and result.last_step >= last_step(self.checkpoints)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder's lock. It is the operating system's, so a dead process does not keep it."""
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=1)
        except Timeout:
            fix = f"wait for it (`ftlaunch status {self.path}`), or choose another run.dir"
            raise refuse("run_in_use", f"{self.path} is in use by another run", fix) from None
        try:
            yield
        finally:
            lock.release()

    def is_in_use(self) -> bool:
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except Timeout:
            return True
        except OSError:
            return False
