"""Prepares a run's data: finds it, checks it, splits it once, tokenizes it and caches the result."""

import copy
import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from ftlaunch.common.files import digest_of
from ftlaunch.config.schema import Config, SourceConfig
from ftlaunch.data import cache
from ftlaunch.data.ambiguity import check_prompts
from ftlaunch.data.build import write_examples
from ftlaunch.data.chat.adaptations import WRITTEN_AS_TEXT
from ftlaunch.data.chat.saving import check_template, standalone_template
from ftlaunch.data.chat.template import read_template
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.fingerprint import fingerprint
from ftlaunch.data.images import stamps
from ftlaunch.data.images.placing import folder_of
from ftlaunch.data.images.processor import ImageProcessor, copy_settings, load_processor, read_settings
from ftlaunch.data.lengths import length_limit
from ftlaunch.data.order import order_for
from ftlaunch.data.prompts import prompt_format
from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.readers.sources import Source, completed, find_source, training_settings
from ftlaunch.data.row_keys import KnownRows
from ftlaunch.data.scan import File, Scan
from ftlaunch.data.splitting import HELD_OUT, Splitter, split_rows
from ftlaunch.data.store import Examples, read_manifest, write_manifest
from ftlaunch.data.style import styles_of
from ftlaunch.data.summary import SEE_THE_DATA, DataSummary
from ftlaunch.data.tally import Tally
from ftlaunch.data.tokenizer import plain_template, with_template
from ftlaunch.data.transforms import transform_checksums
from ftlaunch.findings import Finding, Refusal, error, has_errors, note
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary

_PLACES = ("path", "image_dir")


def prepare_data(
    config: Config,
    tokenizer: Any,
    vocabulary: Vocabulary,
    shape: ModelShape,
    earlier: KnownRows | None = None,
    split: Splitter = split_rows,
) -> tuple[DataSummary, list[Finding]]:
    """Prepares the run's data, or finds it in the cache. Raises `Refusal` with every finding if any is an error.

    `earlier` has the rows that the starting model has met. `split` chooses the held-out rows.
    """
    sources, held_out = _sources_of_run(config)
    job = _Job(config, tokenizer, vocabulary, shape, sources, held_out, earlier or KnownRows(), split)
    if config.with_policy(rows_have_answers=False) != config:  # Read as prompts, the rows show whether they have any.
        without_room_for_answers = replace(config.distill, on_policy=True, max_new_tokens=1)
        prompts, _ = replace(job, config=replace(config, distill=without_room_for_answers)).result()
        examples = Examples(prompts.folder, "train")
        job.config = config.with_policy(any(examples.row(row).reference for row in range(len(examples))))
    return job.result()


def stamps_if_unchanged(config: Config, known: DataSummary) -> str | None:
    """Returns `DataSummary.stamps` as they are now, or None if the rows or the settings are not the known ones.

    Files are read only if their stamps have changed. Hub data sets are taken at their known commits.
    """
    commits = known.commits

    def pinned(path: str | None) -> str | None:
        return f"{path.partition('@')[0]}@{commits[path]}" if path and path in commits else path

    data = config.data
    sources = [replace(source, path=pinned(source.path)) for source in data.sources]
    data = replace(data, eval_sources=[replace(source, path=pinned(source.path)) for source in data.eval_sources])
    limit = data.limit if commits else None  # Only a pinned data set is read in part.
    data = replace(data, path=pinned(data.path), eval_path=pinned(data.eval_path), sources=sources, limit=limit)
    config = replace(config, data=data)
    found = _sources_of_run(config)
    stamped = _hash_inputs(config, *found, Reader.stamp)
    return stamped if stamped == known.stamps or _hash_inputs(config, *found) == known.inputs else None


def has_other_images(config: Config, folder: Path) -> bool:
    """Whether an image file that the data in `folder` was made from has been written since. A lost one has not."""
    if not (folder / stamps.FILE).exists():
        return False
    return any(now != stamps.MISSING for now in stamps.changed_stamps(folder, _folders(*_sources_of_run(config))))


def _folders(sources: list[Source], held_out: list[Source]) -> list[Path]:
    present = (*sources, *held_out)
    return [folder_of(reader.path, source.settings.image_dir) for source in present for reader in source.readers]


def _hash_inputs(
    config: Config,
    sources: list[Source],
    held_out: list[Source],
    identify: Callable[[Reader], object] = attrgetter("content_hash"),
) -> str:
    """Hashes contents and the settings that are set, without paths. Stored runs hold it: never change what goes in."""
    parts: list[Any] = [read_template(config.tokenizer.chat_template or "")]
    for source in (*sources, *held_out):
        settings = {key: value for key, value in asdict(source.settings).items() if value and key not in _PLACES}
        contents = list(map(identify, source.readers)) if source.settings.path else "the example"
        if source.settings.transform:
            settings["transform"] = transform_checksums(source.settings.transform)
        parts.append([settings, contents, _is_among(source, held_out)])
    return digest_of(parts)


def _is_among(source: Source, sources: list[Source]) -> bool:
    return any(source is each for each in sources)


def _sources_of_run(config: Config) -> tuple[list[Source], list[Source]]:
    """Returns the sources to train on, and those that are held out."""
    data = config.data
    if data.eval_size == 0:
        held_out = []
    elif data.eval_path:
        held_out = [_held_out_settings(config, data.eval_path)]
    else:
        held_out = completed(config, data.eval_sources, "data.eval_sources")
    return _find(config, training_settings(config), held_out)


def prepare_eval_file(
    config: Config,
    tokenizer: Any,
    vocabulary: Vocabulary,
    shape: ModelShape,
    path: str,
    *,
    detect: bool = False,
    known: KnownRows | None = None,
) -> tuple[DataSummary, list[Finding]]:
    """Makes the rows of `path`, up to `data.limit`, the `eval` split.

    With `detect`, the file has nothing to do with the run: its shape is detected, and it is encoded as for SFT.
    `known` has the rows that the model has met.
    """
    config = replace(config, task="sft") if detect else config
    if not (tokenizer.chat_template or shape.encoder_decoder):  # The run learned raw text, and this file may be chats.
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = plain_template(tokenizer)
    as_trained = replace(_held_out_settings(config, path), split=config.data.split, subset=config.data.subset)
    _, held_out = _find(config, [], [SourceConfig(path=path) if detect else as_trained])
    return _Job(config, tokenizer, vocabulary, shape, [], held_out, known or KnownRows()).result()


def _held_out_settings(config: Config, path: str) -> SourceConfig:
    """Returns the settings for a file that is read as the training data is."""
    data = config.data
    own = {each.name: getattr(data, each.name) for each in fields(SourceConfig)}
    first = training_settings(config)[0]
    if data.sources and first.columns:  # Nothing is detected in such a run, so the first source stands for all.
        own = {name: value or getattr(first, name) for name, value in own.items()}
    subset = data.subset if path == data.path else None
    return replace(SourceConfig(**own), path=path, split=None, subset=subset, files=[], sample=None)


def _find(
    config: Config, training: list[SourceConfig], held_out: list[SourceConfig]
) -> tuple[list[Source], list[Source]]:
    found = []
    findings = []
    for number, settings in enumerate([*training, *held_out]):
        try:
            found.append(find_source(settings, config, held_out=number >= len(training)))
        except Refusal as refusal:
            findings += refusal.findings
    if findings:
        raise Refusal(*findings)
    sources = found[: len(training)]
    eval_sources = found[len(training) :]
    # A glob or folder of training files often has the held-out file in it.
    held = {reader.path.resolve() for source in eval_sources for reader in source.readers if reader.path}
    for source in sources:
        others = [reader for reader in source.readers if not reader.path or reader.path.resolve() not in held]
        source.readers = others or source.readers
    return sources, eval_sources


@dataclass
class _Job:
    config: Config
    tokenizer: Any
    vocabulary: Vocabulary
    shape: ModelShape
    sources: list[Source]
    eval_sources: list[Source]
    earlier: KnownRows
    split: Splitter = split_rows

    def result(self) -> tuple[DataSummary, list[Finding]]:
        folders = _folders(self.sources, self.eval_sources)
        stamped = _hash_inputs(self.config, self.sources, self.eval_sources, Reader.stamp)  # Before any is read.
        folder = cache.cached(self._key(), self._build, lambda entry: not any(stamps.changed_stamps(entry, folders)))
        manifest = read_manifest(folder)
        sources = (*self.sources, *self.eval_sources)
        commits = {str(source.settings.path): source.commit for source in sources if source.commit}
        summary = DataSummary(folder=str(folder), commits=commits, stamps=stamped, **manifest["summary"])
        findings = [Finding(**each) for each in manifest["findings"]]
        return summary, findings + summary.seen_findings()

    def _key(self) -> str:
        config = self.config
        files = [
            [[asdict(source.settings), source.findings, _contents(source)] for source in sources]
            for sources in (self.sources, self.eval_sources)
        ]
        settings = [
            config.task,
            config.task_spec.examples,
            config.reference_rewards,
            config.train.seed,
            self.split.__name__,
            asdict(config.data),
            asdict(config.tokenizer),
        ]
        model = [
            asdict(length_limit(config, self.shape)),
            self.earlier.digest(),
            self.shape.encoder_decoder,
            asdict(self.vocabulary),
        ]
        model.append(self.shape.takes_images and read_settings(self.tokenizer.name_or_path))
        return digest_of([cache.code_hash(), files, settings, model, cache.tokenizer_hash(self.tokenizer)])

    def _build(self, folder: Path) -> None:
        config = self.config
        task = self.config.task_spec
        encoder_decoder = self.shape.encoder_decoder
        limit = length_limit(config, self.shape)
        tally = Tally()
        scan = Scan([*self.sources, *self.eval_sources], config, self.shape, self.vocabulary.rows, tally, folder)
        findings = limit.findings + scan.findings + self._check_train_on() + self._check_images(scan)
        skip = config.data.on_bad_rows == "skip"

        def checked(encoded: int = 0) -> list[Finding]:
            found = findings + tally.findings(skip=skip, limit=limit, encoded=encoded)
            if has_errors(found):
                raise Refusal(*found)
            return found

        checked()
        split = self.split(config, scan, self.sources, self.eval_sources, self.earlier)
        findings += split.findings
        checked()
        if self.sources:
            split.known.write(folder)
        for file in scan.files:
            if _is_among(file.source, self.sources):
                findings += check_prompts(file, scan.prompts[file.span], scan.contents[file.span])
        styles, own_template = styles_of(config, scan.files)
        tokenizer = with_template(self.tokenizer, own_template) if own_template else self.tokenizer
        encoder_for = functools.cache(
            functools.partial(Encoder, config, tokenizer, self.vocabulary.end_ids, limit, encoder_decoder)
        )
        encoders = list(map(encoder_for, styles))
        encoder = next((each for each in encoders if not each.style.template), encoders[0])
        skipped_before = tally.counts.skipped
        processor = self._keep_processor(folder) if scan.images else None
        written = write_examples(folder, scan.files, split.uses, encoders, tally, processor)
        encoded = int(np.count_nonzero(split.uses)) - (tally.counts.skipped - skipped_before)
        train = written.measures["train"]
        held = written.measures["eval"]
        main = train if self.sources else held
        if not main.count and not has_errors(tally.findings(skip=skip, limit=limit)):
            findings.append(error("data_empty", "no usable rows are left", "correct the rows that were left out"))
        if (highest := max(train.highest_id, held.highest_id)) >= self.vocabulary.rows:
            message = f"the tokenizer gives token id {highest:,}, and the model has {self.vocabulary.rows:,} rows"
            findings.append(error("index_out_of_range", message, "use the tokenizer that came with the model"))
        if missing := " or ".join(sorted(written.steps & WRITTEN_AS_TEXT)):
            message = f"the chat template has no place for {missing}, so they are written into the messages as text"
            findings.append(note("chat_template", message, SEE_THE_DATA))
        if encoder.template:
            standalone = standalone_template(tokenizer, config, written.steps)
            check_template(tokenizer, standalone, encoder.template, folder)

        longest = max(train.longest, held.longest)
        described = [file for file in scan.files if not self.sources or _is_among(file.source, self.sources)]
        layouts = [file.layout for file in described if file.layout]
        summary = {
            "fingerprint": fingerprint(folder),
            "inputs": _hash_inputs(config, self.sources, self.eval_sources) if self.sources else "",
            "train": train.count,
            "eval": held.count,
            "eval_rows": int(np.count_nonzero(split.uses == HELD_OUT)),
            "eval_seen": len(split.seen),
            "split": self.split.__name__,
            "order": order_for(train.count),
            "skipped": tally.counts.skipped,
            "cut": tally.counts.cut,
            "longest": longest,
            "longest_labels": longest if task.learns_prompts else max(train.longest_labels, held.longest_labels),
            "has_labels": task.has_labels,
            "images": scan.images,
            "pixels_per_token": written.pixels_per_token,
            "mean_length": main.tokens / max(1, main.count),
            "description": _description(described),
            "columns": list(dict.fromkeys(name for layout in layouts for name in layout.columns)),
            "has_tools": any(layout.tools for layout in layouts),
            "template_steps": sorted(written.steps),
        }
        contents = {
            "findings": [asdict(finding) for finding in checked(encoded)],
            "summary": summary,
            "totals": {split: asdict(measures) for split, measures in written.measures.items()},
            "places": [f"{file.reader.name} {file.reader.unit}" for file in scan.files],
            "encoder_decoder": encoder_decoder,
            "own_template": own_template,
            "verdicts": task.examples == "verdicts",
            "prompts": prompt_format([file.layout for file in scan.files if file.layout], self.vocabulary, self.shape),
        }
        write_manifest(folder, contents)

    def _keep_processor(self, folder: Path) -> ImageProcessor:
        """Images are processed as they are needed, so the prepared data holds its processor."""
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = None
        tokenizer.save_pretrained(folder)
        copy_settings(self.tokenizer.name_or_path, folder, self.config.tokenizer.processor_args)
        return load_processor(folder)

    def _check_images(self, scan: Scan) -> list[Finding]:
        if not scan.images or (self.shape.takes_images and self.config.task_spec.takes_images):
            return []
        if self.shape.takes_images:
            who = f"task={self.config.task} takes"
            fix = "use an SFT recipe or recipe=dpo"
        else:
            who = f"{self.config.model.name} reads"
            fix = "name a vision-language model, such as Qwen2.5-VL or SmolVLM"
        if any(file.layout and file.layout.images for file in scan.files):
            fix += "; or leave the images out with data.images=none"
        else:
            fix += "; or, if they are <img> tags that are meant as text, set data.images=none"
        return [error("data_images", f"the data has {scan.images:,} image(s), and {who} only text", fix)]

    def _check_train_on(self) -> list[Finding]:
        if self.config.data.train_on not in ("all", "completions"):
            return []
        if self.shape.encoder_decoder:
            reason = "an encoder-decoder model never writes its input"
        elif self.config.task_spec.examples != "responses":
            reason = f"task={self.config.task} learns from answers alone"
        else:
            return []
        return [
            error(
                "config",
                f"data.train_on={self.config.data.train_on} would learn the prompts, but {reason}",
                "leave it unset",
            )
        ]


def _contents(source: Source) -> list[Any]:
    """Returns what identifies a source's rows."""
    files = [(reader.name, reader.content_hash) for reader in source.readers]
    return [files, transform_checksums(source.settings.transform)]


def _description(files: list[File]) -> str:
    names: dict[str, list[str]] = {}
    for file in files:
        if file.layout:
            names.setdefault(str(file.layout), []).append(file.reader.name)
    return "; ".join(
        f"{', '.join(each) if len(each) < 4 else f'{each[0]} and {len(each) - 1} more files'}: {layout}"
        for layout, each in names.items()
    )
