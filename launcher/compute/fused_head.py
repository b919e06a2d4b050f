"""The output head and its log-softmax as one pass, in plain torch, so it runs on any device."""

from typing import Any

import torch
from torch import Tensor

from ftlaunch.compute.limits import FUSED_HEAD_ELEMENTS


class _HeadLogProbs(torch.autograd.Function):
    """A token's gradient is its own head row less the softmax's mean row, whatever the loss makes of it.

    So it is computed while the chunk's logits exist, and neither they nor a second pass over the head are needed later.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float
    ) -> Tensor:
        log_probs = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
        gradient = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        rows = max(1, FUSED_HEAD_ELEMENTS[hidden.device.type] // len(weight))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = torch.nn.functional.linear(hidden[chunk].to(weight.dtype), weight, bias).float()
            if temperature != 1:
                logits.div_(temperature)
            chosen = logits.gather(1, targets[chunk, None])
            largest = logits.amax(1, keepdim=True)
            total = logits.sub_(largest).exp_().sum(1, keepdim=True)
            log_probs[chunk] = (chosen - largest - total.log()).squeeze(1)
            if gradient is not None:
                # The target is subtracted in fp32: in 16 bits, a confident prediction would cancel to noise.
                excess = logits.div_(total).scatter_add_(1, targets[chunk, None], -torch.ones_like(total))
                gradient[chunk] = excess.to(weight.dtype) @ weight / -temperature
        ctx.save_for_backward(gradient)
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient * upstream[:, None]).to(gradient.dtype), None, None, None, None


def head_log_probs(hidden: Tensor, head: torch.nn.Linear, targets: Tensor, temperature: float) -> Tensor:
    """Returns each target's log-probability under a frozen head, holding one chunk of logits at a time."""
    inputs = hidden if torch.is_grad_enabled() else hidden.detach()
    log_probs: Tensor = _HeadLogProbs.apply(inputs, head.weight, head.bias, targets, temperature)  # type: ignore[no-untyped-call]
    return log_probs
