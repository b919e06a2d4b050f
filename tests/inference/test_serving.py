import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ftlaunch.common.system import free_port
from ftlaunch.generation.responses import response_template
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run.folder import RunFolder
from ftlaunch.serving.pieces import ChatReader, Reasoning, StopFilter, Text
from tests.driving import finish, ftlaunch, ftlaunch_json, is_listening, started, wait_for
from tests.inference.tasks import TOOLS

openai = pytest.importorskip("openai", reason="needs OpenAI's client")
ASKED = [{"role": "user", "content": "Weather in Lima?"}]
KEY = "a-key-of-my-own"


@pytest.fixture(scope="module")
def client(caller):
    port = free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0, timeout=120)
    with started("serve", caller, "--port", port, "--api-key", KEY) as process:
        wait_for(lambda: is_listening(port), process)
        assert [model.id for model in client.models.list()] == [str(caller)]
        yield client
        process.send_signal(signal.SIGTERM)
        printed = finish(process)
        assert "Traceback" not in printed and "error" not in printed and KEY not in printed


@pytest.fixture(scope="module")
def trained(caller):
    return TrainedRun.open(RunFolder(caller), RunFolder(caller).config())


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


def read(trained, text):
    end_ids = trained.record.vocabulary.end_ids
    reader = ChatReader(trained.tokenizer, end_ids, response_template(trained.encoder(), end_ids)[0], [], TOOLS)
    return [piece for token in trained.tokenizer.encode(text) for piece in reader.feed(token)] + reader.finish()


@pytest.mark.parametrize("text", ['Yes<tool_call>{"name": </tool_call> no', "<tool_call>[1]</tool_call>"])
def test_a_malformed_call_does_not_break_a_stream(trained, text):
    assert "".join(piece.text for piece in read(trained, text)) == text


def test_reasoning_is_kept_apart(trained):
    pieces = read(trained, "<think>It is warm.</think>Go out.")
    assert "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)) == "It is warm."
    assert "".join(piece.text for piece in pieces if isinstance(piece, Text)) == "Go out."


def test_a_call_stays_text_where_no_tool_may_be_called(client):
    (choice,) = ask(client, ASKED, tools=TOOLS, tool_choice="none", max_tokens=60).choices
    assert choice.message.content and not choice.message.tool_calls


def test_the_stop_text_is_left_out(client):
    options = {"temperature": 1.5, "seed": 3, "max_tokens": 30}
    whole = ask(client, ASKED, **options).choices[0].message.content
    stop = whole[9:14]
    (choice,) = ask(client, ASKED, stop=["never said", stop], **options).choices
    pieces = [delta.content or "" for delta in streamed(client, ASKED, stop=stop, **options)]
    assert choice.message.content == "".join(pieces) == whole[: whole.index(stop)]
    assert choice.finish_reason == "stop"
    assert ask(client, ASKED, stop=[], **options).choices[0].message.content == whole


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab ", max_size=4)), st.text("ab ", min_size=1, max_size=3))
def test_a_stop_is_found_however_the_text_is_split(pieces, stop):
    stops = StopFilter([stop], strip=False)
    assert "".join(map(stops.feed, pieces)) + stops.finish() == "".join(pieces).split(stop)[0]


def test_each_choice_is_sampled_and_counted(client):
    reply = ask(client, ASKED, n=3, temperature=2, seed=1, max_tokens=6)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in reply.choices}) == 3
    *_, last = ask(
        client, ASKED, n=3, temperature=2, seed=1, max_tokens=6, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == reply.usage and 6 < reply.usage.completion_tokens <= 18


@pytest.mark.parametrize(("frequency", "presence"), [(-1.5, 0), (2, 0), (0, 2)])
def test_penalties_and_bias_follow_openais_formula(client, trained, frequency, presence):
    prompt = trained.tokenizer.encode("Weather in")
    favoured = trained.tokenizer.encode(" Lima")[0]
    model = trained.load("tuned")
    answer = []
    while len(answer) < 12 and not set(answer) & set(trained.record.vocabulary.end_ids):
        logits = model(torch.tensor([prompt + answer])).logits[0, -1]
        logits[favoured] += 6
        for token in set(answer):
            logits[token] -= answer.count(token) * frequency + presence
        answer.append(int(logits.argmax()))
    penalties = {"frequency_penalty": frequency, "presence_penalty": presence, "logit_bias": {favoured: 6}}
    reply = client.completions.create(model="any", prompt=prompt, max_tokens=12, echo=True, **penalties)
    said = [token for token in answer if token not in trained.record.vocabulary.end_ids]
    assert reply.choices[0].text == trained.tokenizer.decode(prompt + said)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


PAYMENT = {
    "type": "object",
    "properties": {"payee": {"enum": ["Al", "Bo"]}, "urgent": {"type": "boolean"}},
    "required": ["payee", "urgent"],
    "additionalProperties": False,
}


def test_answers_fit_the_schema_that_is_asked_for(client, caller, tmp_path):
    reply = ask(client, ASKED, response_format=schema_format(PAYMENT), n=4, temperature=2, seed=0)
    texts = [choice.message.content for choice in reply.choices]
    text_format = {"format": {"type": "json_schema", "name": "answer", "schema": PAYMENT}}
    texts.append(client.responses.create(model="any", input="Pay Al.", text=text_format).output_text)
    (tmp_path / "schema.json").write_text(json.dumps(PAYMENT), encoding="utf-8-sig")
    texts.append(ftlaunch_json("generate", caller, "Pay Al.", "--schema", tmp_path / "schema.json")["tuned"])
    (tmp_path / "asked.jsonl").write_text(json.dumps({"messages": ASKED}))
    ftlaunch(
        "predict", caller, tmp_path / "asked.jsonl", "-o", tmp_path / "out.jsonl", "--schema", tmp_path / "schema.json"
    )
    texts.append(json.loads((tmp_path / "out.jsonl").read_text())["prediction"])
    for answer in map(json.loads, texts):
        assert (
            list(answer) == ["payee", "urgent"] and answer["payee"] in ("Al", "Bo") and type(answer["urgent"]) is bool
        )
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    any_object = ask(client, ASKED, response_format={"type": "json_object"}, max_tokens=3)
    assert any_object.choices[0].message.content.startswith("{")


def test_a_call_that_is_demanded_is_made_with_arguments_that_fit(client):
    pay = {"type": "function", "function": {"name": "pay", "parameters": PAYMENT, "strict": True}}
    named = {"type": "function", "function": {"name": "pay"}}
    for tools, choice in (([pay], "required"), ([*TOOLS, pay], named)):
        (answer,) = ask(client, ASKED, tools=tools, tool_choice=choice).choices
        (call,) = answer.message.tool_calls
        assert (answer.finish_reason, call.function.name) == ("tool_calls", "pay")
        assert list(json.loads(call.function.arguments)) == ["payee", "urgent"]


def test_log_probabilities_are_the_models_own(client, trained):
    prompt = trained.tokenizer.encode("Weather in")
    best = trained.load("tuned")(torch.tensor([prompt])).logits[0, -1].log_softmax(0).topk(2)
    expected = {
        trained.tokenizer.decode([token]): pytest.approx(value, abs=1e-4)
        for value, token in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    }
    (choice,) = client.completions.create(model="any", prompt=prompt, logprobs=2, max_tokens=3).choices
    assert choice.logprobs.top_logprobs[0] == expected
    assert "".join(choice.logprobs.tokens) == choice.text and choice.logprobs.text_offset[1] == len(
        choice.logprobs.tokens[0]
    )

    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 5}
    content = ask(client, ASKED, **options).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in ask(client, ASKED, stream=True, **options)]
    assert [each.token for chunk in filter(None, chunks) for each in chunk.content] == [each.token for each in content]
    assert len(content) == 5 and all(each.top_logprobs[0].logprob == each.logprob < 0 for each in content)
    assert [len(each.top_logprobs) for each in content] == [3] * 5


def test_clients_are_served_together_and_get_what_they_would_alone(client):
    def answer(seed):
        return ask(client, ASKED, temperature=1 + seed / 10, seed=seed, max_tokens=5 + seed).choices[0].message.content

    endless = {"logit_bias": {"50": 100}, "max_tokens": 1500}
    with client.completions.create(model="any", prompt="It is", stream=True, **endless) as long:
        next(long), next(long)
        with ThreadPoolExecutor(8) as threads:
            together = list(threads.map(answer, range(8)))
    assert together == list(map(answer, range(8)))


def test_each_of_several_prompts_is_continued(client):
    prompts = ["Weather in", "It is"]
    together = client.completions.create(model="any", prompt=prompts, temperature=1e-45).choices
    alone = [client.completions.create(model="any", prompt=prompt).choices[0] for prompt in prompts]
    assert [choice.text for choice in together] == [choice.text for choice in alone]


def test_the_responses_api_gives_the_same_call_and_answer(client):
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    (expected,) = ask(client, ASKED, tools=TOOLS).choices[0].message.tool_calls
    (call,) = client.responses.create(model="any", input=ASKED[0]["content"], tools=tools).output
    assert (call.name, call.arguments) == (expected.function.name, expected.function.arguments)
    history = [*ASKED, call, {"type": "function_call_output", "call_id": call.call_id, "output": '{"temp": 3}'}]
    with client.responses.stream(model="any", input=history, tools=tools) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "degrees" in "".join(pieces) == stream.get_final_response().output_text
    cut = client.responses.create(model="any", input=history, tools=tools, max_output_tokens=2)
    assert (cut.status, cut.usage.output_tokens) == ("incomplete", 2)


def test_every_field_of_the_api_is_checked(client):
    """OpenAI's client lists the fields. One that took any value would be one that is ignored."""
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatFields
    from openai.types.completion_create_params import CompletionCreateParamsBase as TextFields
    from openai.types.responses.response_create_params import ResponseCreateParamsBase as ResponseFields

    for path, fields, body in (
        ("/chat/completions", ChatFields, {"messages": ASKED}),
        ("/completions", TextFields, {"prompt": "It is"}),
        ("/responses", ResponseFields, {"input": "It is"}),
    ):
        for name in fields.__annotations__:
            with pytest.raises(openai.BadRequestError) as refused:
                client.post(path, body=body | {name: [[[0.5]]]}, cast_to=object)
            assert refused.value.param.split(".")[0] == name


def test_a_key_is_required_off_loopback_and_checked(client, caller):
    stranger = client.with_options(api_key="another")
    for request in (stranger.models.list, lambda: ask(stranger, ASKED)):
        with pytest.raises(openai.AuthenticationError):
            request()
    assert "FTLAUNCH_API_KEY" in ftlaunch("serve", caller, "--port", 0, "--host", "0.0.0.0", expect=2).stderr


def test_sampling_follows_its_seed(client):
    one, same, other = (ask(client, ASKED, temperature=2, seed=seed, max_tokens=12).choices[0] for seed in (1, 1, 2))
    assert one.message.content == same.message.content != other.message.content


def test_bad_requests_are_answered_and_the_model_cannot_be_changed(client, caller):
    for messages, options, words in (
        ([{"role": "user", "content": "x " * 3000}], {}, "2,048 positions"),
        ([{"role": "narrator", "content": "x"}], {}, "narrator"),
        (ASKED, {"extra_body": {"generation_config": "{}"}}, "generation_config"),
        (ASKED, {"top_logprobs": 2}, "top_logprobs"),
        (ASKED, {"response_format": {"type": "json_schema"}}, "response_format"),
        (ASKED, {"response_format": schema_format({"$ref": "#"})}, "schema"),
        (ASKED, {"response_format": schema_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        (ASKED, {"tool_choice": "required"}, "tool_choice"),
        (ASKED, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        (ASKED, {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        (ASKED, {"logit_bias": {"999999": 5}}, "no token 999999"),
        (ASKED, {"temperature": 3}, "temperature"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            ask(client, messages, **options)
    for prompt in ("", [], [[]], [-1]):
        with pytest.raises(openai.BadRequestError, match="prompt"):
            client.completions.create(model="any", prompt=prompt)
    with pytest.raises(openai.NotFoundError):
        client.post(f"http://127.0.0.1:{client.base_url.port}/reset", cast_to=object)
    assert "another --port" in ftlaunch("serve", caller, "--port", client.base_url.port, expect=2).stderr
