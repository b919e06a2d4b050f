from functools import cache

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from ftlaunch.data.chat.formats import PLAIN
from ftlaunch.data.chat.messages import Conversation
from ftlaunch.data.chat.pieces import PieceTokenizer
from ftlaunch.data.chat.template import BREAK
from ftlaunch.data.chat.turns import Piece
from ftlaunch.data.rows import BadRow
from ftlaunch.data.store import IGNORE_INDEX
from tests.data.helpers import assistant, model, spans, system, user
from tests.data.templating import SHIPPED, encode, encoder_for, with_template
from tests.tiny import CORPUS

THREE_TURNS = [
    system("SEE0"),
    *(turn for number in "123" for turn in (user(f"SEE{number}"), assistant(f"LEARN{number}"))),
]
quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def test_training_sees_the_prompt_that_transformers_gives_inference():
    tokenizer = with_template((SHIPPED / "qwen3.jinja").read_text(encoding="utf-8"))
    messages = THREE_TURNS
    example, _ = encode(encoder_for(tokenizer, enable_thinking=False), messages)
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, enable_thinking=False)[
        "input_ids"
    ]
    assert example.input_ids[: len(prompt)] == prompt
    assert spans(tokenizer, example, True) == [f"LEARN{number}<|im_end|>" for number in "123"]
    with pytest.raises(BadRow, match="thinking turned off"):
        encode(encoder_for(tokenizer, enable_thinking=False), [user("q"), assistant("a", reasoning_content="Hm.")])


def test_no_token_merges_across_the_prompts_end():
    tokenizer = with_template(PLAIN.replace("{{ 'Assistant:' }}", "{{ 'Assistant: ' }}"))
    assert len(tokenizer.encode(" the")) == 1
    example, _ = encode(encoder_for(tokenizer), [user("q"), assistant("the")])
    assert spans(tokenizer, example, False) == ["User: q\n\nAssistant: "]
    assert spans(tokenizer, example, True) == ["the<|endoftext|>"]


@pytest.mark.parametrize("name", ["phi3", "mistral", None])
def test_sentencepiece_gets_no_extra_space_and_no_second_start_token(name):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    special = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|end|>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=list("\n[]/INSU"), show_progress=False)
    backend.train_from_iterator(CORPUS.split(), trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (SHIPPED / f"{name}.jinja").read_text() if name else "{{ bos_token }}" + PLAIN
    messages = [user("the question"), assistant("the answer"), user("more"), assistant("nothing")]
    encoder = encoder_for(tokenizer)

    example, _ = encode(encoder, messages)
    assert example.input_ids == tokenizer.apply_chat_template(messages)["input_ids"][: len(example.input_ids)]
    for text in ("the answer", "<s>the answer</s>"):
        (ids,) = (each.examples[0].input_ids for each in encoder.encode([encoder.draft(Conversation(text=text))]))
        assert (ids[0], ids.count(0), ids[-1], ids.count(1)) == (0, 1, 1, 1)


@pytest.mark.parametrize("scheme", ["first", "always", "stripping"])
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.data())
def test_texts_get_the_same_tokens_together_as_alone(scheme, data):
    text = st.lists(st.sampled_from(["<a>", "<b>", "<b>>", " ", "\n", "the", ">", BREAK]), max_size=4).map("".join)
    head, tail, middles = data.draw(st.tuples(text, text, st.lists(text, min_size=2, max_size=3)))
    sequences = [[Piece(head + middle + tail, False), Piece("the answer", True)] for middle in middles]
    tokens = piece_tokenizer(scheme)
    assert tokens.encode(sequences) == [tokens.encode([each])[0] for each in sequences]


@cache
def piece_tokenizer(scheme):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme.replace("stripping", "first"), split=False)
    backend.train_from_iterator(CORPUS.split(), trainers.BpeTrainer(initial_alphabet=list("\n<>"), show_progress=False))
    strips = scheme == "stripping"
    backend.add_special_tokens([AddedToken(each, lstrip=strips, rstrip=strips) for each in ("<a>", "<b>", "<b>>")])
    return PieceTokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), [], [])


fragments = st.sampled_from(
    ["<|im_end|>", "<|im_start|>", "<|pad|>", "\n", " ", "the", "{{ x }}", "assistant", "é", "語"]
)
texts = st.lists(fragments | st.text(st.characters(codec="utf-8", max_codepoint=0x2FFF)), min_size=1, max_size=6)
texts = texts.map("".join).filter(lambda text: text.strip() and not text.rstrip().endswith("<|im_end|>"))
exchanges = st.lists(st.tuples(texts, texts), min_size=1, max_size=4)


def messages_of(pairs):
    return [turn for question, answer in pairs for turn in (user(question), assistant(answer))]


@quick
@given(exchanges)
def test_any_text_is_learned_exactly_and_stays_text(pairs):
    tokenizer = model()[0]
    example, _ = encode(encoder_for(tokenizer), messages_of(pairs))
    assert spans(tokenizer, example, True) == [f"{answer}<|im_end|>" for _, answer in pairs]
    assert all(label in (IGNORE_INDEX, token) for token, label in zip(example.input_ids, example.labels, strict=True))
    assert example.input_ids.count(tokenizer.eos_token_id) == 2 * len(pairs)
    assert tokenizer.pad_token_id not in example.input_ids


@quick
@given(exchanges, st.integers(2, 80))
def test_a_cut_keeps_the_answer_or_says_so(pairs, limit):
    tokenizer = model()[0]
    whole, uncut = encode(encoder_for(tokenizer), messages_of(pairs))
    answer = whole.input_ids[len(whole.labels) - whole.labels[::-1].index(IGNORE_INDEX) :]
    example, encoded = encode(encoder_for(tokenizer, limit), messages_of(pairs))

    assert len(example.input_ids) == min(limit, len(whole.input_ids))
    assert example.labels[0] == IGNORE_INDEX != example.labels[-1]
    assert bool(encoded.remarks - uncut.remarks) == (len(whole.input_ids) > limit)
    if "answer_cut" in encoded.remarks:
        assert len(answer) > limit - max(1, limit // 8)
        assert example.labels[-1] != tokenizer.eos_token_id
    else:
        assert example.labels[-len(answer) :] == answer
