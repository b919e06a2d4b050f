"""The output head and its log-softmax as one pass, in plain torch, so it runs on any device."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.limits import ALIGNED_COLUMNS, head_chunk_elements, kept_head_rows
from ftlaunch.compute.passes import compute_dtype
from ftlaunch.compute.proving import agree, rounding_of, sample_like
from ftlaunch.compute.token_rows import TokenRows

PROVEN_ROWS = 512


@Compilable
def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the targets' log-probabilities, each row's log-sum-exp, and all probabilities."""
    log_probs = logits.log_softmax(1, torch.float32)
    chosen = log_probs.gather(1, targets)
    return chosen, logits.gather(1, targets) - chosen, log_probs.exp_().to(logits.dtype)


@dataclass(frozen=True)
class _Call:
    temperature: float
    chunk_elements: int
    row_ids: Tensor | None
    """The tokens whose rows an adapter replaces."""

    def chunks(self, count: int, width: int) -> Iterator[slice]:
        """Cuts `count` rows of so many logits each. cuBLAS has slower kernels for sizes that are not aligned."""
        size = max(1, self.chunk_elements // max(1, width))
        size = size - size % ALIGNED_COLUMNS if size > 2 * ALIGNED_COLUMNS else size - size % 8 or size
        return (slice(start, start + size) for start in range(0, count, size))

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, token_rows: Tensor | None = None) -> Tensor:
        logits = linear(hidden, weight, bias)
        if token_rows is not None and self.row_ids is not None:
            logits.index_copy_(
                1, self.row_ids, linear(hidden, token_rows, None if bias is None else bias[self.row_ids])
            )
        return logits if self.temperature == 1 else logits.float().div_(self.temperature)


class _HeadLogProbs(torch.autograd.Function):
    """A token's gradient is its own head row less the softmax's mean row, whatever the loss makes of it.

    So it is computed while the chunk's logits exist. A trained head's own gradient does depend on the loss: for that,
    the softmax is kept while it is small, and otherwise made again for a part of the vocabulary at a time. For an
    adapter's token rows, only their columns of it are kept.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, token_rows: Any, targets: Tensor, call: Any
    ) -> Any:
        log_probs = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
        totals = torch.empty_like(log_probs)
        to_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        is_trained = any(ctx.needs_input_grad[1:3])
        is_kept = is_trained and len(hidden) <= kept_head_rows(hidden.shape[1])
        kept = hidden.new_empty(len(hidden), len(weight)) if is_kept else None
        columns: Any = None if token_rows is None else hidden.new_empty(len(hidden), len(token_rows))
        for rows in call.chunks(len(hidden), len(weight)):
            logits = call.logits(hidden[rows], weight, bias, token_rows)
            log_probs[rows], totals[rows], excess = _softmax(logits, targets[rows])
            del logits
            if any(ctx.needs_input_grad):
                # The target's probability less 1 comes from fp32: in 16 bits, a confident one would cancel to noise.
                excess = excess.to(hidden.dtype).scatter_(1, targets[rows], log_probs[rows].expm1().to(hidden.dtype))
                if columns is not None:
                    columns[rows] = excess.index_select(1, call.row_ids)
                    excess.index_fill_(1, call.row_ids, 0)
            if to_hidden is not None:
                torch.mm(excess, weight, out=to_hidden[rows])
            if kept is not None:
                kept[rows] = excess
            del excess
        if to_hidden is not None and columns is not None:
            to_hidden.addmm_(columns, token_rows)
        needs_hidden = any(ctx.needs_input_grad[1:4])
        trained = [weight, bias, targets, totals, kept] if is_trained else []
        ctx.save_for_backward(to_hidden, hidden if needs_hidden else None, columns, *trained)
        ctx.call = call
        return log_probs.squeeze(1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        to_hidden, hidden, columns, *trained = ctx.saved_tensors
        factor = upstream[:, None] / -ctx.call.temperature
        to_head = _to_head(ctx.call, factor, hidden, *trained) if trained else (None, None)
        to_rows = columns.T.mm(_scaled(hidden, factor)) if ctx.needs_input_grad[3] else None
        return None if to_hidden is None else _scaled(to_hidden, factor), *to_head, to_rows, None, None


def _scaled(states: Tensor, factor: Tensor) -> Tensor:
    """Multiplies in fp32 and rounds once. On a GPU, no fp32 copy is made."""
    return torch.mul(states, factor, out=torch.empty_like(states))


def _to_head(
    call: _Call, factor: Tensor, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, totals: Tensor, kept: Any
) -> tuple[Tensor, Tensor | None]:
    weighted = _scaled(hidden, factor)
    to_weight = torch.empty_like(weight)
    to_bias = None if bias is None else torch.empty_like(bias)
    for part in [slice(0, None)] if kept is not None else call.chunks(len(weight), len(hidden)):
        if (excess := kept) is None:
            logits = call.logits(hidden, weight[part], None if bias is None else bias[part])
            columns = (targets - part.start).clamp_(0, logits.shape[1] - 1)
            is_here = columns == targets - part.start
            excess = logits.float().sub_(totals).exp_().scatter_add_(1, columns, -is_here.float()).to(hidden.dtype)
        torch.mm(excess.T, weighted, out=to_weight[part])
        if to_bias is not None:
            to_bias[part] = (excess.T @ factor.to(excess.dtype)).squeeze(1)
    return to_weight, to_bias


def head_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    token_rows: TokenRows | None = None,
    is_wide: bool = False,
) -> Tensor:
    """Returns each target's log-probability, holding one chunk of logits at a time.

    `token_rows` replace some rows of a frozen `weight`. `is_wide` takes larger chunks, which read the head less often.
    """
    dtype = compute_dtype(weight)
    elements = head_chunk_elements(hidden.device.type, len(weight), is_wide)
    call = _Call(temperature, elements, token_rows.ids if token_rows else None)
    given = hidden, weight, bias, token_rows.values if token_rows else None
    tensors = [each if each is None or torch.is_grad_enabled() else each.detach() for each in given]
    with torch.autocast(hidden.device.type, enabled=False):
        cast = [None if each is None else each.to(dtype) for each in tensors]
        log_probs: Tensor = _HeadLogProbs.apply(*cast, targets[:, None], call)  # type: ignore[no-untyped-call]
    return log_probs


def head_proves_itself(head: torch.nn.Linear, has_token_rows: bool = False) -> bool:
    """Compares with the plain log-softmax, on the head's first rows."""
    weight = head.weight[:PROVEN_ROWS].detach().requires_grad_(head.weight.requires_grad)
    bias = None if head.bias is None else head.bias[:PROVEN_ROWS].detach()
    hidden = sample_like(weight, 3, weight.shape[1]).requires_grad_()
    targets = torch.arange(3, device=weight.device)
    rows = TokenRows(targets[1:], weight[-2:].clone().requires_grad_()) if has_token_rows else None

    def plain() -> Tensor:
        whole = weight.index_copy(0, rows.ids, rows.values) if rows else weight
        return linear(hidden, whole, bias).log_softmax(1, torch.float32).diagonal()

    fused = partial(head_log_probs, hidden, weight, bias, targets, 1.0, rows)
    return agree(fused, plain, (hidden, rows.values if rows else weight), rounding_of(weight.dtype))
