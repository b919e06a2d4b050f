"""The output head and its log-softmax as one pass, in plain torch, so it runs on any device."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.limits import FUSED_HEAD_ELEMENTS, kept_head_rows
from ftlaunch.compute.passes import compute_dtype
from ftlaunch.compute.proving import agree, rounding_of, sample_like

PROVEN_ROWS = 512


@Compilable
def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the targets' log-probabilities, each row's log-sum-exp, and all probabilities."""
    log_probs = logits.log_softmax(1, torch.float32)
    chosen = log_probs.gather(1, targets)
    return chosen, logits.gather(1, targets) - chosen, log_probs.exp_().to(logits.dtype)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, temperature: float) -> Tensor:
    logits = torch.nn.functional.linear(hidden, weight, bias)
    return logits if temperature == 1 else logits.float().div_(temperature)


def _chunks(count: int, width: int, device: torch.device) -> Iterator[slice]:
    size = max(1, FUSED_HEAD_ELEMENTS[device.type] // max(1, width))
    return (slice(start, start + size) for start in range(0, count, size))


class _HeadLogProbs(torch.autograd.Function):
    """A token's gradient is its own head row less the softmax's mean row, whatever the loss makes of it.

    So it is computed while the chunk's logits exist. A trained head's own gradient does depend on the loss: for that,
    the softmax is kept while it is small, and otherwise made again for a part of the vocabulary at a time.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, temperature: float) -> Tensor:
        log_probs, totals = (hidden.new_empty(len(hidden), 1, dtype=torch.float32) for _ in range(2))
        to_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        is_trained = any(ctx.needs_input_grad[1:3])
        is_kept = is_trained and len(hidden) <= kept_head_rows(hidden.shape[1])
        kept = hidden.new_empty(len(hidden), len(weight)) if is_kept else None
        for rows in _chunks(len(hidden), len(weight), hidden.device):
            logits = _logits(hidden[rows], weight, bias, temperature)
            log_probs[rows], totals[rows], excess = _softmax(logits, targets[rows])
            if any(ctx.needs_input_grad):
                # The target's probability less 1 comes from fp32: in 16 bits, a confident one would cancel to noise.
                excess = excess.to(hidden.dtype).scatter_(1, targets[rows], log_probs[rows].expm1().to(hidden.dtype))
            if to_hidden is not None:
                to_hidden[rows] = excess @ weight
            if kept is not None:
                kept[rows] = excess
        ctx.save_for_backward(to_hidden, *([hidden, weight, bias, targets, totals, kept] if is_trained else []))
        ctx.temperature = temperature
        return log_probs.squeeze(1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        to_hidden, *trained = ctx.saved_tensors
        factor = upstream[:, None] / -ctx.temperature
        to_hidden = None if to_hidden is None else (to_hidden * factor).to(to_hidden.dtype)
        return to_hidden, *(_to_head(factor, ctx.temperature, *trained) if trained else (None, None)), None, None


def _to_head(
    factor: Tensor, temperature: float, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, *softmax: Any
) -> tuple[Tensor, Tensor | None]:
    (totals, kept) = softmax
    weighted = (hidden * factor).to(hidden.dtype)
    to_weight = torch.empty_like(weight)
    to_bias = None if bias is None else torch.empty_like(bias)
    for part in [slice(0, None)] if kept is not None else _chunks(len(weight), len(hidden), hidden.device):
        if (excess := kept) is None:
            logits = _logits(hidden, weight[part], None if bias is None else bias[part], temperature)
            columns = (targets - part.start).clamp_(0, logits.shape[1] - 1)
            is_here = columns == targets - part.start
            excess = logits.float().sub_(totals).exp_().scatter_add_(1, columns, -is_here.float()).to(hidden.dtype)
        torch.mm(excess.T, weighted, out=to_weight[part])
        if to_bias is not None:
            to_bias[part] = (excess.T @ factor.to(excess.dtype)).squeeze(1)
    return to_weight, to_bias


def head_log_probs(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float) -> Tensor:
    """Returns each target's log-probability, holding one chunk of logits at a time."""
    dtype = compute_dtype(weight)
    tensors = [each if each is None or torch.is_grad_enabled() else each.detach() for each in (hidden, weight, bias)]
    with torch.autocast(hidden.device.type, enabled=False):
        cast = [None if each is None else each.to(dtype) for each in tensors]
        log_probs: Tensor = _HeadLogProbs.apply(*cast, targets[:, None], temperature)  # type: ignore[no-untyped-call]
    return log_probs


def head_proves_itself(head: torch.nn.Linear) -> bool:
    """Compares with the plain log-softmax, on the head's first rows."""
    weight = head.weight[:PROVEN_ROWS].detach().requires_grad_(head.weight.requires_grad)
    bias = None if head.bias is None else head.bias[:PROVEN_ROWS].detach()
    hidden = sample_like(weight, 3, weight.shape[1]).requires_grad_()
    targets = torch.arange(3, device=weight.device)

    def plain() -> Tensor:
        return _logits(hidden, weight, bias, 1).log_softmax(1, torch.float32).diagonal()

    fused = partial(head_log_probs, hidden, weight, bias, targets, 1.0)
    return agree(fused, plain, (hidden, weight), rounding_of(weight.dtype))
