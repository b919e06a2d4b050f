import json
from dataclasses import replace

import pytest

from ftlaunch.config.schema import Config, DataConfig
from ftlaunch.data.prepare import prepare_eval_file
from ftlaunch.data.raw_text import prepare_tokenizer_and_data
from ftlaunch.data.store import Examples
from ftlaunch.model.shape import ModelShape
from tests.data.helpers import numbered, write_jsonl
from tests.driving import ftlaunch, train

SHAPE = ModelShape(model_type="llama", vocab_size=512, max_positions=256)


@pytest.fixture
def base(tiny):
    return str(tiny(chat=False, pad=False))


@pytest.fixture
def texts(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": f"The fox {number} <|pad_token|>"} for number in range(8)])


def test_raw_text_leaves_a_base_model_as_it_was(job, base, texts, tmp_path):
    run = train(
        tmp_path / "run", *job, f"model.name={base}", f"data.path={texts}", "train.max_steps=1", "data.eval_size=0"
    )
    assert json.loads((run / "run.json").read_text())["vocabulary"]["rows"] == 512
    assert Examples(run / "data", "train")[0].input_ids and not list((run / "model").glob("chat_template*"))
    ftlaunch("generate", run, "The fox", "--max-new-tokens=2")


def test_chats_and_a_run_that_has_begun_keep_their_pad_token_and_template(base, texts, tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", numbered(3))
    config = Config(data=DataConfig(path=str(chats)))
    tokenizer, grown, _, _ = prepare_tokenizer_and_data(config, base, SHAPE)
    assert grown.grows and tokenizer.chat_template
    config = replace(config, data=DataConfig(path=str(texts)))
    assert prepare_tokenizer_and_data(config, base, SHAPE, stored=grown)[1] == grown

    tokenizer, vocabulary, _, _ = prepare_tokenizer_and_data(config, base, SHAPE)
    held, _ = prepare_eval_file(config, tokenizer, vocabulary, SHAPE, str(chats), detect=True)
    assert tokenizer.decode(Examples(held.folder, "eval")[0].input_ids).startswith("User: q0")
    assert not tokenizer.chat_template
