"""Sets a model up for continuous batching, in the fastest form that gives what its plain forward pass gives."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ftlaunch.compute.passes import compute_dtype
from ftlaunch.generation.generator import Answer, Request, Sampling
from ftlaunch.generation.graphs import Graphs, refusing_waits
from ftlaunch.generation.lean_layers import LeanLayers, token_rows_merged
from ftlaunch.generation.projections import Projections
from ftlaunch.generation.proofs import TRIAL_PROMPTS, UNSUPPORTED, tolerance_for
from ftlaunch.generation.sampling import MOST_TOP_LOG_PROBS, Sampler
from ftlaunch.generation.slot_attention import RecordingPass, attending_by_slots
from ftlaunch.generation.slot_batch import SlotBatch
from ftlaunch.generation.slot_cache import CacheShape, SlotCache
from ftlaunch.model.shape import ModelShape

TRIAL = Sampling(max_new_tokens=3, temperature=1.0, top_log_probs=MOST_TOP_LOG_PROBS)
"""The first token is computed plainly, and the others by a graph."""
CACHE_SHARE = 0.5
"""Of the free memory. The rest is for reading prompts, and for the cache while it grows."""


@dataclass(frozen=True, kw_only=True)
class Speedups:
    """What may be tried, and how its owner hears of it."""

    lean_layers: bool = True
    may_move_weights: bool = True
    """Whether frozen weights may be laid side by side in memory. FSDP owns those that it has gathered."""
    cuda_graphs: bool = True
    around_capture: Callable[[], AbstractContextManager[object]] = nullcontext
    on_fallback: Callable[[str], object] = lambda _message: None


class Form(NamedTuple):
    has_lean_layers: bool
    has_graphs: bool


class Slots:
    """A model's way of decoding with a `SlotCache`. `prove` comes first.

    Attributes:
        width: The number of logits for each token.
    """

    def __init__(self, model: Any, shape: ModelShape, device: torch.device, speedups: Speedups) -> None:
        self._model = model
        self._shape = shape
        self._device = device
        self._speedups = speedups
        self._form = Form(has_lean_layers=False, has_graphs=False)

    def prove(self) -> bool:
        """Settles on the fastest form that is right for this model, and says whether there is one."""
        speedups = self._speedups
        try:
            self._look_at_model()
        except torch.OutOfMemoryError:
            raise
        except UNSUPPORTED:
            return False
        lean = speedups.lean_layers
        forms = [Form(lean, has_graphs=False), Form(has_lean_layers=False, has_graphs=False)]
        right = next((form for form in dict.fromkeys(forms) if self._is_right(form)), None)
        if right is None:
            speedups.on_fallback("a preallocated cache did not reproduce this model's plain result, so it is not used")
            return False
        if right.has_lean_layers != lean:
            speedups.on_fallback("lean layers did not reproduce this model's plain result, so its own code generates")
        self._form = right
        if speedups.cuda_graphs and self._device.type == "cuda":
            with_graphs = right._replace(has_graphs=True)
            if self._never_waits(right) and self._is_right(with_graphs):
                self._form = with_graphs
            else:
                speedups.on_fallback("this model's decoding step cannot be a CUDA graph, so it generates more slowly")
        return True

    def tokens_that_fit(self) -> int:
        """Returns how many tokens a cache may hold in all, given the memory that is free now."""
        free = psutil.virtual_memory().available
        if self._device.type == "cuda":
            kept = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            free = torch.cuda.mem_get_info(self._device)[0] + kept
        shape = self._cache_shape
        per_token = shape.layers * shape.heads * (shape.key_width + shape.value_width) * shape.dtype.itemsize
        return int(CACHE_SHARE * free / per_token)

    @contextmanager
    def batch(self, sampler: Sampler, length: int = 0, form: Form | None = None) -> Iterator[SlotBatch]:
        """Opens a batch with a slot for each of the sampler's rows, and room for sequences of `length` tokens."""
        form = form or self._form
        cache = SlotCache(self._cache_shape, sampler.rows, self._device)
        if length:
            cache.grow(length)
        graphs = Graphs(self._device, self._speedups.around_capture) if form.has_graphs else None
        with self._installed(form):
            yield SlotBatch(self._model, cache, sampler, graphs)
        if graphs and graphs.has_failed:
            self._speedups.on_fallback("a decoding step could not be captured as a CUDA graph, so it runs without")
            self._speedups = replace(self._speedups, cuda_graphs=False)
            self._form = self._form._replace(has_graphs=False)

    @contextmanager
    def _installed(self, form: Form) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(attending_by_slots(self._model))
            if self._speedups.lean_layers:
                stack.enter_context(token_rows_merged(self._model))
            if form.has_lean_layers:
                stack.enter_context(self._lean_layers.installed())
            if self._device.type == "cuda":  # cuDNN would build a new kernel for each length.
                stack.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
            if self._device.type == "cuda" and not self._shape.experts_per_token:
                stack.enter_context(_writing_without_sorting())
            yield

    def _look_at_model(self) -> None:
        """Makes one pass, to see what the layers need of the cache, and which of them have a lean form."""
        token = torch.ones(1, 1, dtype=torch.long, device=self._device)
        recording = RecordingPass()
        with attending_by_slots(self._model):
            self.width: int = recording.logits(self._model, token, token).shape[1]
            dtype = compute_dtype(recording.calls[0].value)
            sizes = {(call.key.shape[1], call.key.shape[3], call.value.shape[3]) for call in recording.calls}
            ((heads, key_width, value_width),) = sizes  # Layers that differ in these cannot share the cache.
            self._cache_shape = CacheShape(len(recording.calls), heads, key_width, value_width, dtype)
            if self._speedups.lean_layers:
                make = partial(Projections, dtype=dtype, may_move_weights=self._speedups.may_move_weights)
                self._lean_layers = LeanLayers(self._model, recording.calls, self._device, make)

    def _never_waits(self, form: Form) -> bool:
        token = torch.ones(2, 1, dtype=torch.long, device=self._device)
        try:
            with self._installed(form), refusing_waits():
                RecordingPass().logits(self._model, token, token)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
        return True

    def _is_right(self, form: Form) -> bool:
        """Samples a few tokens, and compares the likeliest ones' log-probabilities with a plain pass's."""
        answers = [Answer(Request(prompt), TRIAL, TRIAL.max_new_tokens) for prompt in TRIAL_PROMPTS]
        waiting = deque(answers)
        plain = self._plain_log_probs(TRIAL_PROMPTS[0])
        if not plain.isfinite().any():
            return True  # NaN is no fault of the cache. Sampling names it.
        try:
            with self.batch(Sampler(len(answers), self.width, self._device, [], []), form=form) as batch:
                while batch.step(waiting, len(waiting)):
                    pass
        except torch.OutOfMemoryError:
            raise
        except (*UNSUPPORTED, ArithmeticError):
            return False
        gaps = []
        for answer in answers:
            expected = self._plain_log_probs(answer.request.prompt + answer.completion.tokens[:-1])
            for row, found in zip(expected[-answer.room :], answer.completion.top_log_probs, strict=True):
                gaps.append((row[list(found)] - torch.tensor(list(found.values()))).abs().mean() / row.std())
        is_captured = self._speedups.cuda_graphs or not form.has_graphs
        return is_captured and bool(torch.stack(gaps).mean() <= tolerance_for(self._model, self._device))

    def _plain_log_probs(self, tokens: list[int]) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self._device)
        logits: torch.Tensor = self._model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        return logits[0].float().log_softmax(1).cpu()


@contextmanager
def _writing_without_sorting() -> Iterator[None]:
    """Turns off torch's deterministic algorithms, under which each write to the cache would sort its indices.

    No two tokens are written to one place, and only a mixture's experts add in an order that could vary.
    """
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(0)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
