"""The rules that read a run's losses."""

import random

import pytest

from ftlaunch.run.learning import LossRange, judge_evaluations

# SmolLM2-135M-Instruct. The first ends far under its start, as a ruined model does; the second recovers by itself.
RUINED = "6.98 7.55 4.18 12.25 13.88 12.41 10.26 14.26 8.83 7.14 7.87 6.69 7.18 5.64 5.27 4.85 4.45 3.96 3.58 3.59"
BUMPY = (
    "4.47 4.88 4.98 3.54 2.47 2.39 2.95 2.49 2.27 1.64 2.08 1.72 2.05 1.55 1.70 0.87 1.54 0.64 0.63 2.85 2.58 2.38 "
    "1.52 1.43 0.96 0.78 1.41 0.86 1.28 1.35 1.96 1.02 0.95 0.91 0.71 0.70 0.55 1.09 1.00 0.51 1.19 0.49 0.79 1.50"
)


def first_alarm(losses):
    """The step at which the loss has left its range, and the last sound step."""
    watched = LossRange()
    for step, loss in enumerate(map(float, losses), 1):
        watched.add(step, loss)
        if watched.has_left():
            return step, watched.sound_step
    return None


@pytest.mark.parametrize(
    ("losses", "alarm"),
    [
        (RUINED.split(), (7, 2)),
        (BUMPY.split(), None),
        ([7] * 3 + [0.1] * 50 + [4] * 30, (65, 52)),
        ([2] * 30 + [30] + [2] * 30, None),
        ([2] * 30 + [9, 8, 6] + [2] * 30, None),
        ([2] * 30 + [2 + step / 100 for step in range(500)], (135, 130)),
    ],
    ids=["ruined", "bumpy", "late, and under its start", "one odd step", "a spike that heals", "a slow rise"],
)
def test_which_losses_have_left_their_range(losses, alarm):
    assert first_alarm(losses) == alarm


@pytest.mark.release
def test_noisy_learning_seldom_even_asks_for_proof():
    noise = random.Random(0)
    runs = [[(0.3 + 4 * 0.98**step) * noise.lognormvariate(0, 0.3) for step in range(400)] for _ in range(20)]
    assert sum(first_alarm(losses) is not None for losses in runs) <= 1


@pytest.mark.parametrize(
    ("held_out", "kept", "codes"),
    [
        ({0: 5, 20: 1}, 20, []),
        ({0: 5, 20: 5}, 20, ["not_learning"]),
        ({0: 5, 2: 5}, 2, []),
        ({0: 5, 10: 1, 20: 2}, 20, ["overfitting"]),
        ({0: 5, 10: 1, 20: 2}, 10, []),
        ({0: 5, 10: 5.2, 20: 9}, 10, ["worse_than_original"]),
        ({0: 5, 20: 9}, 20, ["worse_than_original", "overfitting"]),
    ],
)
def test_what_is_said_about_the_weights_that_are_kept(held_out, kept, codes):
    training = LossRange(first=[(1, 5)], recent=[(20, 0.5)])
    evaluations = {step: {"loss": loss} for step, loss in held_out.items()}
    assert [finding.code for finding in judge_evaluations(evaluations, kept, training, 1e-4)] == codes
