"""Which rows a step has, and how they are split into micro-batches."""

from hypothesis import given
from hypothesis import strategies as st

from ftlaunch.config.compose import load_config
from ftlaunch.data.batches import rows_of_step, split_by_budget


@given(st.lists(st.integers(1, 99), max_size=20), st.integers(1, 5), st.integers(1, 200), st.booleans())
def test_micro_batches_hold_every_example_once_within_their_limits(lengths, most, budget, packed):
    parts = split_by_budget(lengths, most, budget, packed)
    assert sorted(position for part in parts for position in part) == list(range(len(lengths)))
    assert all(
        len(part) == 1 or (len(part) <= most and sum(lengths[each] for each in part) <= budget) for part in parts
    )


@given(st.integers(1, 30), st.integers(1, 9))
def test_each_epoch_has_every_row_once(examples, batch):
    config, steps = load_config([f"train.batch_size={batch}"]), -(-examples // batch)
    for epoch in (0, 1):
        rows = [row for step in range(steps) for row in rows_of_step(config, examples, epoch * steps + step + 1)]
        assert sorted(rows) == list(range(examples))
