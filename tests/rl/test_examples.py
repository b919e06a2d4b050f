"""The packaged RL jobs, on a tiny model."""

import json
import random

import pytest

from ftlaunch.common.system import free_port
from ftlaunch.data.store import Examples
from ftlaunch.examples import orders
from tests.driving import events, ftlaunch_json, is_listening, losses, started, train, wait_for

SMALL = ["train.max_steps=2", "grpo.num_generations=2", "grpo.max_completion_length=4", "hardware.device=cpu"]


@pytest.mark.release
def test_the_agents_demonstrations_and_its_episodes_offer_the_tool_alike(tiny, tmp_path):
    random.seed(0)
    demos = tmp_path / "demos.jsonl"
    demos.write_text("".join(json.dumps(orders.demonstration(number % 2)) + "\n" for number in range(4)))
    form = train(
        tmp_path / "form", f"model.name={tiny()}", f"data.path={demos}", "data.eval_size=0", SMALL[0], SMALL[3]
    )
    run = train(tmp_path / "run", "example=agent", f"model.name={form}", "data.eval_size=4", *SMALL)
    (episode, *_) = json.loads((run / "episodes/step-000001.json").read_text())["episodes"]
    assert episode["prompt"][-1]["content"].startswith("Where is order ")
    assert ftlaunch_json("eval", run)["tuned"]["rewards/right_status"] == events(run, "eval")[-1]["reward"] == 0
    shown = Examples(form / "data", "train")[0].input_ids
    assert shown[:100] == episode["prompt_ids"][:100]


@pytest.mark.parametrize(("last", "reward"), [("It is packed.", 1), ("It is shipped.", 0), ("packed or shipped", 0)])
def test_the_agent_is_paid_for_the_one_right_status(last, reward):
    desk = orders.OrderDesk()
    desk.status = "packed"
    assert orders.right_status([[{"role": "tool", "content": "packed"}, {"content": last}]], [desk]) == [reward]


@pytest.mark.release
def test_the_judge_asks_a_served_model(tiny, on_cpu, tmp_path):
    port = free_port()
    with started("serve", on_cpu, "--port", port) as server:
        wait_for(lambda: is_listening(port), server)
        words = ["example=judge", f"model.name={tiny()}", "data.eval_size=0", *SMALL]
        run = train(tmp_path / "run", *words, variables={"JUDGE_URL": f"http://127.0.0.1:{port}/v1"})
    assert all(0 <= each <= 1 for each in losses(run, "rewards/helpfulness")) and losses(run, "retries") == [0, 0]
