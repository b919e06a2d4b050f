"""Fails when an upgrade moves something that we reach below a public API."""

import inspect
import subprocess
import sys

import pytest
from transformers import Trainer
from trl import DPOTrainer, GRPOTrainer


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (Trainer._get_grad_norm, ["model", "grad_norm"]),
        (GRPOTrainer._generate_and_score_completions, ["inputs"]),
        (GRPOTrainer._tokenize_prompts, ["prompts"]),
        (GRPOTrainer._generate_single_turn, ["prompt_ids"]),
        (GRPOTrainer._compute_loss, ["model", "inputs"]),
        (DPOTrainer._compute_loss, ["model", "inputs", "return_outputs"]),
    ],
)
def test_signatures(function, parameters):
    assert list(inspect.signature(function).parameters)[1 : len(parameters) + 1] == parameters


def test_the_gradient_norm_is_taken_before_the_update():
    loop = inspect.getsource(Trainer._run_epoch)
    assert loop.index("self.training_step(") < loop.index("self._get_grad_norm(") < loop.index("self.optimizer.step()")


@pytest.mark.parametrize("function", [GRPOTrainer._get_per_token_logps_and_entropies, DPOTrainer._compute_loss])
def test_trl_asks_for_scores_as_the_scorer_expects(function):
    assert "labels=labels, fused_lm_head=True" in inspect.getsource(function)


def test_an_unquantized_adapter_does_not_import_bitsandbytes(tiny):
    script = (
        "import sys; from ftlaunch.model.loading import Config, add_adapter, load_weights;"
        "add_adapter(load_weights(sys.argv[1], Config(), 'auto'), Config(), []);"
        "assert 'bitsandbytes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tiny()], check=True)
