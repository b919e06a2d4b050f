import os
import time
from dataclasses import replace

import pytest

from ftlaunch.failures.signatures import Weight
from ftlaunch.hardware.growth import GrowthWatch
from ftlaunch.planning.planner import make_plan
from ftlaunch.processes.heartbeat import Beat, Phase, Watchdog, work_done
from ftlaunch.run import checkpoints
from ftlaunch.supervisor.policy import Failure, decide, first_cause, without_gpu
from tests.field import inputs


def failure(cause, step=5, **fields):
    return Failure(**{"cause": cause, "evidence": "", "weight": Weight.ROOT, "time": 0, "step": step, **fields})


def decisions(*failures):
    case = inputs("8xa100", "llama-7b")
    return [decide(case, make_plan(case)[0], each, failures[:number]) for number, each in enumerate(failures)]


def test_the_first_real_error_beats_an_earlier_time_out():
    reset, late, later = (
        failure("communication", weight=Weight.FOLLOWS),
        failure("out_of_memory", time=1),
        failure("cuda_fault", time=2),
    )
    assert first_cause([later, reset, late]) == late


def test_retries_back_off_until_the_budget_is_spent():
    made = decisions(*[failure("network")] * 6)
    assert [each.action for each in made] == ["retry"] * 5 + ["stop"]
    assert [each.delay for each in made[:5]] == [0, 0.5, 1, 2, 4]


def test_an_unknown_error_stops_only_when_it_comes_back_at_the_same_step():
    assert [each.action for each in decisions(failure("unknown"), failure("unknown", 4), failure("unknown"))] == [
        "retry",
        "retry",
        "stop",
    ]


def test_after_gpu_lost_the_run_is_planned_without_it():
    case = inputs("2x4090", "llama-7b", "strategy=ddp", "hardware.processes=2")
    smaller, decision = without_gpu(case, make_plan(case)[0], 1)
    assert (len(smaller.machine.gpus), decision.action, decision.plan.strategy) == (1, "retry", "single")
    assert without_gpu(smaller, decision.plan, 0)[1].action == "stop"
    assert without_gpu(replace(case, given_processes=2), decision.plan, 0)[1].action == "stop"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_losing_a_gpu_keeps_what_earlier_failures_changed(strategy):
    case = inputs("8xa100", "qwen-3b", "train.batch_size=56")
    changed = {"precision": "fp32", "micro_batch_size": 1, "gradient_checkpointing": True, "strategy": strategy}
    changed |= {"activation_offload": True, "deterministic": False}
    plan = without_gpu(case, replace(make_plan(case)[0], **changed), 1)[1].plan
    assert {name: getattr(plan, name) for name in changed} == changed
    assert plan.processes == 7


def test_a_full_host_is_never_given_more_to_hold():
    case = inputs("8xa100", "qwen-3b", "recipe=sft_full", "train.batch_size=32")
    plan = replace(make_plan(case)[0], activation_offload=False)
    while (decision := decide(case, plan, failure("host_out_of_memory"), [])).action == "shrink":
        plan = decision.plan
    assert (plan.micro_batch_size, plan.activation_offload, plan.offload) == (1, False, False)
    assert decide(case, plan, failure("out_of_memory"), []).plan.activation_offload


def paced(gap):
    watchdog = Watchdog(None, now=0)
    for count in range(4):
        assert not watchdog.is_hung([Beat(count, Phase.TRAINING)], 0, count * gap)
    return watchdog, [Beat(3, Phase.TRAINING)], 3 * gap


@pytest.mark.parametrize(("gap", "limit"), [(0.1, 30), (60, 600)])
def test_the_hang_limit_is_learned_from_the_pace(gap, limit):
    watchdog, beats, now = paced(gap)
    assert not watchdog.is_hung(beats, 0, now + limit - 1)
    assert watchdog.is_hung(beats, 10**6, now + limit + 1)


def test_a_slow_reward_in_the_first_step_sets_the_pace():
    watchdog = Watchdog(None, now=0)
    for count, (phase, now) in enumerate([(Phase.WARMING_UP, 0), (Phase.TRAINING, 45), (Phase.TRAINING, 46)]):
        watchdog.is_hung([Beat(count, phase)], 0, now)
    assert not watchdog.is_hung([Beat(2, Phase.TRAINING)], 0, 46 + 45)


@pytest.mark.parametrize("phase", [Phase.LOADING, Phase.EVALUATING, Phase.SAVING])
def test_slow_phases_pass_while_the_worker_is_busy(phase):
    watchdog, beats = Watchdog(5, now=0), [Beat(1, phase)]
    assert not any(watchdog.is_hung(beats, work=second, now=second) for second in range(1000))
    assert watchdog.is_hung(beats, work=999, now=1100)


def test_a_leak_is_caught_before_the_limit_and_a_plateau_is_not():
    leak, plateau = GrowthWatch(), GrowthWatch()
    assert 85 <= next(used for used in range(50, 100) if leak.will_hit(used * 10**8, 10**10)) < 95
    assert not any(plateau.will_hit(used * 10**8, 10**10) for used in [60, 80, 97, *[96, 98, 97, 98] * 20])


def saved(root, step, **state):
    staging = checkpoints.staging_dir(root, step)
    staging.mkdir()
    (staging / "rank-00000.safetensors").write_bytes(b"tensors")
    checkpoints.commit(root, step, state, checkpoints.seal(staging / "rank-00000.safetensors"))


def test_any_flipped_bit_is_noticed_or_harmless(tmp_path):
    saved(tmp_path, 3, best_step=None)
    for file in checkpoints.folder_of(tmp_path, 3).iterdir():
        data = file.read_bytes()
        for place in range(len(data)):
            file.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
            assert checkpoints.verify_checkpoint(tmp_path, 3), (file.name, place)
        file.write_bytes(data)
    assert checkpoints.verify_checkpoint(tmp_path, 3) is None


def test_pruning_keeps_the_best(tmp_path):
    for step in range(1, 6):
        saved(tmp_path, step, best_step=min(step, 2))
        checkpoints.prune(tmp_path, keep=2)
    assert checkpoints.saved_steps(tmp_path) == [5, 4, 2]


def test_a_worker_that_spins_in_a_collective_does_no_work():
    counted = work_done(os.getpid(), may_spin=False) - work_done(os.getpid(), may_spin=True)
    assert counted == pytest.approx(time.process_time(), rel=0.1, abs=0.5)
    waiting = [Beat(1, Phase.EVALUATING), Beat(1, Phase.WARMING_UP), Beat(1, Phase.SAVING, is_waiting=True)]
    assert all(beat.may_wait_for_others for beat in waiting)
    assert not any(Beat(1, phase).may_wait_for_others for phase in (Phase.LOADING, Phase.SAVING))


@pytest.mark.parametrize(("phase", "limit"), [(Phase.CONNECTING, 120), (Phase.LOADING, 300), (Phase.EVALUATING, 300)])
def test_a_collective_that_never_returns_costs_minutes(phase, limit):
    watchdog, beats = Watchdog(None, now=0, ranks_spin=True), [Beat(1, phase, is_waiting=True)]
    assert next(second for second in range(4000) if watchdog.is_hung(beats, 0, second)) == limit + 1


def test_processes_that_never_connect_stop_at_the_second_try_but_an_outage_is_waited_for():
    unconnected = failure("communication", step=0)
    assert [each.action for each in decisions(unconnected, unconnected)] == ["retry", "stop"]
    assert {each.action for each in decisions(failure("communication"), *[unconnected] * 3)} == {"retry"}
