import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from ftlaunch.config.schema import Config, TokenizerConfig
from ftlaunch.data.tokenizer import prepare_tokenizer
from ftlaunch.findings import Refusal
from ftlaunch.model.shape import ModelShape
from tests.data import helpers
from tests.tiny import CHATML, tiny_tokenizer

CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def saved(folder, *special, **options):
    tokenizer = tiny_tokenizer(**options)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def prepare(folder, rows, **settings):
    shape = ModelShape(model_type="tiny", vocab_size=rows, max_positions=None)
    return prepare_tokenizer(Config(tokenizer=TokenizerConfig(**settings)), str(folder), shape)


def test_a_complete_tokenizer_is_left_as_it_is(tmp_path):
    tokenizer, vocabulary, findings = prepare(saved(tmp_path), 515)
    assert (len(tokenizer), vocabulary.grows, findings) == (515, False, [])
    assert (vocabulary.new_ids, vocabulary.suppressed_ids, vocabulary.end_ids) == ([], [], [514])


def test_a_missing_pad_token_is_added_and_everything_survives_saving(tmp_path):
    tokenizer, vocabulary, _ = prepare(saved(tmp_path / "base", chat=False, pad=False), 512, add_tokens=["<sku>"])
    assert (vocabulary.rows, vocabulary.new_ids, vocabulary.pad_id) == (576, [512], 513)
    assert vocabulary.suppressed_ids == list(range(513, 576))
    tokenizer.save_pretrained(tmp_path / "out")

    loaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (len(loaded), loaded.pad_token_id, loaded.padding_side) == (576, 513, "left")
    assert loaded.decode(loaded.encode("a<sku>"), skip_special_tokens=True) == "a<sku>"
    assert loaded.apply_chat_template(CHAT, tokenize=False) == "User: q\n\nAssistant: a<|endoftext|>"

    # A run can start from this one's adapter, on the old embedding, or from its full weights.
    assert prepare(tmp_path / "out", 512, add_tokens=["<sku>"])[1] == vocabulary
    again, grown, _ = prepare(tmp_path / "out", 576)
    assert grown == replace(vocabulary, model_rows=576, known_rows=576, new_ids=[])
    assert again.get_vocab() == tokenizer.get_vocab()


def test_a_reserved_token_pads_without_growing(tmp_path):
    tokenizer, vocabulary, _ = prepare(saved(tmp_path, "<|reserved_special_token_0|>", pad=False), 515)
    assert (tokenizer.pad_token, vocabulary.grows) == ("<|reserved_special_token_0|>", False)


def test_the_end_token_can_pad_and_is_not_suppressed(tmp_path):
    _, vocabulary, _ = prepare(saved(tmp_path, chat=False, pad=False), 512, pad_token="<|endoftext|>")
    assert (vocabulary.pad_id, vocabulary.grows, vocabulary.suppressed_ids) == (0, False, [])


def test_spare_rows_are_used_before_growing_and_the_rest_suppressed(tmp_path):
    _, vocabulary, _ = prepare(saved(tmp_path), 520, add_tokens=["<sku>"])
    assert (vocabulary.rows, vocabulary.new_ids, vocabulary.suppressed_ids) == (520, [515], [516, 517, 518, 519])


def test_added_tokens_beyond_the_model_are_repaired_and_a_foreign_tokenizer_refused(tmp_path):
    _, vocabulary, findings = prepare(saved(tmp_path), 513)
    assert (vocabulary.rows, vocabulary.new_ids) == (576, [513, 514])
    assert "<|im_start|>" in findings[0].message
    with pytest.raises(Refusal, match="belongs to another model"):
        prepare(tmp_path, 400)


def test_the_templates_end_token_and_the_models_all_end_generation(tmp_path):
    saved(tmp_path, "<|im_start|>", "<|im_end|>", "<|stop|>", chat=False)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 515]}))
    (tmp_path / "mine.jinja").write_text(CHATML)
    _, vocabulary, _ = prepare(tmp_path, 516, chat_template=str(tmp_path / "mine.jinja"))
    assert (vocabulary.end_ids, vocabulary.template_ids, vocabulary.foreign_end) == ([514, 0, 515], [513, 514], True)


def test_template_tags_that_are_not_tokens_and_unused_arguments_are_reported(tmp_path):
    _, vocabulary, findings = prepare(saved(tmp_path, chat=False), 513, chat_template=CHATML, template_args={"x_y": 1})
    assert vocabulary.end_ids == [0]
    assert '"x_y"' in findings[0].message and "<|im_end|>, <|im_start|>" in findings[1].message


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"chat_template": "{% for %}"}, "fails on a simple conversation"),
        ({"chat_template": "{{ 'hello' }}"}, "does not show the messages"),
        ({"chat_template": "missing.jinja"}, "neither Jinja nor a readable file"),
        ({"pad_token": "a"}, "ordinary text"),
        ({"add_tokens": [""]}, "empty token"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, said):
    with pytest.raises(Refusal, match=said):
        prepare(saved(tmp_path), 515, **settings)


@pytest.mark.parametrize("forced", [None, 7])
def test_an_encoder_decoders_labels_start_with_the_token_that_generation_forces(tmp_path, forced):
    (saved(tmp_path, encoder_decoder=True) / "generation_config.json").write_text(
        json.dumps({"forced_bos_token_id": forced})
    )
    shape = ModelShape(model_type="tiny", vocab_size=513, max_positions=None, encoder_decoder=True)
    tokenizer, vocabulary, _ = prepare_tokenizer(Config(), str(tmp_path), shape)
    tokenizer.save_pretrained(tmp_path / "run")  # `ftlaunch eval` encodes other files with this one.
    path = helpers.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "yes"}])
    for each in (tokenizer, AutoTokenizer.from_pretrained(tmp_path / "run")):
        (example,) = helpers.prepare(path, parts=(each, vocabulary, shape)).examples()
        assert example.labels == ([forced] if forced else []) + tokenizer.encode("yes")


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(Refusal, match="has no tokenizer"):
        prepare(tmp_path, 32000)
