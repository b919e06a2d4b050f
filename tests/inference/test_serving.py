import json
import re
import signal
import socket

import pytest

from ftlaunch.common.system import free_port
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run.folder import RunFolder
from tests.driving import finish, ftlaunch, ftlaunch_json, started, wait_for
from tests.inference.tasks import TOOLS

openai = pytest.importorskip("openai", reason="needs the serve extra")
ASKED = [{"role": "user", "content": "Weather in Lima?"}]


@pytest.fixture(scope="module")
def client(caller):
    port = free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)

    def is_listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    with started("serve", caller, "--port", port) as process:
        wait_for(is_listening, process)
        assert [model.id for model in client.models.list()] == [str(caller)]
        yield client
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in finish(process)


def ask(client, messages, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def streamed(client, messages, **options):
    return [chunk.choices[0].delta for chunk in ask(client, messages, stream=True, **options)]


def test_a_parsed_call_and_the_answer_to_its_result(client, caller, tmp_path):
    written = ftlaunch_json("generate", caller, ASKED[0]["content"], "--tools", json.dumps(TOOLS))["tuned"]
    expected = json.loads(re.search("{.*}", written)[0])
    (choice,) = ask(client, ASKED, tools=TOOLS).choices
    (call,) = choice.message.tool_calls
    (piece,) = (call for delta in streamed(client, ASKED, tools=TOOLS) for call in delta.tool_calls or [])
    assert choice.finish_reason == "tool_calls" and expected["name"] == "get_weather"
    for each in (call, piece):
        assert {"name": each.function.name, "arguments": json.loads(each.function.arguments)} == expected

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"temp": 3}'}
    history = [*ASKED, choice.message.model_dump(), result]
    (tmp_path / "asked.jsonl").write_text(json.dumps({"messages": history, "tools": TOOLS}))
    (generated,) = ftlaunch_json("generate", caller, "--file", tmp_path / "asked.jsonl")
    (choice,) = ask(client, history, tools=TOOLS).choices
    pieces = [delta.content for delta in streamed(client, history, tools=TOOLS) if delta.content]
    assert choice.message.content == "".join(pieces) == generated["tuned"]
    assert choice.finish_reason == "stop" and len(pieces) > 1 and "degrees" in generated["tuned"]


def test_a_call_that_is_cut_short_comes_as_text(client):
    options = {"tools": TOOLS, "max_tokens": 20}
    (choice,) = ask(client, ASKED, **options).choices
    assert choice.finish_reason == "length" and choice.message.content.startswith("<tool_call>\n{")
    assert (
        "".join(delta.content or "" for delta in streamed(client, ASKED, **options)).strip() == choice.message.content
    )


def test_a_malformed_call_does_not_break_a_stream(caller):
    from transformers.utils.chat_parsing import ResponseParser

    from ftlaunch.inference.responses import response_template
    from ftlaunch.inference.serving import _StreamedOrPlain

    trained = TrainedRun.open(RunFolder(caller), RunFolder(caller).config())
    for text in ('Yes<tool_call>{"name": </tool_call> no', "<tool_call>[1]</tool_call>"):
        inner = ResponseParser(response_template(trained)[0], prefix=[], tokenizer=trained.tokenizer)
        parser = _StreamedOrPlain(trained, inner)
        events = [event for token in trained.tokenizer.encode(text) for event in parser.feed([token])]
        chunks = [each for each in events + parser.finalize()[1] if each["type"] == "region_chunk"]
        assert "".join(each["text"] for each in chunks if each["field"] == "content") == text


def test_sampling_follows_its_seed(client):
    one, same, other = (ask(client, ASKED, temperature=2, seed=seed, max_tokens=12).choices[0] for seed in (1, 1, 2))
    assert one.message.content == same.message.content != other.message.content


def test_bad_requests_are_answered_and_the_model_cannot_be_changed(client, caller):
    for messages, options, words in (
        ([{"role": "user", "content": "x " * 3000}], {}, "2,048 positions"),
        ([{"role": "narrator", "content": "x"}], {}, "narrator"),
        (ASKED, {"extra_body": {"generation_config": "{}"}}, "generation_config"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            ask(client, messages, **options)
    with pytest.raises(openai.NotFoundError):
        client.post(f"http://127.0.0.1:{client.base_url.port}/reset", cast_to=object)
    assert "another --port" in ftlaunch("serve", caller, "--port", client.base_url.port, expect=2).stderr
