"""Tiny runs that have really learned their task."""

import csv

import pytest

from tests.driving import train
from tests.inference.tasks import INPUTS, SWAPPED, TICKETS


@pytest.fixture(scope="session")
def learner(job, tiny):
    return [*job, f"model.name={tiny(initializer_range=0.05)}", "recipe=sft_full", "train.batch_size=8"]


@pytest.fixture(scope="session")
def tickets_job(learner, tmp_path_factory):
    """Tickets and their teams, with a few wrong ones; and a file to test on, whose last label is wrong."""
    folder = tmp_path_factory.mktemp("tickets")
    trained = [(text, SWAPPED.get(line, team)) for line, (text, team) in enumerate(TICKETS[:120], 2)]
    for name, rows in (("train.csv", trained), ("test.csv", [*TICKETS[120:149], (TICKETS[0][0], "returns")])):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([("text", "team"), *rows])
    files = [f"data.path={folder / 'train.csv'}", f"data.eval_path={folder / 'test.csv'}", "data.eval_size=null"]
    return [*learner, *files, "data.prompt=text", "data.response=team", "data.system=Answer."]


@pytest.fixture(scope="session")
def tickets(tickets_job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "tickets", *tickets_job, "train.max_steps=60")


@pytest.fixture(scope="session")
def untaught(tickets_job, tmp_path_factory):
    """The same task, hardly begun: its free answers are no labels."""
    return train(tmp_path_factory.mktemp("runs") / "untaught", *tickets_job, "train.max_steps=1", "train.lr=1e-5")


@pytest.fixture(scope="session")
def caller(learner, tmp_path_factory):
    words = [f"data.path={INPUTS / 'tools.jsonl'}", "data.eval_size=0", "train.batch_size=1", "train.max_steps=200"]
    return train(tmp_path_factory.mktemp("runs") / "caller", *learner, *words)
