"""Runs a model on a few tokens, to learn what its config does not say: whether it is causal, and which layers count."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from ftlaunch.common.patching import replaced
from ftlaunch.failures.diagnosis import diagnose_exception
from ftlaunch.findings import Refusal, refuse
from ftlaunch.model.layers import linear_layers
from ftlaunch.model.score_models import gives_scores, head_of

PAST = 6
FUTURE = 7
LARGEST_LEAK = 1e-4
"""In a causal model the future's gradient is zero in any precision. This share of the past's allows for noise."""
LARGEST_FP32_ERROR = 2e-3
"""As a share of the typical logit."""
EXPERT_NUMBER = re.compile(r"(?<=expert[._])\d+|(?<=experts\.)\d+")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Probe:
    sees_future: bool
    adaptable: frozenset[str]
    """The linear layers that an adapter would take effect on, and get a gradient from."""
    unreached: frozenset[str]
    """The trainable weights that got no gradient."""
    skips_layers: bool
    """Which layers run differs between passes: by LayerDrop, or among experts that are modules of their own."""

    def may_skip(self, adapted: Iterable[str] | None) -> bool:
        """Whether a pass may leave out some adapters on these layers, or, for None, some weights of full training."""
        return self.skips_layers or bool(self.unreached if adapted is None else set(adapted) - self.adaptable)


def probe_model(model: Any, device: torch.device) -> Probe:
    """Makes a forward and backward pass in training mode. Weights and random state stay as they were.

    A tap is a zero that is added to a layer's output: its gradient says whether the predictions depend on that output.
    In 16 bits, comparing two passes would mistake rounding, or a change of expert, for a look at the future.
    Call it before peft, and under FSDP on every rank.
    """
    layers = dict(linear_layers(model))
    ids = _ordinary_tokens(model, device)
    layer_taps: list[tuple[str, Tensor]] = []
    token_taps: list[tuple[Tensor, Tensor]] = []
    dropping = [each for each in model.modules() if getattr(each, "layerdrop", 0)]
    with _rehearsal(model), ExitStack() as hooks:
        for module in dropping:
            hooks.enter_context(replaced(module, "layerdrop", 0.0))
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(_tap_layer, layer_taps, name)))
        for table in _token_tables(model):
            hooks.enter_context(table.register_forward_hook(partial(_tap_tokens, token_taps)))
        with _refusing_errors(model):
            loss = _logits(model, ids)[0, :PAST].float().log_softmax(-1)[:, int(ids[0, 0])].sum()
            reached = _leaves(loss)
            sees_future = _depends_on_future(loss, ids[0], token_taps)
        hooks.close()
        sees_future = sees_future or _depends_on_length(model.eval(), ids)
    # The experts that these few tokens were not routed to are like those that they were.
    kinds = {EXPERT_NUMBER.sub("*", name) for name, tap in layer_taps if id(tap) in reached}
    adaptable = frozenset(name for name in layers if EXPERT_NUMBER.sub("*", name) in kinds)
    unreached = (name for name, each in model.named_parameters() if each.requires_grad and id(each) not in reached)
    skips_layers = bool(dropping) or any(map(EXPERT_NUMBER.search, adaptable))
    return Probe(sees_future, adaptable, frozenset(unreached), skips_layers)


def attends_both_ways(empty: Any) -> bool:
    """Whether a decoder on the meta device makes its first call of SDPA with no mask of any kind.

    That much shows before any weights are fetched. False proves nothing: `probe_model` has the last word.
    """
    if empty.config.is_encoder_decoder or empty.config._attn_implementation != "sdpa":
        return False
    watcher = _FirstAttention()
    # The watcher ends the pass, and so does any model that needs a tensor's values before it attends.
    with suppress(Exception), torch.no_grad(), watcher:
        empty(input_ids=_ordinary_tokens(empty, torch.device("meta")), use_cache=False)
    return watcher.is_unmasked


def not_causal(model: Any) -> Refusal:
    message = (
        f"this {model.config.model_type} model's attention is not causal: its predictions depend on the tokens "
        "after them, so it would learn from the answer itself and could not generate"
    )
    fix = "name a decoder (Llama, Qwen, GPT-2) or an encoder-decoder (T5)"
    if getattr(model.config, "is_decoder", None) is False:
        fix += '; or, to retrain this encoder as a decoder, set "is_decoder": true in its config.json'
    return refuse("model", message, fix)


class _FirstAttention(TorchFunctionMode):
    is_unmasked = False

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return function(*arguments, **options or {})
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        call = dict(zip(names, arguments, strict=False)) | (options or {})
        is_over_tokens = call["query"].shape[-2] == call["key"].shape[-2] == PAST + FUTURE
        self.is_unmasked = is_over_tokens and call.get("attn_mask") is None and not call.get("is_causal")
        raise NotImplementedError("nothing after the first attention is needed")


def _ordinary_tokens(model: Any, device: torch.device) -> Tensor:
    """Returns one row of distinct ids, none of which stands for padding or an image."""
    settings = vars(model.config) | vars(model.config.get_text_config())
    special = [value for name, value in settings.items() if name.endswith(("token_id", "token_index"))]
    ordinary = (token for token in range(5, len(model.get_input_embeddings().weight)) if token not in special)
    return torch.tensor([list(islice(ordinary, PAST + FUTURE))], device=device)


def _logits(model: Any, ids: Tensor) -> Tensor:
    inputs = {"input_ids": ids}
    if gives_scores(model):  # It gives one score for a row, so the states before its head stand in.
        states: list[Tensor] = []
        with head_of(model).register_forward_hook(lambda _head, given, output: states.append(given[0] + output)):
            model(**inputs, attention_mask=torch.ones_like(ids), use_cache=False)
        return states[0]
    if model.config.is_encoder_decoder:  # Only the decoder is given the future.
        inputs = {"input_ids": ids[:, :PAST], "decoder_input_ids": ids}
    logits: Tensor = model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False).logits
    if logits.shape[:-1] != ids.shape:
        raise ValueError(f"{ids.shape[1]} tokens give logits of shape {tuple(logits.shape)}")
    return logits


@contextmanager
def _rehearsal(model: Any) -> Iterator[None]:
    """Enters training mode, where layers may take another path, and afterwards undoes its traces."""
    was_training = model.training
    buffers = [(each, each.clone()) for each in model.buffers() if each.is_floating_point()]
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    try:
        with torch.random.fork_rng(sorted(gpus), device_type="cuda"), torch.enable_grad():
            model.train()
            yield
    finally:
        model.train(was_training).zero_grad()  # Reversible layers give their weights gradients unasked.
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)


@contextmanager
def _refusing_errors(model: Any) -> Iterator[None]:
    """Makes an error a refusal, unless its cause is known: a lack of memory is for the supervisor to handle."""
    try:
        yield
    except Exception as problem:
        if (found := diagnose_exception(problem)).cause != "unknown":
            raise
        log.exception("the probe failed")
        message = f"this {model.config.model_type} model fails on a few tokens of plain text: {found.evidence}"
        fix = "if it needs other inputs than text, name a text model; otherwise read the traceback in the log"
        if getattr(model, "is_quantized", False):
            fix = "some models' code cannot use quantized weights: try model.quantization=none"
        raise refuse("model", message, fix) from problem


def _token_tables(model: Any) -> list[torch.nn.Embedding]:
    """Returns the token embeddings. An encoder-decoder may have one for each side."""
    sizes = {len(each.weight) for each in (model.get_input_embeddings(), head_of(model))}
    return [each for each in model.modules() if isinstance(each, torch.nn.Embedding) and len(each.weight) in sizes]


def _tap_tokens(taps: list[tuple[Tensor, Tensor]], _table: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not inputs or inputs[0].shape != output.shape[:-1]:
        return output
    taps.append((inputs[0], torch.zeros_like(output, requires_grad=True)))
    return output + taps[-1][1]


def _tap_layer(taps: list[tuple[str, Tensor]], name: str, layer: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
    """Taps a layer that maps its inputs to its outputs as an adapter would. Some subclasses of `Linear` do not."""
    widths = (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
    if not (inputs and isinstance(output, Tensor) and (inputs[0].shape[-1], output.shape[-1]) == widths):
        return output
    if not inputs[0].is_floating_point():
        raise TypeError(f"it rounds the inputs of {name} to {inputs[0].dtype}, the type of the quantized weights")
    taps.append((name, output.new_zeros((), requires_grad=True)))
    return output + taps[-1][1]


def _leaves(loss: Tensor) -> set[int]:
    """Returns the `id` of each tensor that a backward pass would give a gradient."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _depends_on_future(loss: Tensor, ids: Tensor, taps: list[tuple[Tensor, Tensor]]) -> bool:
    gradients = torch.autograd.grad(loss, [tap for _, tap in taps], materialize_grads=True) if taps else []
    past, future = (
        sum(
            float(gradient[torch.isin(tokens, part.to(tokens))].float().abs().sum())
            for (tokens, _), gradient in zip(taps, gradients, strict=True)
        )
        for part in ids.split([PAST, FUTURE])
    )
    return future > LARGEST_LEAK * past


@torch.no_grad()
def _depends_on_length(model: Any, ids: Tensor) -> bool:
    """Whether predictions change with the number of tokens that follow. No gradient shows that, and only fp32 can."""
    if not _is_true_fp32(model, ids.device):
        return False
    # Rounding may send a token to another expert, but not in each of several rows.
    rows = torch.cat([ids.roll(shift, 1) for shift in range(4)])
    alone = _logits(model, rows[:, :PAST])
    followed = _logits(model, rows)[:, :PAST]
    errors = (alone - followed).abs().amax((1, 2))
    return bool(errors.min() > LARGEST_FP32_ERROR * alone.abs().median())


def _is_true_fp32(model: Any, device: torch.device) -> bool:
    """Whether products keep all of fp32's bits. A GPU's kernels may use TF32 unasked, and oneDNN can be set to bf16."""
    if device.type != "cpu" or model.dtype != torch.float32 or getattr(model, "is_quantized", False):
        return False
    matrix = torch.linspace(1, 2, 64 * 64).view(64, 64)
    return torch.allclose((matrix @ torch.eye(64)).float(), matrix, rtol=1e-6, atol=0)
