"""Tiny tokenizers with real or imitated chat templates."""

import re
from importlib.util import find_spec
from pathlib import Path

from ftlaunch.config.schema import Config, DataConfig, TokenizerConfig
from ftlaunch.data.chat.messages import Conversation, read_messages
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.lengths import LengthLimit
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary
from tests.tiny import tiny_tokenizer

SHIPPED = Path(find_spec("trl").origin).parent / "chat_templates"
IMITATED = Path(__file__).with_name("templates")
TAGS = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+_of_\w+>|<\w+\|>|</s>|</assistant>|\[/?ASK\]")
# What real models list in their generation config, besides the token that ends an answer.
STOPS = ("<|END_OF_TURN_TOKEN|>", "<|call|>", "<|observation|>", "<|tool_response>", "<|eom_id|>")


def with_template(source):
    tokenizer = tiny_tokenizer(chat=False)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(sorted(set(TAGS.findall(source))), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


def imitated(name="", *stops, source=""):
    """The `parts` of a model with one of our templates, which stops at these tokens."""
    tokenizer = with_template(source or (IMITATED / f"{name}.jinja").read_text(encoding="utf-8"))
    rows, ends = len(tokenizer), tokenizer.convert_tokens_to_ids(list(stops or [tokenizer.eos_token]))
    vocabulary = Vocabulary(model_rows=rows, rows=rows, pad_id=tokenizer.pad_token_id, end_ids=ends)
    return tokenizer, vocabulary, ModelShape(model_type="tiny", vocab_size=rows, max_positions=None)


def encoder_for(tokenizer, limit=10**6, train_on="responses", **template_args):
    config = Config(data=DataConfig(train_on=train_on), tokenizer=TokenizerConfig(template_args=template_args))
    added = tokenizer.get_added_vocab()
    stops = [added[token] for token in STOPS if token in added]
    if "<|observation|>" in added:
        stops.append(added["<|user|>"])
    return Encoder(config, tokenizer, [tokenizer.eos_token_id, *stops], LengthLimit(limit, may_cut=True), False)


def encode(encoder, messages, tools=None):
    *history, answer = read_messages(messages)
    (encoded,) = encoder.encode([encoder.draft(Conversation(history, answer, tools=tools), with_prompt=True)])
    return encoded.examples[0], encoded
