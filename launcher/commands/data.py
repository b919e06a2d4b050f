"""`ftlaunch data`: shows what the model will see, and which of it it will learn."""

import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from ftlaunch.commands.options import Parser, config_from
from ftlaunch.common import terminal
from ftlaunch.common.outputs import Output
from ftlaunch.config.paths import with_absolute_paths
from ftlaunch.config.schema import Config
from ftlaunch.data.store import IGNORE_INDEX, SPLITS, Examples
from ftlaunch.data.summary import SEE_THE_DATA, DataSummary
from ftlaunch.findings import Exit, Finding, refuse
from ftlaunch.run.protection import check_outside_runs, is_data_of

BINS = 8
BAR_WIDTH = 40
LONGEST_SPAN = 600
LEARNED_STYLE = "bold green"


def main(argv: list[str]) -> int:
    parser = Parser("data", "Shows what the model will see, and which of it it will learn.", json=True)
    parser.add_config()
    parser.add_argument(
        "--dump", metavar="FILE", help="write each example's tokens as JSON lines; - is standard output"
    )
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="how many examples to show (3)")
    parser.add_argument("--full", action="store_true", help="do not shorten long examples")
    arguments = parser.parse(argv)
    if arguments.json and arguments.dump == "-":
        raise refuse("usage", "--json and `--dump -` both need standard output", "give --dump a file")
    config = config_from(arguments)
    dump_to = _checked_dump(arguments.dump, config) if arguments.dump else None
    terminal.say_waiting("preparing the data")
    # With the paths that a launch has, so that one finds the result in the cache.
    tokenizer, summary, findings, encoder_decoder = _prepare(with_absolute_paths(config))

    if dump_to:
        with dump_to as file:
            _dump(summary, file)
    train = Examples(summary.folder, "train")
    if arguments.json:
        bins = [
            {"from": low, "to": high, "examples": count} for low, high, count in histogram(np.asarray(train.lengths))
        ]
        terminal.print_json(terminal.findings_json(findings) | asdict(summary) | {"histogram": bins})
        return Exit.DONE
    if arguments.dump != "-":
        _print_summary(summary, train)
        _print_examples(train, arguments.examples, tokenizer, encoder_decoder, arguments.full)
    terminal.print_findings(findings)
    return Exit.DONE


def _checked_dump(name: str, config: Config) -> AbstractContextManager[IO[str]]:
    """Refuses a place that `--dump` may not write to. Returns what opens it."""
    if name == "-":
        return nullcontext(sys.stdout)
    path = Path(name).expanduser()
    if path.is_char_device() or path.is_fifo():
        return path.open("w", encoding="utf-8")
    fix = "give --dump another file"
    if is_data_of(config, path):
        raise refuse("usage", f"--dump would overwrite or join the data, as {path}", fix)
    check_outside_runs(path)
    output = Output(path, fix=f"{fix}, or remove it")
    output.check()
    return _opened(output)


@contextmanager
def _opened(output: Output) -> Iterator[IO[str]]:
    with output.writing() as staging, staging.open("w", encoding="utf-8") as file:
        yield file


def _prepare(config: Config) -> tuple[Any, DataSummary, list[Finding], bool]:
    # These import torch, which --help and a mistyped setting should not wait for.
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from ftlaunch.data.raw_text import prepare_tokenizer_and_data
    from ftlaunch.model.describe import describe_model
    from ftlaunch.model.files import locate_model, locate_tokenizer
    from ftlaunch.run.known_rows import rows_known_to_model

    disable_progress_bars()
    files = locate_model(config.model)
    shape = describe_model(config, files.folder)
    earlier, _ = rows_known_to_model(files)
    folder = locate_tokenizer(config, files)
    tokenizer, _, summary, findings = prepare_tokenizer_and_data(config, folder, shape, earlier=earlier)
    findings = [replace(each, fix=each.fix.removesuffix(SEE_THE_DATA).removesuffix("; ")) for each in findings]
    return tokenizer, summary, findings, shape.encoder_decoder


def _dump(summary: DataSummary, file: IO[str]) -> None:
    for split in SPLITS:
        examples = Examples(summary.folder, split)
        for index in range(len(examples)):
            tokens = {name: ids for name, ids in vars(examples[index]).items() if ids is not None}
            file.write(json.dumps({"split": split, **tokens, "origin": examples.origin(index)}) + "\n")
    file.flush()


def histogram(lengths: NDArray[np.int64]) -> list[tuple[int, int, int]]:
    """Lowest length, highest length and count, for bins of equal width."""
    low = int(lengths.min())
    high = int(lengths.max())
    width = -(-(high - low + 1) // BINS)
    counts = np.bincount((lengths - low) // width)
    edges = pairwise(range(low, high + width + 1, width))
    return [(start, min(end - 1, high), int(count)) for (start, end), count in zip(edges, counts, strict=True)]


def _print_summary(summary: DataSummary, train: Examples) -> None:
    terminal.say_labelled("data", summary.description)
    counts = f"{summary.train:,} to train on, {summary.held_out}, {summary.skipped:,} skipped, {summary.cut:,} cut"
    terminal.say_labelled("examples", counts)
    terminal.say_labelled("tokens", f"{int(train.lengths.sum()):,} in an epoch, {summary.mean_length:,.0f} per example")
    bins = histogram(np.asarray(train.lengths))
    most = max(count for _, _, count in bins)
    block = "█" if terminal.out.encoding.startswith("utf") else "#"
    rows = [[f"{low:,}-{high:,}", f"{count:,}", block * -(-count * BAR_WIDTH // most)] for low, high, count in bins]
    terminal.say()
    terminal.print_table(["tokens", "examples", ""], rows)


def _print_examples(train: Examples, count: int, tokenizer: Any, encoder_decoder: bool, full: bool) -> None:
    def show(ids: list[int], labels: list[int]) -> None:
        if encoder_decoder:
            spans = [(False, ids), (True, labels)]
        else:
            groups = groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != IGNORE_INDEX)
            spans = [(learned, [token for token, _ in group]) for learned, group in groups]
        terminal.say(_highlighted(spans, tokenizer, full))

    if count > 0:
        terminal.say(Text.assemble("\nLearned tokens are ", ("[[marked like this]]", LEARNED_STYLE), "."))
    for index in np.linspace(0, len(train) - 1, max(0, min(count, len(train))), dtype=int).tolist():
        example = train[index]
        heading = f"\n--- {train.origin(index)}: {train.lengths[index]:,} tokens"
        heading += {True: ", a good answer", False: ", a bad answer", None: ""}[example.desirable]
        terminal.say(Text(terminal.printable(heading), style="bold"))
        show(example.input_ids, example.labels)
        if example.rejected_ids and example.rejected_labels:
            terminal.say(Text("--- rejected", style="bold"))
            show(example.rejected_ids, example.rejected_labels)


def _highlighted(spans: list[tuple[bool, list[int]]], tokenizer: Any, full: bool) -> Text:
    from ftlaunch.data.images.placing import with_counts

    result = Text()
    for learned, ids in spans:
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        text = text if full else with_counts(text)
        if len(text) > LONGEST_SPAN and not full:
            half = LONGEST_SPAN // 2
            text = f"{text[:half]} (... {len(text) - 2 * half:,} characters; see --full ...) {text[-half:]}"
        # The brackets survive where there is no colour, as in a pipe.
        result.append(terminal.printable(f"[[{text}]]" if learned else text), LEARNED_STYLE if learned else None)
    return result
