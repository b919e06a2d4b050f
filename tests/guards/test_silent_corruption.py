import pytest
import torch

from ftlaunch.guards.checksums import checksums
from ftlaunch.guards.stragglers import straggler
from tests.driving import OWN_CODE, assert_same_weights, events, failures, ftlaunch, losses, train

CAUGHT = ("silent_corruption", "retry")


@pytest.fixture(scope="module")
def words(job):
    return [*job, "lora.dropout=0.1", "checkpoint.every_steps=3"]


@pytest.fixture(scope="module")
def calm(words, tmp_path_factory):
    return train(tmp_path_factory.mktemp("calm") / "run", *words)


@pytest.mark.parametrize(
    ("drill", "evidence", "from_step"),
    [
        ("crash@4,silent_corruption@4", "when it was computed again", 3),
        ("flipped_bit@5", "the frozen weight", 3),
        ("flipped_bit@10", "the frozen weight", 9),
    ],
)
@pytest.mark.release(but_first=1)
def test_a_wrong_result_changes_no_bit_of_the_run(words, calm, tmp_path, drill, evidence, from_step):
    run = train(tmp_path / "run", *words, f"recovery.drill={drill}")
    assert failures(run)[-1] == CAUGHT
    assert evidence in events(run, "failure")[-1]["message"]
    assert events(run, "attempt")[-1]["from_step"] == from_step
    assert_same_weights(run, calm)


@pytest.mark.release
def test_among_ranks_the_faulty_one_is_named_and_a_diverging_replica_is_caught(words, tmp_path):
    words = [*words, "hardware.processes=2"]
    run = train(tmp_path / "run", *words, "recovery.drill=silent_corruption@5,diverging_replica@8")
    assert failures(run) == [CAUGHT, CAUGHT]
    wrong_gradient, replica = events(run, "failure")
    assert wrong_gradient["rank"] == 1 and "on rank 1 (the CPU of " in wrong_gradient["message"]
    assert "the ranks' copies of" in replica["message"]
    assert_same_weights(run, train(tmp_path / "calm", *words))


def test_the_only_device_is_not_trusted_after_its_second_wrong_result(words, tmp_path):
    done = ftlaunch(*words, "recovery.drill=flipped_bit@2,silent_corruption@8", f"run.dir={tmp_path}", expect=1)
    assert failures(tmp_path) == [CAUGHT, ("silent_corruption", "stop")]
    assert "another machine" in done.stderr


def test_a_spike_that_repeats_is_the_data_and_its_rows_are_named(words, tmp_path):
    run = train(tmp_path / "run", *words, f"trainer={OWN_CODE}:OddStepRecipe")
    (spike,) = events(run, "warning")
    assert (spike["code"], spike["step"], len(spike["rows"]), failures(run)) == ("loss_spike", 7, 4, [])
    assert spike["rows"][0].startswith("rows.jsonl line")


def test_replaying_every_step_changes_no_weight(words, calm, tmp_path):
    run = train(tmp_path / "run", *words, f"trainer={OWN_CODE}:AlwaysReplayedRecipe")
    assert losses(run, "passes")[1:] == [2 * step for step in range(1, 10)]
    assert_same_weights(run, calm)


def test_a_recipe_that_keeps_state_is_not_taken_for_faulty_hardware(words, tmp_path):
    assert failures(train(tmp_path / "run", *words, f"trainer={OWN_CODE}:StatefulRecipe")) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_every_single_bit_changes_the_checksum(dtype):
    weight = torch.randn(5, generator=torch.manual_seed(0)).to(dtype)
    for byte in range(weight.nbytes):
        for bit in range(8):
            flipped = weight.clone()
            flipped.view(torch.uint8)[byte] ^= 1 << bit
            assert checksums({"": flipped}) != checksums({"": weight})


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.release
def test_a_straggler_is_named_once(job, tmp_path, strategy):
    words = [*job, "hardware.processes=2", f"strategy={strategy}", "train.max_steps=20", "recovery.drill=straggler@1"]
    (warning,) = events(train(tmp_path / "run", *words), "warning")
    assert (warning["code"], warning["rank"]) == ("straggler", 1)


@pytest.mark.parametrize(
    ("seconds", "tokens", "found"),
    [
        ([10, 20, 10], [5, 5, 5], (1, 2)),
        ([10, 20, 10], [5, 10, 5], None),
        ([10, 11, 10], [5, 5, 5], None),
        ([0.1, 0.3], [5, 5], None),
        ([0, 20], [0, 5], None),
    ],
    ids=["slow", "more to do", "noise", "costs nothing", "nothing to compare with"],
)
def test_who_is_a_straggler(seconds, tokens, found):
    assert straggler(seconds, tokens, elapsed=30) == found
