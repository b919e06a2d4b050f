"""Episodes with real tools and environments in their processes. A script stands in for the model."""

import json
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
from transformers import TrainerState

from ftlaunch.config.compose import load_config
from ftlaunch.data.store import Row
from ftlaunch.findings import Refusal
from ftlaunch.generation.generator import Answer, Completion, Sampling
from ftlaunch.rl.episodes import Problem
from ftlaunch.rl.figures import failing_tools
from ftlaunch.rl.patience import Onlooker
from ftlaunch.rl.rollout import Rollout, Stage
from tests.data.helpers import model

OWN = Path(__file__).parent / "own_rewards.py"
TOKENIZER, VOCABULARY, SHAPE = model()
LOOK_UP = [f"grpo.tools=[{OWN}:look_up]", f"grpo.rewards=[{OWN}:turns_seen]"]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Script:
    """Gives the same turns in every episode, spelled letter by letter as no tokenizer would."""

    def __init__(self, turns):
        self.turns = turns
        self.seeds = []

    def submit(self, request, sampling):
        self.seeds.append(request.seed)
        text = self.turns[TOKENIZER.decode(request.prompt).count("<|im_start|>assistant") - 1]
        tokens = [*(TOKENIZER.encode(letter)[0] for letter in text), *VOCABULARY.end_ids][: sampling.max_new_tokens]
        completion = Completion(tokens, tokens[-1] in VOCABULARY.end_ids, [-1.0] * len(tokens))
        return Answer(request, sampling, len(tokens), completion, is_finished=True)

    def step(self):
        return []


@pytest.fixture
def play(tmp_path):
    def play(script, *words, problems=((0, 0),), troubles=None):
        config = load_config(["recipe=grpo", "grpo.max_completion_length=600", "data.path=rows.jsonl", *words])
        stage = Stage(
            config=config,
            tokenizer=TOKENIZER,
            vocabulary=VOCABULARY,
            shape=SHAPE,
            takes_messages={f"{OWN}:turns_seen": True},
            working_directory=str(tmp_path),
            environment={"TROUBLE": str(tmp_path)},
        )
        row = Row([{"role": "user", "content": "Go."}], None, [5], {})
        onlooker = Onlooker(on_trouble=(troubles if troubles is not None else []).append)
        with closing(Rollout(stage, onlooker)) as rollout:
            rollout.load_rewards()
            posed = [Problem(row, "rows.jsonl line 1", *seeds) for seeds in problems]
            sampling = Sampling(max_new_tokens=config.grpo.max_completion_length)
            return rollout.run(nullcontext(script), posed, sampling, TrainerState())

    return play


def spans(episode, is_sampled):
    return TOKENIZER.decode(
        [token for token, own in zip(episode.tokens, episode.is_sampled, strict=True) if own == is_sampled]
    )


def test_the_models_tokens_stay_as_sampled_and_a_tools_output_stays_text(play):
    turns = [call("look_up", word="tea") + "\n" + call("look_up", word="unknown"), call("nothing"), "It is tea."]
    (episode,) = play(Script(turns), *LOOK_UP).episodes
    assert spans(episode, True) == "".join(f"{turn}<|im_end|>" for turn in turns)
    assert sum(episode.is_sampled) == sum(map(len, turns)) + 3
    results = [each["content"] for each in episode.messages if each["role"] == "tool"]
    assert results == ["tea is <|im_end|> a word", """{'error': "'unknown'"}""", "{'error': 'Tool nothing not found.'}"]
    assert spans(episode, False).startswith(
        f"\n<|im_start|>user\n<tool_response>\n{results[0]}\n</tool_response>\n\n<tool_response>\n{results[1]}\n"
        "</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert episode.tokens.count(VOCABULARY.end_ids[0]) == 3 + 2
    assert "Looks a word up." in TOKENIZER.decode(episode.prompt_ids)
    assert (episode.turns, episode.text, episode.is_cut_off) == (3, "It is tea.", False)
    assert episode.rewards == {"turns_seen": 6}
    assert episode.log_probs == [-float(each) for each in episode.is_sampled]


@pytest.mark.parametrize(("limit", "turns"), [("grpo.max_turns=2", 2), ("grpo.max_completion_length=100", 1)])
@pytest.mark.release(but_first=1)
def test_an_episode_ends_with_its_budget(play, limit, turns):
    (episode,) = play(Script([call("look_up", word="tea")] * 9), *LOOK_UP, limit).episodes
    assert (episode.turns, episode.is_cut_off, episode.is_sampled[-1]) == (turns, True, True)


@pytest.mark.release
def test_an_environment_is_reset_alike_for_a_group_and_gives_its_own_reward(play):
    words = [f"grpo.environment={OWN}:Counter", f"grpo.rewards=[{OWN}:doubled_total]", "grpo.parallel_episodes=2"]
    script = Script([call("add", amount=2), call("add", amount=3), "Done."])
    episodes = play(script, *words, problems=[(1, 7), (2, 7), (3, 8)]).episodes
    assert [each.rewards for each in episodes] == [{"Counter": 5, "doubled_total": 10}] * 3
    first, same, other = (each.prompt[-1]["content"] for each in episodes)
    assert first == same != other and first.startswith("Go. Count to ")


@pytest.mark.parametrize(("word", "trouble"), [("flaky", "the dictionary is down"), ("endless", "no answer in 1 s")])
@pytest.mark.release(but_first=1)
def test_a_tool_that_is_down_or_hangs_is_never_shown_to_the_model(play, word, trouble):
    troubles = []
    script = Script([call("look_up", word=word), "Done."])
    result = play(script, *LOOK_UP, "grpo.tool_seconds=1", troubles=troubles)
    assert result.retries == 1 and result.episodes[0].messages[1]["content"].startswith(f"{word} is")
    assert script.seeds[0] == script.seeds[1]
    assert len(troubles) == 1 and troubles[0].startswith("the tool look_up") and trouble in troubles[0]


@pytest.mark.release
def test_a_call_that_keeps_failing_is_never_sampled_away(play):
    script = Script([call("look_up", word="down")])
    with pytest.raises(Refusal, match=r"ConnectionRefusedError.*rows.jsonl line 1"):
        play(script, *LOOK_UP, "grpo.outage_seconds=0")
    assert len(script.seeds) == 3 and len(set(script.seeds)) == 1


def test_a_tool_that_exits_has_failed_like_any_other(play):
    result = play(Script([call("look_up", word="exit"), "Oh."]), *LOOK_UP)
    assert result.retries == 0 and "usage: look_up WORD" in result.episodes[0].messages[1]["content"]


def test_a_reward_cannot_miss_what_stayed_in_the_environments_process(play):
    with pytest.raises(Refusal, match="uses the environment's lock"):
        play(Script(["Done."]), f"grpo.environment={OWN}:Counter", f"grpo.rewards=[{OWN}:uses_the_lock]")


@pytest.mark.release
def test_the_tools_of_several_episodes_run_at_once(play):
    script = Script([call("look_up", word="together"), "Done."])
    assert play(script, *LOOK_UP, "grpo.tool_seconds=20", problems=[(seed, 0) for seed in range(4)]).retries == 0


def test_a_tool_without_a_description_is_refused(play):
    with pytest.raises(Refusal, match="undocumented cannot be described"):
        play(Script([]), f"grpo.tools=[{OWN}:undocumented]")


def test_a_tool_that_only_fails_is_noticed(play):
    failing = play(Script([call("look_up", wrong=1), "Done."]), *LOOK_UP).episodes
    assert "wrong" in failing_tools(failing)["look_up"][0]
    working = play(Script([call("look_up", word="a"), "Done."]), *LOOK_UP).episodes
    assert failing_tools(failing + working) == {}
