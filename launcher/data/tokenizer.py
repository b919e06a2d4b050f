"""Loads a tokenizer and makes it safe to train with: pad token, new tokens, chat template, every id in range."""

import copy
import json
import re
from pathlib import Path
from typing import Any

from ftlaunch.common.terminal import one_line
from ftlaunch.config.schema import Config
from ftlaunch.config.template_marks import START, TOKEN_BREAK
from ftlaunch.data.chat.formats import PLAIN, WITH_START_TOKEN
from ftlaunch.data.chat.template import ChatTemplate, read_template
from ftlaunch.data.rows import BadRow
from ftlaunch.findings import Finding, note, refuse, warning
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary

ROW_MULTIPLE = 64
LABEL_START = "label_start_ids"
"""The tokenizer's setting, saved with it, for what an encoder-decoder is forced to write before each answer."""
NEW_PAD = "<|pad_token|>"
_FILLER = re.compile(r"<\|filler_\d+\|>")
_RESERVED = [
    re.compile(r"<\|?(finetune_right_pad(_id)?|pad|padding|pad_token)\|?>|\[pad\]", re.IGNORECASE),
    re.compile(r"<\|?(reserved_special_token_|reserved_|unused_?|SPECIAL_)\d+\|?>|\[(unused|control_)\d+\]"),
]


def prepare_tokenizer(
    config: Config, folder: str, shape: ModelShape, *, for_raw_text: bool = False
) -> tuple[Any, Vocabulary, list[Finding]]:
    """Loads and completes the tokenizer. All changes survive saving, and preparing the saved one changes nothing."""
    tokenizer = _load(folder, config)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
    findings = _check_size(tokenizer, shape.vocab_size, config.model.name)
    known_rows = min(shape.vocab_size, _size(tokenizer))
    own_end = tokenizer.eos_token_id
    findings += _set_start_and_end(tokenizer, config)
    generation = _read_settings(Path(folder) / "config.json") | _read_settings(Path(folder) / "generation_config.json")
    stops = _stop_ids(tokenizer, generation, config.model.name)

    tokenizer.init_kwargs.pop(LABEL_START, None)
    if shape.encoder_decoder and (forced := generation.get("forced_bos_token_id")) is not None:
        tokenizer.init_kwargs[LABEL_START] = [forced]

    findings += _add_tokens(tokenizer, config.tokenizer.add_tokens)
    learnable = set(tokenizer.convert_tokens_to_ids(list(config.tokenizer.add_tokens)))
    findings += _set_pad(tokenizer, config.tokenizer.pad_token, may_add=not for_raw_text)
    findings += _set_template(tokenizer, config, folder, is_needed=not (shape.encoder_decoder or for_raw_text))
    end_ids = stops
    template_ids = []
    if tokenizer.chat_template:
        template = _try_template(tokenizer, config, stops, findings)
        end_ids = list(dict.fromkeys([tokenizer.convert_tokens_to_ids(template.end), *stops]))
        template_ids = sorted(set(tokenizer.convert_tokens_to_ids(template.control.findall(template.sample()))))

    rows = shape.vocab_size
    if _size(tokenizer) > rows:
        rows = -(-_size(tokenizer) // ROW_MULTIPLE) * ROW_MULTIPLE
        # peft sizes the embedding by the tokenizer when it loads an adapter, so the two have to match.
        tokenizer.add_tokens([f"<|filler_{row}|>" for row in range(_size(tokenizer), rows)], special_tokens=True)
        findings.append(note("vocabulary", f"the embedding grows from {shape.vocab_size:,} to {rows:,} rows"))
        if shape.model_type in ("t5", "mt5", "umt5") and config.lora.enabled:
            message = (
                "plain peft ties the head of a T5 when it grows the embedding, so it may load this adapter wrongly"
            )
            findings.append(warning("vocabulary", message, "for use outside ftlaunch, run `ftlaunch export`"))

    pad_id = tokenizer.pad_token_id
    unused = {index for index, token in tokenizer.added_tokens_decoder.items() if _FILLER.fullmatch(token.content)}
    unused |= {*range(_size(tokenizer), rows), *(generation.get("suppress_tokens") or [])}
    if pad_id >= known_rows or tokenizer.pad_token == NEW_PAD:
        unused.add(pad_id)
    unused -= {*learnable, *end_ids, *template_ids}
    vocabulary = Vocabulary(
        model_rows=shape.vocab_size,
        rows=rows,
        pad_id=pad_id,
        end_ids=end_ids,
        suppressed_ids=sorted(index for index in unused if index < rows),
        new_ids=[index for index in range(known_rows, _size(tokenizer)) if index not in unused],
        template_ids=template_ids,
        foreign_end=end_ids[0] not in stops or (end_ids[0] != own_end and end_ids[0] not in _stated_stops(generation)),
        known_rows=known_rows,
    )
    return tokenizer, vocabulary, findings


def has_tokenizer(folder: str) -> bool:
    """Whether the folder has tokenizer files. Without them, transformers silently builds an empty tokenizer."""
    return any(any(Path(folder).glob(each)) for each in ("token*", "vocab*", "*.model", "*.tiktoken", "tekken*"))


def _load(folder: str, config: Config) -> Any:
    from transformers import AutoTokenizer

    name = config.tokenizer.name or config.model.name
    fix = "use a model folder that has its tokenizer's files; tokenizer.save_pretrained(FOLDER) writes them"
    if not has_tokenizer(folder):
        raise refuse("tokenizer", f"{name} has no tokenizer", fix)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.model.trust_remote_code)
    except Exception as failure:  # The tokenizers library raises plain Exception.
        if "trust_remote_code" in str(failure):
            fix = "read that code, then allow it with model.trust_remote_code=true"
            raise refuse("tokenizer", f"the tokenizer of {name} needs code from its repository", fix) from None
        raise refuse("tokenizer", f"the tokenizer of {name} cannot be loaded: {one_line(failure, 300)}", fix) from None
    if not set(tokenizer.encode("the", add_special_tokens=False)) - {tokenizer.unk_token_id}:
        raise refuse("tokenizer", f"the tokenizer of {name} has no vocabulary", fix)
    return tokenizer


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
    except (OSError, ValueError, AttributeError):
        return {}


def _size(tokenizer: Any) -> int:
    """One more than the highest id, which is more than `len` where the ids have gaps."""
    return int(max(len(tokenizer), max(tokenizer.added_tokens_decoder, default=0) + 1))


def _check_size(tokenizer: Any, rows: int, name: str) -> list[Finding]:
    """Reports ids beyond the embedding. Added tokens can be given rows; a larger base vocabulary cannot."""
    beyond = {index: token for token, index in tokenizer.get_vocab().items() if index >= rows}
    if beyond.keys() - tokenizer.added_tokens_decoder.keys():
        raise refuse(
            "index_out_of_range",
            f"the tokenizer of {name} has ids up to {max(beyond):,}, but the model's embedding has only {rows:,} rows, "
            "so it belongs to another model",
            "put the tokenizer that the model was trained with in its folder",
        )
    tokens = [beyond[index] for index in sorted(beyond) if not _FILLER.fullmatch(beyond[index])]
    if not tokens:
        return []
    shown = ", ".join(tokens[:5]) + (", ..." if len(tokens) > 5 else "")
    return [
        warning("vocabulary", f"the tokenizer has tokens that the model has no rows for ({shown}); they get new rows")
    ]


def _stated_stops(generation: dict[str, Any]) -> list[int]:
    stated = generation.get("eos_token_id", [])
    return stated if isinstance(stated, list) else [stated]


def _stop_ids(tokenizer: Any, generation: dict[str, Any], name: str) -> list[int]:
    candidates = [tokenizer.eos_token_id, *_stated_stops(generation)]
    # A config's default id can be any ordinary token of another tokenizer.
    ids = [index for index in dict.fromkeys(candidates) if index in tokenizer.added_tokens_decoder]
    if not ids:
        fix = 'set "eos_token" in its tokenizer_config.json'
        raise refuse("tokenizer", f"{name} has no end token, so it could never learn to stop", fix)
    if tokenizer.eos_token is None:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ids[0])
    return ids


def _set_start_and_end(tokenizer: Any, config: Config) -> list[Finding]:
    findings = []
    for name in ("bos_token", "eos_token"):
        token = getattr(config.tokenizer, name)
        if token and token != getattr(tokenizer, name) and tokenizer.add_special_tokens({name: token}):
            findings.append(note("vocabulary", f"tokenizer.{name} {token} is a new token"))
    return findings


def _add_tokens(tokenizer: Any, tokens: list[str]) -> list[Finding]:
    from tokenizers import AddedToken

    if not all(tokens):
        raise refuse("tokenizer", "tokenizer.add_tokens has an empty token", "remove it from the list")
    vocabulary = tokenizer.get_vocab() if tokens else {}
    present = [token for token in tokens if token in vocabulary]
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in vocabulary])
    return [note("vocabulary", f"already in the vocabulary, and not added: {', '.join(present)}")] if present else []


def _set_pad(tokenizer: Any, wanted: str | None, may_add: bool) -> list[Finding]:
    if not wanted and tokenizer.pad_token is not None:
        return []
    added = [token.content for _, token in sorted(tokenizer.added_tokens_decoder.items())]
    if wanted:
        if wanted not in added and wanted in tokenizer.get_vocab():
            raise refuse(
                "tokenizer",
                f'tokenizer.pad_token "{wanted}" is ordinary text, which would vanish from every answer',
                "leave it unset, or name a special or a new token",
            )
        tokenizer.add_special_tokens({"pad_token": wanted})
        return []
    in_use = str(tokenizer.chat_template)
    reserved = (token for pattern in _RESERVED for token in added if pattern.fullmatch(token) and token not in in_use)
    pad = next(reserved, NEW_PAD if may_add else tokenizer.eos_token)
    tokenizer.add_special_tokens({"pad_token": pad})
    return [note("pad_token", f"the tokenizer has no pad token; {pad} is {'used' if pad in added else 'added'}")]


def _set_template(tokenizer: Any, config: Config, folder: str, is_needed: bool) -> list[Finding]:
    if given := config.tokenizer.chat_template:
        tokenizer.chat_template = _started(tokenizer, read_template(given))
    elif not tokenizer.chat_template:
        # Multimodal models may keep theirs with the processor.
        tokenizer.chat_template = _read_settings(Path(folder) / "chat_template.json").get("chat_template")
    if tokenizer.chat_template or not is_needed:
        return []
    tokenizer.chat_template = plain_template(tokenizer)
    message = (
        'the model has no chat template; a plain "User: ... Assistant: ..." one is used, and saved with the result'
    )
    return [note("chat_template", message, "give your own with tokenizer.chat_template=FILE")]


def plain_template(tokenizer: Any) -> str:
    return _started(tokenizer, PLAIN)


def _started(tokenizer: Any, template: str) -> str:
    starts = tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    template = "{{ bos_token }}" * (starts and template in WITH_START_TOKEN) + template
    return template.replace(START, ("{{ bos_token }}" + TOKEN_BREAK) * starts)


def with_template(tokenizer: Any, setting: str) -> Any:
    """Returns a copy of the tokenizer with another chat template."""
    other = copy.copy(tokenizer)
    other.chat_template = _started(tokenizer, read_template(setting))
    return other


def _try_template(tokenizer: Any, config: Config, stops: list[int], findings: list[Finding]) -> ChatTemplate:
    arguments = config.tokenizer.template_args
    try:
        template = ChatTemplate(tokenizer, arguments, stops)
    except (BadRow, ValueError) as failure:
        message = f"the chat template fails on a simple conversation: {getattr(failure, 'detail', failure)}"
        raise refuse("chat_template", message, "correct tokenizer.chat_template or tokenizer.template_args") from None
    for name in arguments:
        if name not in str(tokenizer.chat_template):
            findings.append(warning("chat_template", f'the chat template does not use the argument "{name}"'))
    if tags := sorted(set(re.findall(r"<\|[^<>\s]+\|>|<\w+_of_turn>", template.control.sub("", template.sample())))):
        message = f"the chat template writes {', '.join(tags)}, which this tokenizer spells out as ordinary text"
        findings.append(warning("chat_template", message, "make each one token by listing it in tokenizer.add_tokens"))
    return template
