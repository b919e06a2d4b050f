"""Fails when an upgrade moves something that we reach below a public API."""

import inspect
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Gemma3Config, Trainer
from transformers.integrations import moe
from transformers.modeling_layers import GradientCheckpointingLayer
from trl import DPOTrainer, GRPOTrainer


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (Trainer._prepare_for_training, ["max_steps", "train_dataloader", "resume_from_checkpoint"]),
        (Trainer._clip_grad_norm, ["model"]),
        (Trainer._get_grad_norm, ["model", "grad_norm"]),
        (
            GRPOTrainer._get_per_token_logps_and_entropies,
            ["model", "input_ids", "attention_mask", "logits_to_keep", "batch_size"],
        ),
        (GRPOTrainer._compute_loss, ["model", "inputs"]),
        (DPOTrainer._compute_loss, ["model", "inputs", "return_outputs"]),
    ],
)
def test_signatures(function, parameters):
    assert list(inspect.signature(function).parameters)[1 : len(parameters) + 1] == parameters


def test_the_trainer_prepares_itself_before_its_loop_and_inside_it_only_as_we_do():
    assert "self._inner_training_loop" in inspect.getsource(Trainer.train)
    assert "self._prepare_for_training(" in inspect.getsource(Trainer._inner_training_loop)


def test_trl_switches_checkpointing_off_through_the_function_that_we_replace():
    assert DPOTrainer.__module__ == "trl.trainer.dpo_trainer"
    assert re.search(r"\sdisable_gradient_checkpointing\(", inspect.getsource(DPOTrainer._compute_loss))
    assert "disable_gradient_checkpointing" not in inspect.getsource(GRPOTrainer._compute_loss)


def test_private_attributes_of_models(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    assert model._supports_sdpa and model._supports_flash_attn and model._supports_attention_backend
    assert (model.config._attn_implementation, set(model._no_split_modules)) == ("sdpa", {"LlamaDecoderLayer"})
    assert Gemma3Config in AutoModelForImageTextToText._model_mapping


def test_experts_and_checkpoints_go_through_what_we_replace():
    assert "_grouped_mm(input, weight, offs=offs)" in inspect.getsource(moe._grouped_linear)
    assert "self.config._experts_implementation" in inspect.getsource(moe.use_experts_implementation)
    assert "self._gradient_checkpointing_func(partial(" in inspect.getsource(GradientCheckpointingLayer)


@pytest.mark.parametrize("function", [GRPOTrainer._get_per_token_logps_and_entropies, DPOTrainer._compute_loss])
def test_trl_asks_for_scores_as_the_scorer_expects(function):
    assert "labels=labels, fused_lm_head=True" in inspect.getsource(function)


@pytest.mark.release
def test_an_unquantized_adapter_does_not_import_bitsandbytes(tiny):
    """Importing it starts CUDA where there is a driver, and no worker could then be a fork of the standby."""
    script = (
        "import sys, ftlaunch.worker.session; from ftlaunch.model.loading import Config, add_adapter, load_weights;"
        "add_adapter(load_weights(sys.argv[1], Config(), 'auto'), Config(), []);"
        "assert 'bitsandbytes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tiny()], check=True)


def test_torch_says_whether_a_fork_may_use_cuda():
    assert torch.cuda._is_in_bad_fork() is False
