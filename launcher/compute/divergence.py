"""The divergence between two models' distributions of the next token, from one chunk of logits at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ftlaunch.compute.limits import FUSED_HEAD_ELEMENTS
from ftlaunch.compute.token_rows import head_logits
from ftlaunch.findings import refuse

PerToken = Callable[[Tensor], Tensor]
"""Takes the last hidden states as (tokens, hidden), and returns a number for each token."""


def in_place_of_head(model: Any, forward: Callable[[], Any], places: Tensor, per_token: PerToken) -> Tensor:
    """Runs `forward`, and gives the states at these places of the flattened rows to `per_token`, not to the head."""
    head = model.get_output_embeddings()
    found = []

    def select(_head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        found.append(arguments[0].flatten(0, 1).index_select(0, places.to(arguments[0].device)))
        return found[0][None, :0].detach()

    def compute(*_: Any) -> Tensor:
        found.append(per_token(found[0]))
        return found[1][None, :, None].clone()

    with head.register_forward_pre_hook(select), head.register_forward_hook(compute, prepend=True):
        output = forward().logits
    # The model may have capped or scaled its output. It is added only so that the backward pass meets FSDP's hooks.
    values: Tensor = found[1] + 0 * output[0, :, 0]
    return values


@dataclass(frozen=True)
class Head:
    """A model's output head, with what the model does to its logits afterwards."""

    layer: Any
    width: int
    scale: float
    cap: float | None

    def logits(self, states: Tensor) -> Tensor:
        return self.finish(head_logits(self.layer, states.to(self.layer.weight.device)))

    def finish(self, products: Tensor) -> Tensor:
        logits = products.float() * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits


@torch.no_grad()
def head_of(model: Any, device: torch.device) -> Head:
    """Returns a model's head, once that has given the model's own logits."""
    config = model.config.get_text_config()
    scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
    layer = model.get_output_embeddings()
    products = []
    with layer.register_forward_hook(lambda *call: products.append(call[2].clone())):
        logits = model(input_ids=torch.tensor([[5, 6]], device=device), use_cache=False).logits.float()
    cap = getattr(config, "final_logit_softcapping", None)
    head = Head(layer, logits.shape[-1], scale / getattr(config, "logits_scaling", 1), cap)
    if len(products) != 1 or not torch.allclose(head.finish(products[0]).to(logits), logits, rtol=0.02, atol=1e-3):
        message = f"a {config.model_type} model makes its logits in a way that distillation cannot follow"
        raise refuse("model", message, "let the teacher write answers with `ftlaunch predict`, and train on those")
    return head


def divergences(
    student: Head, states: Tensor, teacher: Head, teachers: Tensor, beta: float, temperature: float
) -> Tensor:
    """Returns the generalized Jensen-Shannon divergence at each token, over the tokens that both heads have.

    Args:
        student: The head that learns.
        states: Its input, as (tokens, hidden).
        teacher: The head that it learns from.
        teachers: Its input at the same tokens.
        beta: 0 gives KL(teacher, student), and 1 gives KL(student, teacher).
        temperature: Divides the logits of both.
    """
    width = min(student.width, teacher.width)

    def of_chunk(own: Tensor, theirs: Tensor) -> Tensor:
        learned = (student.logits(own)[:, :width] / temperature).log_softmax(1)
        with torch.no_grad():
            taught = (teacher.logits(theirs)[:, :width].to(learned) / temperature).log_softmax(1)
        if beta in (0, 1):
            return _kl(learned, taught) if beta else _kl(taught, learned)
        mixture = torch.logaddexp(learned + math.log1p(-beta), taught + math.log(beta))
        return beta * _kl(taught, mixture) + (1 - beta) * _kl(learned, mixture)

    size = max(1, FUSED_HEAD_ELEMENTS[states.device.type] // width)
    chunks = zip(states.split(size), teachers.split(size), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """Both are log-probabilities."""
    return (first.exp() * (first - second)).sum(1)
