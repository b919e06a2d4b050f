"""A run's tuned and original models, each loaded afresh and placed on the best device there is."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
import transformers
from transformers import AutoTokenizer

from ftlaunch.common.system import keep_freed_memory
from ftlaunch.common.terminal import command_line, print_findings
from ftlaunch.config.schema import Config
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.lengths import LengthLimit
from ftlaunch.data.store import Examples
from ftlaunch.findings import note, refuse
from ftlaunch.generation.built_in import BuiltInGenerator
from ftlaunch.generation.slots import Speedups
from ftlaunch.generation.text import to_text
from ftlaunch.inference.placement import best_device, device_map_on_cuda, use_threads
from ftlaunch.model.embeddings import apply_vocabulary
from ftlaunch.model.files import fetch_weights, relocate
from ftlaunch.model.generation import start_like
from ftlaunch.model.loading import add_adapter, free_memory, load_adapter, load_weights
from ftlaunch.model.merging import dequantize
from ftlaunch.model.partial import freeze
from ftlaunch.model.stacking import LAST_STAGE
from ftlaunch.model.tensors import adapted_layers, read_tensors
from ftlaunch.planning.memory import weight_bytes
from ftlaunch.run import checkpoints
from ftlaunch.run.continuation import check_stored_settings
from ftlaunch.run.folder import RunFolder, RunRecord
from ftlaunch.run.history import History
from ftlaunch.run.integrity import own_base, require_whole_tokens, same_model
from ftlaunch.run.outcome import describe_checkpoint, describe_result, result_of
from ftlaunch.run.result import Prompting, Result, damage_of

Side = Literal["original", "tuned"]
LEAST_ANSWER_ROOM = 256


def quiet_libraries() -> None:
    warnings.simplefilter("ignore")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


class _Kept:
    """The model that was loaded last, in a process that keeps it for the next command."""

    is_wanted = False
    key: object = None
    model: Any = None


def keep_last_model() -> None:
    """From now on, `TrainedRun.load` gives the same model again for the same weights."""
    _Kept.is_wanted = True


def _note_fallback(message: str) -> None:
    print_findings([note("kernel", message)])


def ready(model: Any, device: torch.device) -> Any:
    """Returns the model frozen, and on its device. On a CPU or CUDA GPUs, it was loaded into its place."""
    if device.type == "cpu":
        keep_freed_memory()  # Each token's logits then need no new pages.
    placed = model if device.type in ("cpu", "cuda") else model.to(device)
    return placed.eval().requires_grad_(False)


def _newest_weights(run: RunFolder) -> Result:
    """The result; or the newest checkpoint, if there is no result or the run has gone on from it."""
    result = result_of(run)
    step = None if result and run.is_finished() else checkpoints.newest_whole(run.checkpoints)
    if step and not (result and result.last_step == step):
        return describe_checkpoint(run, step)
    if not run.model.exists():
        fix = f"see `{command_line('ftlaunch', 'status', run.path)}`"
        raise refuse("run", f"{run.path} has neither a model nor a checkpoint yet", fix)
    if damage := damage_of(run.model):
        fix = f"`{command_line('ftlaunch', 'resume', run.path)}` writes it again; --step names a checkpoint to use"
        raise refuse("result_damaged", f"{run.model} is damaged: {damage}", fix)
    return result or describe_result(run, History(step=run.record().total_steps))


@dataclass(frozen=True)
class TrainedRun:
    run: RunFolder
    config: Config
    record: RunRecord
    tokenizer: Any
    result: Result
    """Describes the tuned weights."""

    sides: ClassVar[tuple[Side, ...]] = ("original", "tuned")

    @property
    def name(self) -> str:
        return str(self.run.path)

    @property
    def has_data(self) -> bool:
        """Whether the folder's rows are the user's."""
        return True

    @property
    def known_answers(self) -> Prompting | None:
        """The labels and the schema, where they are not to be worked out from the training rows."""
        return None

    @property
    def checkpoint(self) -> int | None:
        """The step that they come from; None for `model/`."""
        return self.result.step if self.result.is_checkpoint else None

    @property
    def longest_answer(self) -> int:
        """How many tokens an answer to a new prompt may have. It only ends the answer of a model that never stops."""
        config = self.config
        trained = config.workload.generated_tokens or self.record.data.longest_labels
        return config.eval.max_new_tokens or max(LEAST_ANSWER_ROOM, 4 * trained)

    @classmethod
    def open(cls, run: RunFolder, config: Config, step: int | None = None) -> Self:
        quiet_libraries()
        check_stored_settings(run)
        require_whole_tokens(run)
        record = run.record()
        steps = checkpoints.saved_steps(run.checkpoints)
        if step is not None and (step not in steps or checkpoints.verify_checkpoint(run.checkpoints, step)):
            fix = f"choose from {', '.join(map(str, steps))}" if steps else "leave --step out"
            raise refuse("run", f"{run.path} has no whole checkpoint of step {step}", fix)
        result = describe_checkpoint(run, step) if step else _newest_weights(run)
        sys.path.append(record.working_directory)
        tokenizer = AutoTokenizer.from_pretrained(run.tokenizer, trust_remote_code=config.model.trust_remote_code)
        return cls(run, config, record, tokenizer, result)

    def generator(self, side: Side, model: Any) -> BuiltInGenerator:
        """Returns a generator for that side's model. The original may not answer with tokens added for training."""
        vocabulary = self.record.vocabulary
        if side == "original":
            added = [token for token in vocabulary.new_ids if token >= vocabulary.model_rows]
            vocabulary = replace(vocabulary, suppressed_ids=vocabulary.suppressed_ids + added)
        is_fast = self.config.train.fast
        speedups = Speedups(lean_layers=is_fast, cuda_graphs=is_fast, on_fallback=_note_fallback)
        batch_size = self.config.eval.batch_size
        return BuiltInGenerator(
            model, self.record.shape, vocabulary, batch_size, tokenizer=self.tokenizer, speedups=speedups
        )

    def encoder(self) -> Encoder:
        """Returns what writes conversations as tokens, as training did and without cutting them."""
        end_ids = self.record.vocabulary.end_ids
        return Encoder(self.config, self.tokenizer, end_ids, LengthLimit(), self.record.shape.encoder_decoder)

    def to_text(self, ids: Sequence[int]) -> str:
        """Decodes an answer, without its end token."""
        return to_text(self.tokenizer, self.record.vocabulary, ids)

    def load(self, side: Side, *, export_as: torch.dtype | None = None) -> Any:
        """Loads one model, quantized if training was. For an export, it is on the CPU, and dequantized again."""
        if not _Kept.is_wanted or export_as:
            return self._load(side, export_as)
        config = self.config
        weights = (self.run.path.resolve(), side, self.result.weights, self.result.step)
        key = (weights, config.model, config.hardware, config.train.precision)
        if key != _Kept.key:
            _Kept.key = _Kept.model = None
            free_memory()
            _Kept.model = self._load(side, None)
            _Kept.key = key
        return _Kept.model

    def _load(self, side: Side, export_as: torch.dtype | None) -> Any:
        config = self.config
        use_threads(config)
        device = torch.device("cpu") if export_as else best_device(config)
        is_full_result = side == "tuned" and not config.lora.enabled and self.checkpoint is None
        folder = str(self.run.model) if is_full_result else self._starting_weights()
        model = self._load_weights(folder, device, export_as)
        token_ids = apply_vocabulary(model, self.record.vocabulary)
        if side == "tuned" and self.record.shape.encoder_decoder:
            start_like(model, Examples(self.run.data, "train")[0].labels)
        if side == "tuned" and self.checkpoint:
            checkpoint = checkpoints.folder_of(self.run.checkpoints, self.checkpoint)
            if config.lora.enabled:
                model = add_adapter(model, config, token_ids, adapted_layers(checkpoint))
            read_tensors(checkpoint, model if config.lora.enabled else freeze(model, config))
        elif side == "tuned" and config.lora.enabled:
            adapter = own if (own := self.run.model / LAST_STAGE).exists() else self.run.model
            model = load_adapter(model, adapter)
        return ready(model, device)

    def _load_weights(self, folder: str, device: torch.device, export_as: torch.dtype | None) -> Any:
        config = self.config
        quantization = config.model.quantization
        dtype = export_as or self._dtype(device)
        placement = {"": device} if device.type == "cpu" else None
        if device.type == "cuda":
            placement = device_map_on_cuda(weight_bytes(self.record.shape, quantization, dtype.itemsize))
        packs = bool(self.record.shape.expert_parameters)
        model = load_weights(folder, config, dtype, quantization, pack_experts=packs, device_map=placement)
        if export_as and quantization != "none":
            dequantize(model)
        return model

    def _starting_weights(self) -> str:
        if base := own_base(self.run):
            return str(base)
        files = relocate(self.record.model, self.config.model)
        fetch_weights(files)
        return same_model(files, self.record.identity, self.run.path).folder

    def _dtype(self, device: torch.device) -> torch.dtype:
        if device.type != "cuda" or self.config.train.precision == "fp32":
            return torch.float32
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float32 if self.record.shape.overflows_in_fp16 else torch.float16
