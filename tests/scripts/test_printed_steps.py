"""Steps and losses from what a loop prints."""

import io
import math
import re

import pytest
from tqdm import tqdm

from ftlaunch.supervisor.loss_watch import LossWatch
from ftlaunch.supervisor.printed_steps import PrintedSteps
from ftlaunch.supervisor.progress_lines import read_line

REPORTS = {
    "step 12 loss 2.5": (12, 2.5),
    "Step: 1,200/5,000 | Loss: 2.5 | LR: 1.0e-04": (1200, 2.5),
    "iter 12: loss 2.5000, time 31.2ms, mfu 12.00%": (12, 2.5),
    "step 12: train loss 2.5, val loss 3.1": (12, 2.5),
    "step=12 val_loss=3.1 train_loss=2.5": (12, 2.5),
    "2026-01-05 10:11:12,345 - INFO - [rank0] global_step=12, loss=tensor(2.5000, grad_fn=<NllLossBackward0>)": (
        12,
        2.5,
    ),
    "{'loss': '2.5', 'grad_norm': '1.2', 'epoch': '0.4', 'step': 12}": (12, 2.5),
    '{"train/global_step": 12, "train/loss": 2.5e0, "train/aux_loss": 0.1}': (12, 2.5),
    "Epoch [2/5], Step [12/600], Loss: 2.5": (12, 2.5),
    "Epoch: [3][ 12/391]  Time 0.1 (0.2)  Loss 2.5 (2.7)": (12, 2.5),
    "Train Epoch: 1 [640/60000 (1%)]\tLoss: 2.500000": (640, 2.5),
    "loss: 2.500000  [   12/60000]": (12, 2.5),
    "| epoch   1 |    12/ 2983 batches | lr 20.00 | ms/batch 12.50 | loss  2.5 | ppl 12.2": (12, 2.5),
    " iteration       12/    1000 | consumed samples: 96 | loss scale: 1.0 | lm loss: 2.500000E+00 |": (12, 2.5),
    "\x1b[31mstep: 12  \x1b[32mloss:  2.5000  \x1b[33mmemory: 1.2GiB\x1b[39m": (12, 2.5),
    "Epoch 0:  12%|█▏   | 12/100 [00:01<00:07, 11.2it/s, v_num=0, train_loss_step=2.500, val_loss=3.1]": (12, 2.5),
    "Epoch 0/9 ━━━━━━━ 12/100 0:00:01 • 0:00:07 11.20it/s v_num: 0.000 train_loss: 2.500": (12, 2.5),
    "1|12|Loss: 2.5:  12%|█▏   | 12/100 [00:01<00:07,  1.2s/it]": (12, 2.5),
    "12/100 ━━━━━━━━ 3s 30ms/step - accuracy: 0.5 - loss: 2.5": (12, 2.5),
    "batch 48 step 12 kl_loss 0.1 loss 2.5": (12, 2.5),
    "step 12 loss tensor([2.5000])": (12, 2.5),
    "saved step 12": (12, None),
    "step 12 loss -inf": (12, -math.inf),
}
OTHERS = [
    "Loading checkpoint shards:  50%|█████     | 1/2 [00:01<00:01,  1.2s/it]",
    "Tokenizing train dataset: 100%|██████████| 24/24 [00:00<00:00, 2000.1 examples/s]",
    "Validation DataLoader 0:  50%|█████     | 1/2 [00:00<00:00, 80.0it/s]",
    "eval step 3 loss 2.0",
    "{'eval_loss': nan, 'eval_runtime': 0.1}",
    "best loss: inf",
    "Namespace(max_steps=1000, save_step=50, batch_size=4, loss_scale=128)",
    "will save at step 500",
    "step time 0.53s",
    "tensor(2.5, grad_fn=<NllLossBackward0>)",
    "step 4: loss is nan, skipping this batch",
    "RuntimeError: loss is nan at step 4",
    "loss info: using cross entropy",
]


@pytest.mark.parametrize("line", REPORTS)
def test_the_usual_forms_are_read(line):
    reading = read_line(line)
    assert (reading.step, reading.loss) == REPORTS[line]


@pytest.mark.parametrize("loss", [math.nan, math.inf])
def test_lightnings_own_bar_is_read_when_its_loss_is_no_number(loss):
    bars = pytest.importorskip("lightning.pytorch.callbacks.progress.tqdm_progress")
    with bars.Tqdm(total=100, initial=12, desc="Epoch 0", file=io.StringIO()) as bar:
        bar.set_postfix(train_loss=loss)
        assert str(read_line(str(bar)).loss) == str(loss)


@pytest.mark.parametrize("line", OTHERS)
def test_other_lines_are_not(line):
    assert read_line(line) is None


def steps_in(text, offsets=None, pattern=None):
    printed = PrintedSteps(pattern, {} if offsets is None else offsets)
    for line in re.split("[\r\n]", text):
        printed.take(line)
    return printed, [(each.step, each.loss) for each in printed.read()]


def test_real_bars_that_count_each_epoch_anew_give_one_series():
    screen = io.StringIO()
    for epoch in range(3):
        bar = tqdm(range(4), f"Epoch {epoch}", file=screen, mininterval=0)
        for _ in bar:
            bar.set_postfix(loss=2.5)
    steps = [step for step, _ in steps_in(screen.getvalue())[1]]
    assert steps == sorted(steps) and set(steps) == set(range(13))


def test_a_loop_that_resumes_in_a_later_epoch_keeps_its_count():
    def lines(epoch, steps):
        return "".join(f"epoch {epoch} batch {step} loss 1\n" for step in steps)

    offsets = {}
    assert steps_in(lines(1, range(1, 6)) + lines(2, range(1, 4)), offsets)[1][-1] == (8, 1)
    assert steps_in(lines(2, range(3, 6)), offsets)[1] == [(8, 1), (9, 1), (10, 1)]
    assert steps_in(lines(3, [1]), offsets)[1] == [(11, 1)]


def test_ranks_that_print_in_turn_and_mentions_of_other_steps_do_not_move_the_count():
    text = "".join(f"step {step} loss 1\n" for step in (1, 2, 1, 2, 3, 3)) + "keeping step 900\nstep 4 loss 1"
    assert [step for step, _ in steps_in(text)[1]] == [1, 2, 3, 4]


def test_epochs_are_the_steps_of_a_loop_that_prints_no_others():
    printed, steps = steps_in("Epoch 1/3, loss: 2.5\nEpoch 2/3, loss: 2.0")
    assert (steps, printed.total_steps) == ([(1, 2.5), (2, 2.0)], 3)


@pytest.mark.parametrize(
    ("losses", "while_running", "at_the_end"),
    [("1 nan 1 1", False, False), ("1 1 nan", False, True), ("1 nan 1 nan", False, False), ("nan " * 10, True, True)],
)
def test_a_nan_counts_once_the_loop_does_not_come_back_from_it(losses, while_running, at_the_end):
    printed, _ = steps_in("".join(f"step {step} loss {loss}\n" * 3 for step, loss in enumerate(losses.split())))
    assert printed.is_nan_for_good(has_ended=False) == while_running
    assert printed.is_nan_for_good(has_ended=True) == at_the_end


@pytest.mark.parametrize(
    ("losses", "levels"),
    [
        ([2.3, 2.0, 1.7, 6.0, 1.2, 1.0, 0.9, 0.8], []),
        ([2.3, 2.4, 2.2, 2.3, 2.5, 2.3, 2.2, 2.4], []),
        ([2.3, 5.0, 8.3, 4.0, 2.6, 2.5, 2.4, 2.4, 2.3], ["warning"]),
        ([0.9, 4.9, 24.0, 3.7], ["error"]),
    ],
    ids=["one hard batch", "flat", "a spike that undid the model", "ruined"],
)
def test_the_end_of_a_training_is_held_against_its_start(losses, levels):
    watch = LossWatch()
    for step, loss in enumerate(losses, 1):
        watch.remember(step, loss)
    assert [each.level for each in watch.verdict(len(losses), loss_shows_result=True)] == levels
    assert "error" not in [each.level for each in watch.verdict(len(losses), loss_shows_result=False)]
