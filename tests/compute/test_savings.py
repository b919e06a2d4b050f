"""What the savings leave out of a pass. `test_fast_paths.py` holds their gradients against the plain path."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ftlaunch.compute import fused_residuals, limits
from ftlaunch.compute.checkpointing import enable_checkpointing
from ftlaunch.compute.fused_experts import fuse_experts
from ftlaunch.compute.fused_head import head_log_probs
from ftlaunch.compute.fused_norms import fuse_norms
from ftlaunch.compute.scoring import Scorer
from ftlaunch.compute.shared_inputs import share_inputs
from ftlaunch.compute.token_rows import use_token_rows
from ftlaunch.config.schema import Config
from ftlaunch.model.describe import describe_model
from ftlaunch.model.loading import add_adapter, load_weights
from tests.compute.helpers import adapted, assert_same, fast_loss, gradients, plain_loss, speed_up


class Calls(TorchDispatchMode):
    """Lists each operator with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        shapes = [tuple(each.shape) for each in arguments if isinstance(each, torch.Tensor)]
        self.calls.append((operator.name().partition("::")[2], shapes))
        return operator(*arguments, **options or {})


def calls_of_a_pass(model):
    with Calls() as mode:
        gradients(model, fast_loss(model))
    return mode.calls


def test_a_selective_checkpoint_attends_once_and_a_tile_is_not_computed_thrice(tiny):
    model, shape = adapted(tiny(intermediate_size=96))
    scorer = speed_up(model, shape)
    scorer.attention = "side by side"
    scorer.trims_last_layer = False
    counts = []
    for keeps_attention, scorer.tile_tokens in ((False, 0), (True, 100)):
        enable_checkpointing(model.train(), keeps_attention=keeps_attention)
        calls = calls_of_a_pass(model)
        gates = sum(name == "silu" for name, _ in calls)
        counts.append((Counter(name for name, _ in calls)["_scaled_dot_product_flash_attention_for_cpu"], gates))
    # In each of two layers, the activation is computed forward, again for the states, and for its slope.
    assert counts == [(4, 6), (2, 6)]


def test_a_tiled_block_keeps_nothing_of_its_width(tiny):
    model, shape = adapted(tiny(intermediate_size=96))
    scorer = speed_up(model, shape)
    kept = []
    for scorer.tile_tokens in (0, 4):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each, shapes=shapes: shapes.append(each.shape), id):
            fast_loss(model)
        kept.append(sum(size[-1] == 96 and size[0] not in (16, 64) for size in shapes))  # Those are weights.
    assert kept == [4, 0]


def test_queries_keys_and_values_share_their_adapters_first_product(tiny):
    model, shape = adapted(tiny())
    speed_up(model, shape)
    ranks = Counter(shapes[1][1] for name, shapes in calls_of_a_pass(model) if name == "mm.out" and shapes[1][0] == 64)
    assert ranks[3 * 16] == 1  # The last layer's queries are for fewer tokens.


def test_projections_of_different_inputs_are_not_joined(tiny):
    model = load_weights(str(tiny()), Config(), torch.float32)
    model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, given: 2 * given[0])
    assert share_inputs(Scorer(model)) == [False, True]


def test_experts_that_compute_something_else_are_left_alone(tiny):
    model, _ = adapted(tiny("mixtral"))
    experts = model.get_base_model().model.layers[1].mlp.experts
    experts._apply_gate = lambda both: experts.act_fn(both.chunk(2, -1)[0].clamp(max=1)) * both.chunk(2, -1)[1]
    expected = plain_loss(model)
    expected_gradients = gradients(model, expected)
    assert fuse_experts(Scorer(model.get_base_model())) == [True, False]
    assert_same(model, fast_loss(model), expected, expected_gradients)


@pytest.mark.parametrize(("architecture", "is_fused"), [("llama", True), ("mixtral", True), ("granite", False)])
def test_fused_residuals_equal_the_plain_path_or_are_left_out(tiny, monkeypatch, architecture, is_fused):
    calls = []
    eager = fused_residuals._added_backward.eager
    monkeypatch.setattr(fused_residuals._added_backward, "run", lambda *given: calls.append(1) or eager(*given))
    model, _ = adapted(tiny(architecture, **{} if is_fused else {"residual_multiplier": 0.9}))
    expected = plain_loss(model)
    expected_gradients = gradients(model, expected)
    scorer = Scorer(model.get_base_model())
    assert all(fuse_norms(scorer)) and fused_residuals.fuse_residuals(scorer) == [is_fused] * 2
    calls.clear()
    assert_same(model, fast_loss(model), expected, expected_gradients)
    enable_checkpointing(model.train())
    assert_same(model, fast_loss(model), expected, expected_gradients)
    assert len(calls) == 6 * is_fused  # The first norm's input takes no gradient.


@pytest.mark.parametrize(("architecture", "tied"), [("llama", False), ("llama", True), ("gemma3", True)])
def test_trained_token_rows_go_through_the_fused_head_without_a_copy_of_the_table(tiny, architecture, tied):
    folder = str(tiny(architecture, tie_word_embeddings=tied))
    model = load_weights(folder, Config(), torch.float32)
    model = add_adapter(model, Config(), [7, 21, 300, model.config.get_text_config().pad_token_id]).eval()
    for name, weight in model.named_parameters():
        if "trainable_tokens_delta" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    expected = plain_loss(model)
    expected_gradients = gradients(model, expected)
    assert use_token_rows(model) == [True, True]
    assert speed_up(model, describe_model(Config(), folder)).fused_head
    assert_same(model, fast_loss(model), expected, expected_gradients)
    table = tuple(model.get_input_embeddings().weight.shape)
    assert [name for name, shapes in calls_of_a_pass(model) if name == "index_copy" and shapes[0] == table] == []
    with model.disable_adapter():
        torch.testing.assert_close(fast_loss(model), plain_loss(model))


@pytest.mark.parametrize(("is_wide", "rows", "columns"), [(False, 64, 128), (True, 1024, 1920)])
def test_the_heads_chunks_are_aligned_and_wide_where_the_plan_has_room(monkeypatch, is_wide, rows, columns):
    monkeypatch.setitem(limits.FUSED_HEAD_ELEMENTS, "cpu", 2048 * 70)
    weight, hidden = torch.randn(2048, 4, requires_grad=True), torch.randn(1077, 4)
    with Calls() as mode:
        head_log_probs(hidden, weight, None, torch.arange(1077), 1.0, is_wide=is_wide).sum().backward()
    products = [shapes for name, shapes in mode.calls if name == "mm"]
    assert products[0] == [(rows, 4), (4, 2048)]
    assert [(1077, 4), (4, columns)] in products
