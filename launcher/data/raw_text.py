"""Prepares a tokenizer that fits the data. Raw text needs no chat template, and sources may bring their own."""

from dataclasses import replace
from typing import Any

from ftlaunch.config.schema import Config
from ftlaunch.data.prepare import prepare_data
from ftlaunch.data.row_keys import KnownRows
from ftlaunch.data.splitting import Splitter, split_rows
from ftlaunch.data.store import read_manifest
from ftlaunch.data.summary import DataSummary
from ftlaunch.data.tokenizer import prepare_tokenizer
from ftlaunch.findings import Finding, Refusal
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary


def prepare_tokenizer_and_data(
    config: Config,
    folder: str,
    shape: ModelShape,
    stored: Vocabulary | None = None,
    earlier: KnownRows | None = None,
    split: Splitter = split_rows,
) -> tuple[Any, Vocabulary, DataSummary, list[Finding]]:
    """Prepares both together, since only the prepared data shows that it is all raw text.

    A run that has begun keeps its `stored` vocabulary, and its way to `split` the rows.
    """
    tokenizer, vocabulary, findings = prepare_tokenizer(config, folder, shape)
    try:
        data, data_findings = prepare_data(config, tokenizer, vocabulary, shape, earlier, split)
    except Refusal as refusal:
        raise Refusal(*findings, *refusal.findings) from None
    if own := read_manifest(data.folder)["own_template"]:
        as_trained = replace(config, tokenizer=replace(config.tokenizer, chat_template=own))
        tokenizer, vocabulary, findings = prepare_tokenizer(as_trained, folder, shape)
    is_raw = (
        config.task_spec.examples == "responses"
        and data.has_labels
        and read_manifest(data.folder)["prompts"]["is_text"]
    )
    if is_raw and any(finding.code in ("pad_token", "chat_template") for finding in findings):
        plain = prepare_tokenizer(config, folder, shape, for_raw_text=True)
        if not stored or (stored.rows, stored.pad_id) == (plain[1].rows, plain[1].pad_id):
            tokenizer, vocabulary, findings = plain
            if any(finding.code == "data_special_tokens" for finding in data_findings):  # It may spell the pad token.
                data, data_findings = prepare_data(config, tokenizer, vocabulary, shape, earlier, split)
    return tokenizer, vocabulary, data, findings + data_findings
