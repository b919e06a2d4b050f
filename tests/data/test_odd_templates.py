"""Templates that drop, move or refuse parts of a conversation: the example is repaired, or the row is bad."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from ftlaunch.data.chat import adaptations, saving
from ftlaunch.data.chat.saving import save_chat_template
from ftlaunch.data.prompts import encode_prompt
from ftlaunch.data.store import Examples
from ftlaunch.findings import Refusal
from tests.data.helpers import assistant, calling, model, prepare, refusal, result, system, user, write_jsonl
from tests.data.templating import SHIPPED, imitated
from tests.tiny import CHATML

CALL = '{"name": "find", "arguments": {"box": 1}}'
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds é.", "parameters": {}}}]


@pytest.fixture
def chats(tmp_path):
    return lambda *rows, **more: write_jsonl(tmp_path / "a.jsonl", [{"messages": each, **more} for each in rows])


def test_a_call_ends_on_the_stop_token_that_opens_its_result(chats):
    parts = imitated("role_opened", "<|endoftext|>", "<|user|>", "<|result|>")
    path = chats([user("q"), calling(1)], [user("r"), calling(1), result("2"), assistant("a")])
    assert prepare(path, parts=parts).marked() == [
        f"<|user|>q<|bot|>[[RUN({CALL})<|result|>]]",
        f"<|user|>r<|bot|>[[RUN({CALL})<|result|>]]2<|bot|>[[a<|user|>]]",
    ]


def test_an_earlier_answer_ends_on_a_stop_token_too(chats):
    path = chats([user("q"), assistant("a"), user("r"), assistant("b")])
    prepared = prepare(path, parts=imitated("two_endings", "<|done|>", "<|act|>"))
    assert prepared.learned() == [["a<|done|>", "b<|done|>"]] and "data_turn_restored" in prepared.codes("note")


@pytest.mark.parametrize("boxes", [(1, 9), (1, 1)])
@pytest.mark.parametrize("train_on", ["responses", "last"])
def test_a_call_that_the_template_drops_makes_a_bad_row(chats, boxes, train_on):
    path = chats([user("q"), calling(*boxes), result("2"), result("10"), assistant("a")])
    said = refusal(path, parts=imitated("two_endings", "<|done|>", "<|act|>"), train_on=train_on)
    assert "has a tool call that the chat template leaves out" in said


def test_text_beside_a_call_is_learned_before_it_and_shown_once(chats):
    path = chats([user("q"), calling(1, text="Let me look."), result("2"), assistant("a")])
    prepared = prepare(path, parts=imitated("text_after_result", "<|im_end|>"))
    assert prepared.learned() == [[f"Let me look.{CALL}<|im_end|>", "a<|im_end|>"]]
    assert prepared.texts()[0].count("Let me look.") == 1 and "data_text_beside_call" in prepared.codes("note")


def test_a_templates_own_marks_for_reasoning_are_tokens(chats):
    answer = assistant("<|muse|>Add one.<|say|>Two.")
    prepared = prepare(chats([user("q"), answer, user("r"), answer]), parts=imitated("own_thought_marks", "<|stop|>"))
    assert prepared.learned() == [["<|muse|>Add one.<|say|>Two.<|stop|>"] * 2] and not prepared.codes()
    marks = prepared.tokenizer.convert_tokens_to_ids(["<|muse|>", "<|say|>"])
    assert [prepared.examples()[0].labels.count(mark) for mark in marks] == [2, 2]


def test_marks_for_reasoning_that_the_template_does_not_know_are_tokens_in_answers_only(chats):
    text = "<|begin_of_thought|>Hm.<|end_of_thought|>Two."
    parts = imitated(source=CHATML + "{# <|begin_of_thought|> <|end_of_thought|> #}")
    prepared = prepare(chats([user(text), assistant(text)]), parts=parts)
    (example,), mark = prepared.examples(), prepared.tokenizer.convert_tokens_to_ids("<|end_of_thought|>")
    assert example.input_ids.count(mark) == example.labels.count(mark) == 1


def test_call_ids_that_the_template_refuses_are_replaced(chats):
    def row(call_id):
        return [user("q"), calling(1, id=call_id), result("2", tool_call_id=call_id), assistant("a")]

    learned = prepare(chats(row("call_0000000000000001"), row("abcdefghi")), parts=imitated("short_ids")).learned()
    assert [each[0] for each in learned] == [f"{CALL}#c00001000<|endoftext|>", f"{CALL}#abcdefghi<|endoftext|>"]


def test_a_later_system_message_is_neither_lost_nor_makes_the_user_learned(chats):
    path = chats([user("q"), assistant("a"), system("Be brief."), user("r"), assistant("b")])
    prepared = prepare(path, parts=imitated(source=(SHIPPED / "gptoss.jinja").read_text(encoding="utf-8")))
    assert prepared.learned() == [[f"<|channel|>final<|message|>{each}<|return|>" for each in "ab"]]
    assert "user<|message|>Be brief.\n\nr<|end|>" in prepared.texts()[0]
    assert "later system messages" in prepared.message("chat_template")


def test_the_system_message_stays_in_the_last_question_after_a_result(chats):
    only_in_a_final_question = (
        "{% for turn in messages if turn.role != 'system' %}<|im_start|>{{ turn.role }}\n"
        "{% if loop.last and turn.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}{{ turn.content }}"
        "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    turns = [system("Be brief."), user("q"), assistant("a"), user("r"), calling(1), result("2"), assistant("b")]
    (text,) = prepare(chats(turns), parts=imitated(source=only_in_a_final_question)).texts()
    assert text.startswith("user:q|assistant:a|user:Be brief.\n\nr|assistant:")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("in messages", "in messages[-4:]", "that the chat template leaves out"),
        (
            "in messages",
            "in messages if message.content != 'SECRET'",
            "a user message that the chat template leaves out",
        ),
        ("message['content']", "message['content'][:14]", "an answer that the chat template leaves out or changes"),
        ("message['content']", "message['content'] + (messages[0].content if loop.index == 4 else '')", "mixes into"),
    ],
)
def test_a_template_that_loses_or_mixes_text_makes_a_bad_row(chats, old, new, said):
    messages = [
        user("SECRET"),
        assistant("a"),
        user("r"),
        assistant("b"),
        user("s"),
        assistant("one two three four five"),
    ]
    assert said in refusal(chats(messages), parts=imitated(source=CHATML.replace(old, new)))


def test_special_token_text_in_a_call_stays_text_or_makes_a_bad_row(chats):
    call = {"name": "find", "arguments": {"<|im_end|>": "<|im_end|>", "box": 1}}
    path = chats([user("q"), assistant("", tool_calls=[call]), result("2"), assistant("a")])
    prepared = prepare(path)
    assert prepared.learned()[0][0] == f"<tool_call>\n{json.dumps(call)}\n</tool_call><|im_end|>"
    assert prepared.examples()[0].labels.count(prepared.tokenizer.eos_token_id) == 2
    printing = CHATML.replace("message['content']", "message['content'] + (message.tool_calls or '') | string")
    assert "garbles" in refusal(path, parts=imitated(source=printing))


def test_a_chat_goes_on_where_the_template_hides_what_the_model_said(chats):
    source = CHATML.replace("message['content']", "message['content'].split('#')[0]")
    prepared = prepare(chats([user("q"), assistant("a")]), parts=imitated(source=source))
    history = [user("q"), assistant("# all of this"), user("r")]
    ids = encode_prompt(prepared.tokenizer, prepared.summary.folder, prepared.config, history)
    assert ids == prepared.tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]


def test_the_sandbox_still_holds_after_it_has_allowed_something(chats):
    source = CHATML + "{{ messages[0].get('role') if false }}{{ messages.pop() if messages[0].content == 'q' }}"
    assert "unsafe" in refusal(chats([user("q"), assistant("a")]), parts=imitated(source=source))


def test_train_on_chooses_the_learned_tokens(chats):
    path = chats([user("q"), assistant("a"), user("r"), assistant("no", weight=0), user("s"), assistant("b")])
    every, last, whole = (prepare(path, train_on=each) for each in ("responses", "last", "all"))
    assert every.texts() == last.texts() == whole.texts()
    assert (every.learned(), last.learned()) == ([["a<|im_end|>", "b<|im_end|>"]], [["b<|im_end|>"]])
    assert whole.marked()[0].count("[[") == 2 and whole.marked()[0].startswith("<|im_start|>[[user\nq")
    assert "assistant\n]]no<|im_end|>[[\n" in whole.marked()[0]
    cut = prepare(chats([user("x " * 99), assistant("b")]), train_on="all", max_length=32).examples()[0]
    assert cut.labels == [-100, *cut.input_ids[1:]]
    assert "never writes its input" in refusal(path, train_on="all", parts=model(encoder_decoder=True))
    assert "answers alone" in refusal(path, train_on="all", task="grpo")


def saved(prepared, folder):
    prepared.tokenizer.save_pretrained(folder)
    save_chat_template(folder, prepared.config, Path(prepared.summary.folder), prepared.summary.template_steps)
    return AutoTokenizer.from_pretrained(folder)


def test_the_saved_template_renders_tools_as_they_were_trained(chats, tmp_path):
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"box": 1}'}}
    history = [system("s"), user("q"), assistant(None, tool_calls=[call]), result("2", tool_call_id="c1")]
    prepared = prepare(chats([*history, assistant("a")], tools=TOOLS))
    (example,), plain = prepared.examples(), saved(prepared, tmp_path / "model")
    assert plain.apply_chat_template(history, TOOLS, add_generation_prompt=True)["input_ids"] == example.input_ids[:-2]
    assert plain.apply_chat_template([*history, assistant("a")], TOOLS)["input_ids"][:-1] == example.input_ids
    typed = {"messages": history, "tools": TOOLS}
    assert encode_prompt(prepared.tokenizer, prepared.summary.folder, prepared.config, typed) == example.input_ids[:-2]


def test_the_saved_template_defaults_to_the_trainings_arguments(chats, tmp_path):
    arguments = {"enable_thinking": False, "extra": {"a": [None, 'é"\n']}}
    prepared = prepare(
        chats([user("q"), assistant("a")]), parts=imitated("thinking_switch", "<|im_end|>"), template_args=arguments
    )
    plain = saved(prepared, tmp_path / "model")
    prompt = plain.apply_chat_template([user("q")], add_generation_prompt=True)["input_ids"]
    assert prompt == prepared.examples()[0].input_ids[:-2] and plain.decode(prompt).endswith("<think></think>")
    assert "<think>" not in plain.apply_chat_template(
        [user("q")], add_generation_prompt=True, tokenize=False, enable_thinking=True
    )


def test_a_template_that_needs_nothing_is_saved_as_it_is(chats, tmp_path):
    assert saved(prepare(chats([user("q"), assistant("a")])), tmp_path / "model").chat_template == CHATML


def test_a_saved_template_that_differs_from_training_is_refused(chats, tmp_path, monkeypatch):
    prepared = prepare(chats([user("q"), assistant("a")], tools=TOOLS))
    monkeypatch.setattr(saving, "adapted", lambda source, *_: adaptations.adapted(source, []))
    with pytest.raises(Refusal, match="where training has"):
        saved(prepared, tmp_path / "model")
    assert "where training has" in refusal(chats([user("r"), assistant("a")], tools=TOOLS))


def test_tokens_that_the_first_release_prepared_get_their_template_too(chats, tmp_path):
    prepared = prepare(chats([user("q"), calling(1), result("2"), assistant("a")], tools=TOOLS))
    folder = Path(shutil.copytree(prepared.summary.folder, tmp_path / "data"))
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["sizes"]["template_rows.json"], manifest["sizes"]["blocks.sums"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "template_rows.json").unlink()
    prepared.tokenizer.save_pretrained(tmp_path / "model")
    save_chat_template(tmp_path / "model", prepared.config, folder, prepared.summary.template_steps)
    plain = AutoTokenizer.from_pretrained(tmp_path / "model")
    whole = plain.apply_chat_template([user("q"), calling(1), result("2"), assistant("a")], TOOLS)["input_ids"]
    assert whole[:-1] == Examples(folder, "train")[0].input_ids
