"""KTO, ORPO and reward models: against unmodified trl, through restarts and strategies, and in use afterwards."""

import json
from itertools import chain, product

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ftlaunch.data.batches import rows_of_step, seed_of
from ftlaunch.data.store import IGNORE_INDEX, Examples
from tests.data.helpers import write_jsonl
from tests.driving import (
    assert_same_to_rounding,
    assert_same_weights,
    events,
    failures,
    ftlaunch,
    ftlaunch_json,
    losses,
    train,
)
from tests.recipes.test_against_trl import STEPS, assert_same_training, ours, their_arguments, their_model

PAIR = {"prompt": ["a", "a"], "chosen": ["b", "b"], "rejected": ["c", "c"]}
IN_ORDER = {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}


def batches(run):
    config, examples = run.config(), Examples(run.data, "train")
    return [[examples[row] for row in rows_of_step(config, len(examples), step + 1)] for step in range(STEPS)]


def parts(example):
    start = example.labels.count(IGNORE_INDEX)
    return example.input_ids[:start], example.input_ids[start:]


@pytest.mark.parametrize(("adapter", "options"), [(True, {"undesirable_weight": 1.5}), (False, {"beta": 0.5})])
@pytest.mark.release(but_first=1)
def test_kto_equals_trl(job, tmp_path, adapter, options):
    import trl

    run, rows = ours(job, tmp_path / "run", options, "recipe=kto", f"lora.enabled={adapter}"), []
    for batch in batches(run):
        for place, example in enumerate(batch):
            prompt, answer = parts(example)
            ids = {"prompt_ids": prompt, "completion_ids": answer, "KL_completion_ids": parts(batch[place - 1])[1]}
            rows.append(ids | {"label": example.desirable})
    assert {row["label"] for row in rows} == {True, False}
    trainer = trl.KTOTrainer(
        their_model(run.config()),
        args=trl.KTOConfig(**their_arguments(run, options), **IN_ORDER),
        train_dataset=Dataset.from_dict(PAIR),
        processing_class=AutoTokenizer.from_pretrained(run.tokenizer),
    )
    trainer.train_dataset = Dataset.from_list(rows)
    assert_same_training(run, trainer)
    assert losses(run.path, "kl") == pytest.approx([step["kl"] for step in trainer.state.log_history[:STEPS]], abs=1e-3)
    assert adapter or max(losses(run.path, "kl")) > 0.1


@pytest.mark.filterwarnings("ignore:.*(experimental|remove_unused_columns)")
def test_orpo_equals_trl(job, tmp_path):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    run, rows = ours(job, tmp_path / "run", {"beta": 0.7}, "recipe=orpo"), []
    for pair in chain(*batches(run)):
        sides = {"chosen": (pair.input_ids, pair.labels), "rejected": (pair.rejected_ids, pair.rejected_labels)}
        rows.append({})
        for side, (ids, labels) in sides.items():
            rows[-1] |= {f"{side}_input_ids": ids, f"{side}_labels": labels, f"{side}_attention_mask": [1] * len(ids)}
    trainer = ORPOTrainer(
        their_model(run.config()),
        args=ORPOConfig(**their_arguments(run, {"beta": 0.7}), **IN_ORDER),
        train_dataset=Dataset.from_dict(PAIR),
        processing_class=AutoTokenizer.from_pretrained(run.tokenizer),
    )
    trainer.train_dataset = Dataset.from_list(rows)
    assert_same_training(run, trainer)


@pytest.fixture(scope="module")
def reward_run(job, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    with_margins = [json.loads(line) | {"margin": n % 3 / 2} for n, line in enumerate(rows.read_text().splitlines())]
    words = ["recipe=reward", f"data.path={write_jsonl(folder / 'pairs.jsonl', with_margins)}"]
    return ours(job, folder / "judge", {"center_rewards_coefficient": 0.1}, *words)


def test_reward_equals_trl(reward_run):
    import trl

    model = AutoModelForSequenceClassification.from_pretrained(reward_run.config().model.name, num_labels=1)
    torch.nn.init.zeros_(model.score.weight)
    torch.manual_seed(seed_of(0))
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="SEQ_CLS"))
    trainer = trl.RewardTrainer(
        model,
        args=trl.RewardConfig(**their_arguments(reward_run, {"center_rewards_coefficient": 0.1}), **IN_ORDER),
        train_dataset=Dataset.from_dict(PAIR),
        processing_class=AutoTokenizer.from_pretrained(reward_run.tokenizer),
    )
    pairs = list(chain(*batches(reward_run)))
    assert {pair.margin for pair in pairs} == {0, 0.5, 1}
    trainer.train_dataset = Dataset.from_list(
        [{"chosen_ids": e.input_ids, "rejected_ids": e.rejected_ids, "margin": e.margin} for e in pairs]
    )
    assert_same_training(reward_run, trainer)


def test_a_reward_model_is_trained_on_what_its_template_writes(reward_run, rows):
    row, tokenizer = json.loads(rows.read_text().splitlines()[0]), AutoTokenizer.from_pretrained(reward_run.model)
    chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]
    assert Examples(reward_run.data, "train")[0].input_ids == tokenizer.apply_chat_template(chat)["input_ids"]


def test_grpo_takes_a_reward_model_s_run(reward_run, job, tmp_path):
    from ftlaunch.rewards.reward_model import load_reward_model

    words = ["recipe=grpo", "grpo.num_generations=2", "grpo.max_completion_length=4", "train.max_steps=2"]
    run = train(tmp_path / "run", *job, *words, "grpo.rewards=[judge]", cwd=reward_run.path.parent)
    assert min(losses(run, "reward_std")) > 0
    assert losses(run, "rewards/judge") == pytest.approx(losses(run, "reward"))

    chat = [{"role": "user", "content": "What is 1 plus 1?"}, {"role": "assistant", "content": "2"}]
    plain = AutoPeftModelForSequenceClassification.from_pretrained(reward_run.model, num_labels=1)
    ids = AutoTokenizer.from_pretrained(reward_run.model).apply_chat_template(chat, return_tensors="pt")
    assert load_reward_model(str(reward_run.path), False, on_cpu=True)(chat, "row 1") == pytest.approx(
        plain(**ids).logits.item(), abs=1e-5
    )


def test_a_reward_model_is_evaluated_and_exported_and_scores_a_file(reward_run, rows, tmp_path):
    ftlaunch("export", reward_run.path, tmp_path / "merged")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    tokenizer, scores = AutoTokenizer.from_pretrained(tmp_path / "merged"), []
    for row, side in product(map(json.loads, rows.read_text().splitlines()), ("chosen", "rejected")):
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        scores.append(model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item())
    ftlaunch("predict", reward_run.path, rows, "-o", tmp_path / "out.jsonl")
    predicted = [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert predicted == pytest.approx(scores[::2], abs=1e-5)
    found = ftlaunch_json("eval", reward_run.path, f"data.eval_path={rows}")
    chosen, rejected = torch.tensor(scores).view(-1, 2).T
    assert found["tuned"]["loss"] == pytest.approx(-(chosen - rejected).sigmoid().log().mean().item(), abs=1e-5)
    assert found["original"]["preference_accuracy"] == 0.5
    assert "ftlaunch predict" in ftlaunch("generate", reward_run.path, "Hello", expect=2).stderr


def test_a_reward_model_scores_all_of_a_long_answer_or_says_that_it_has_not(reward_run, tmp_path):
    answers = [
        {"prompt": "Why?", "answer": "so " * length + end} for length, end in ((30, "yes"), (30, "no"), (9000, ""))
    ]
    file, out = write_jsonl(tmp_path / "long.jsonl", answers), tmp_path / "out.jsonl"
    done = ftlaunch("predict", reward_run.path, file, "-o", out)
    first, second, third = (json.loads(line)["prediction"] for line in out.read_text().splitlines())
    assert first != second and third is None
    assert "line 3 is longer than" in done.stderr and "have them cut with data.max_length" in done.stderr
    assert (
        "line 1 is longer than data.max_length"
        in ftlaunch("predict", reward_run.path, file, "-o", out, "data.max_length=40").stderr
    )


def test_the_two_kinds_of_model_are_not_mistaken(reward_run, job, tiny):
    words = ["plan", *job, "recipe=grpo", "grpo.num_generations=2"]
    assert "is not a reward model" in ftlaunch(*words, f"grpo.rewards=[{tiny()}]", expect=2).stderr
    assert "is a reward model" in ftlaunch(*words, f"model.name={reward_run.model}", expect=2).stderr


@pytest.mark.parametrize("words", [["recipe=kto"], ["recipe=orpo"], ["recipe=reward", "lora.enabled=false"]])
@pytest.mark.release
def test_restarts_and_strategies_change_nothing(job, tmp_path, words):
    words = [*job, *words, "train.max_steps=5", "train.lr=1e-3", "checkpoint.every_steps=2"]
    plain = train(tmp_path / "plain", *words)
    killed = train(tmp_path / "killed", *words, "recovery.drill=cuda_fault@4")
    assert failures(killed) == [("cuda_fault", "retry")]
    assert_same_weights(killed, plain)
    sharded = train(tmp_path / "fsdp", *words, "strategy=fsdp", "hardware.processes=2", "train.micro_batch_size=1")
    assert_same_to_rounding(sharded, plain)
    before, after = events(plain, "eval")
    assert after["loss"] < before["loss"]
    scores = ftlaunch_json("eval", plain, "eval.max_new_tokens=1")
    if "recipe=kto" not in words:
        accuracies = [scores[side]["preference_accuracy"] for side in ("original", "tuned")]
        assert accuracies == [before["accuracy"], after["accuracy"]]
    else:
        assert (scores["rows"], scores["turns"], scores["tuned"]["reward_accuracy"]) == (8, 4, after["accuracy"])
