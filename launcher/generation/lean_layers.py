"""Forms of a decoder's attention, feed-forward blocks and norms that take a third of the launches.

They stand in for the model's own for one session. Each does so only where it has given that module's own result.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor

from ftlaunch.common.patching import replaced
from ftlaunch.compute.fused_lora import INT8_ROUNDING
from ftlaunch.compute.fused_norms import proven_norm
from ftlaunch.compute.proving import is_close, rounding_of
from ftlaunch.generation.projections import Projections, is_projection, product
from ftlaunch.generation.proofs import UNSUPPORTED
from ftlaunch.generation.slot_attention import AttentionCall, RecordingPass, current_pass
from ftlaunch.model import internals
from ftlaunch.model.sites import GATED_PARTS, ROTARY_FUNCTION

Forward = Callable[..., Any]
MakeProjections = Callable[[list[Any]], Projections]
ATTENTION_PARTS = {"q_proj", "k_proj", "v_proj", "o_proj"}
HEAD_NORMS = {"q_norm", "k_norm"}
TRIAL_POSITIONS = (1, 7, 50)
ROUNDINGS = 2
"""A module rounds more often than the single kernel for which `rounding_of` allows."""


class LeanAttention:
    """Llama's attention: queries, keys and values from one product, and one more product that rotates them."""

    def __init__(self, call: AttentionCall, make_projections: MakeProjections) -> None:
        module = self._module = call.module
        self._scale = call.scale
        self._window = call.window
        self._width = call.key.shape[-1]
        self._heads = [call.query.shape[1], call.key.shape[1]]
        self._inputs = make_projections([module.q_proj, module.k_proj, module.v_proj])
        self._output = make_projections([module.o_proj])
        self._apply_rotary = getattr(sys.modules[type(module).__module__], ROTARY_FUNCTION)

    def __call__(self, hidden_states: Tensor, position_embeddings: Any, **_: Any) -> tuple[Tensor, None]:
        module = self._module
        heads = self._inputs(hidden_states).unflatten(-1, (-1, self._width))
        both, value = heads.split([sum(self._heads), self._heads[1]], 2)
        if hasattr(module, "q_norm"):
            query, key = both.split(self._heads, 2)
            both = torch.cat([module.q_norm(query), module.k_norm(key)], 2)
        query, key = self._rotated(both, *position_embeddings)
        output = current_pass.get().attend(module, query, key, value.transpose(1, 2), self._scale, self._window)
        return self._output(output.flatten(2)), None

    def _rotated(self, both: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """Takes (sequences, tokens, heads, width), and returns queries and keys with the heads first."""
        if both.shape[1] > 1:
            return tuple(self._apply_rotary(*both.transpose(1, 2).split(self._heads, 1), cos, sin))
        memo = current_pass.get().memo
        if id(cos) not in memo:
            # The rotation is linear, so the model's own function turns the identity into each position's matrix.
            identity = torch.eye(self._width, dtype=cos.dtype, device=cos.device).expand(len(cos), -1, -1)[:, :, None]
            memo[id(cos)] = self._apply_rotary(identity, identity, cos, sin)[0][:, :, 0].to(both.dtype)
            memo["in use", id(cos)] = cos
        return tuple(both[:, 0].bmm(memo[id(cos)])[:, :, None].split(self._heads, 1))


class LeanFeedForward:
    """A gated block whose gate and up projections are one product."""

    def __init__(self, block: Any, make_projections: MakeProjections) -> None:
        self._activation = block.act_fn
        self._inputs = make_projections([block.gate_proj, block.up_proj])
        self._output = make_projections([block.down_proj])

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self._inputs(x).split(self._inputs.widths, -1)
        return self._output(self._activation(gate) * up)


class LeanLayers:
    """Finds the modules of a model that have a lean form. Make it and use it while the model attends by slots."""

    def __init__(
        self, model: Any, calls: list[AttentionCall], device: torch.device, make_projections: MakeProjections
    ) -> None:
        self._make_projections = make_projections
        self._makers: dict[Any, Callable[[MakeProjections], Forward]] = {}
        self._head: Any = model.get_output_embeddings() if device.type == "cpu" else None
        self._norms = {module: form for module in model.modules() if (form := _lean_norm(module))}
        candidates: dict[Any, Callable[[MakeProjections], Forward]] = {
            call.module: partial(LeanAttention, call) for call in calls if _has_parts(call.module, ATTENTION_PARTS)
        }
        blocks = [module for module in model.modules() if _has_parts(module, GATED_PARTS - {"act_fn"})]
        candidates |= {block: partial(LeanFeedForward, block) for block in blocks}

        with ExitStack() as hooks:
            inputs: dict[Any, tuple[Any, Any]] = {}
            for module in candidates:
                hook = module.register_forward_pre_hook(
                    lambda each, *given: inputs.update({each: given}), with_kwargs=True
                )
                hooks.enter_context(hook)
            positions = torch.tensor(TRIAL_POSITIONS, device=device)[:, None]
            RecordingPass().logits(model, positions, positions)
        for module, given in inputs.items():
            if self._reproduces(module, candidates[module], *given):
                self._makers[module] = candidates[module]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Puts the lean forms in place, on the weights as they are now."""
        forms = self._norms | {module: make(self._make_projections) for module, make in self._makers.items()}
        if internals.is_plain_linear(self._head) and self._head.weight.dtype == torch.float32:
            forms[self._head] = partial(_head_on_cpu, self._head)
        with ExitStack() as stack:
            for module, form in forms.items():
                stack.enter_context(replaced(module, "forward", form))
            yield

    def _reproduces(
        self, module: Any, make: Callable[[MakeProjections], Forward], arguments: Any, options: dict[str, Any]
    ) -> bool:
        """Compares the outputs, and the queries and keys on the way there."""
        options = dict(options)
        x = arguments[0] if arguments else options.pop("hidden_states")
        if len(arguments) > 1 or x.shape[:-1] != (len(TRIAL_POSITIONS), 1):
            return False  # One of a mixture's experts gets only some of the tokens.
        # Large enough to reach the limits at which some models clamp, and in fp16 small enough not to overflow.
        x = torch.cat([x[:1] * (3 if x.dtype == torch.float16 else 30), x[1:]])

        def results(forward: Forward) -> list[Tensor]:
            recording = RecordingPass()
            with recording.under_way():
                output = forward(x, **options)
            states = [each for call in recording.calls for each in (call.query, call.key)]
            return [row for each in (output[0] if isinstance(output, tuple) else output, *states) for row in each]

        try:
            found = results(make(self._make_projections))
        except torch.OutOfMemoryError:
            raise
        except UNSUPPORTED:
            return False
        wanted = results(module.forward)
        rounding = ROUNDINGS * rounding_of(found[0].dtype)
        if any(each.dtype == torch.int8 for each in module.parameters()):
            rounding = max(rounding, ROUNDINGS * INT8_ROUNDING)
        return len(found) == len(wanted) and all(map(partial(is_close, rounding=rounding), found, wanted))


def _head_on_cpu(head: Any, x: Tensor) -> Tensor:
    logits: Tensor = product(x.flatten(0, -2), head.weight).unflatten(0, x.shape[:-1])
    return logits if head.bias is None else logits + head.bias


def _has_parts(module: Any, projections: set[str]) -> bool:
    parts = dict(module.named_children())
    has_only_those = projections <= parts.keys() <= projections | HEAD_NORMS | {"act_fn"}
    return has_only_those and all(is_projection(parts[name]) for name in projections)


def _lean_norm(module: Any) -> Forward | None:
    """Returns a norm's fused form, unless training has installed one already."""
    return None if "forward" in vars(module) else proven_norm(module) or None


@contextmanager
def token_rows_merged(model: Any) -> Iterator[None]:
    """Writes the rows of trained tokens into a copy of their embedding once. peft would do so for every token."""
    with ExitStack() as stack:
        merged: dict[int, Tensor] = {}
        for layer in model.modules():
            if isinstance(layer, TrainableTokensLayer) and not layer.disable_adapters:
                weight = id(layer.base_layer.weight)
                if weight not in merged:
                    merged[weight] = layer.get_merged_weights(layer.active_adapters)
                stack.enter_context(replaced(layer, "get_merged_weights", lambda _, own=merged[weight]: own))
        yield
