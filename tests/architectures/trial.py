"""Takes one model through a launch, a resume and a reload in this process, and holds it against plain peft."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from ftlaunch.data.store import IGNORE_INDEX, Examples
from ftlaunch.generation.generator import Sampling
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run import checkpoints
from ftlaunch.run.folder import RunFolder
from tests.driving import losses
from tests.generation.helpers import tokens_of
from tests.in_process import train_here

# They differ in length, two begin alike, and all are longer than the tiny models' windows.
ROWS = [
    {"prompt": "How many apples does she have now? She buys three more.", "response": "Twelve are left."},
    {"prompt": "How many apples does she have now?", "response": "She gives seven away, so there is nothing to say."},
    {"prompt": "Hello, how are you doing today? Please repeat the following words in reverse order.", "response": "No"},
]
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 2e-3


class Mismatch(AssertionError):
    pass


def try_model(model: Path, folder: Path, extra_words: list[str] = ()) -> None:
    """Raises the product's `Refusal`, a `Mismatch`, or whatever crashed."""
    run, data = RunFolder(folder / "run"), folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    words = [f"model.name={model}", f"data.path={data}", "data.eval_size=0", f"train.batch_size={len(ROWS)}"]
    # With these, Adam's first moment in a checkpoint is the step's gradient.
    words += ["train.lr=3e-3", "trainer_args.adam_beta1=0", "trainer_args.max_grad_norm=0", *extra_words]
    train_here(run.path, *words, "train.max_steps=1")
    adapter = shutil.copytree(run.model, folder / "first")
    train_here(run.path, *words, "train.max_steps=2")

    examples = Examples(run.data, "train")
    plain = _plain_model(model, adapter)
    with plain.disable_adapter(), torch.no_grad():
        before = _plain_loss(plain, examples)
    after = _plain_loss(plain, examples)
    for step, (found, expected) in enumerate(zip(losses(run.path), (before.item(), after.item()), strict=True), 1):
        if not abs(found - expected) <= LOSS_TOLERANCE * max(1, expected / 10):
            raise Mismatch(f"the loss of step {step} is {found:.6f}, and the plain model's {expected:.6f}")
    after.backward()
    _compare_gradients(plain, load_file(checkpoints.folder_of(run.checkpoints, 2) / "rank-00000.safetensors"))

    trained = TrainedRun.open(run, run.config(), step=1)
    reloaded = trained.load("tuned")
    if not abs(_plain_loss(reloaded, examples) - after) <= LOSS_TOLERANCE * max(1, after / 10):
        raise Mismatch("the reloaded checkpoint does not give the plain model's loss")
    prompts = [examples[0].input_ids[:20], examples[2].input_ids[:12]]
    tokens_of(trained.generator("tuned", reloaded), prompts, Sampling(max_new_tokens=3))


def _plain_model(model: Path, adapter: Path):
    own_class = getattr(transformers, transformers.AutoConfig.from_pretrained(model).architectures[0])
    base = own_class.from_pretrained(model, attn_implementation="eager", use_kernels=False)
    return PeftModel.from_pretrained(base, str(adapter), is_trainable=True).eval()


def _plain_loss(model, examples: Examples) -> torch.Tensor:
    """One example at a time, with no padding."""
    total, count = 0, 0
    for example in (examples[number] for number in range(len(examples))):
        ids, labels = torch.tensor([example.input_ids]), torch.tensor([example.labels])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if model.config.is_encoder_decoder:
            # As transformers' own collator does. Other models shift the labels themselves.
            if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
                inputs["decoder_input_ids"] = shift(labels=labels.clone())
            logits = model.get_base_model()(**inputs, labels=labels.clone()).logits
        else:
            logits, labels = model.get_base_model()(**inputs).logits[:, :-1], labels[:, 1:]
        total += torch.nn.functional.cross_entropy(logits[0].float(), labels[0], reduction="sum")
        count += (labels != IGNORE_INDEX).sum()
    return total / count


def _compare_gradients(plain, checkpoint: dict[str, torch.Tensor]) -> None:
    adapters = {name: weight for name, weight in plain.named_parameters() if "lora_" in name}
    typical = torch.stack([each.grad.norm() for each in adapters.values() if each.grad is not None]).median()
    for name, weight in adapters.items():
        found = checkpoint[f"optimizer/{name}/exp_avg"]
        expected = torch.zeros_like(found) if weight.grad is None else weight.grad
        if not found.any() and ".experts." not in name:  # No token may have been routed to an expert.
            raise Mismatch(f"{name} gets no gradient")
        if not (found - expected).norm() <= GRADIENT_TOLERANCE * (expected.norm() + typical):
            raise Mismatch(f"the gradient of {name} is off by {(found - expected).norm() / expected.norm():.2%}")
