"""Finds the teacher of a distillation, and checks that it reads the student's tokens as the student does."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ftlaunch.config.schema import Config
from ftlaunch.data.summary import DataSummary
from ftlaunch.findings import Finding, error, warning
from ftlaunch.model.describe import describe_model
from ftlaunch.model.files import locate_model, relocate
from ftlaunch.model.identity import find_same
from ftlaunch.model.score_models import holds_score_model
from ftlaunch.model.teacher import Teacher, teachers_config, teachers_model
from ftlaunch.model.vocabulary import Vocabulary
from ftlaunch.run.folder import RunFolder

OTHER_WAY = (
    "choose a teacher of the student's family; or let it write answers with `ftlaunch predict`, and train on those"
)
SAMPLE = [{"role": "user", "content": "Hello"}]


def find_teacher(config: Config, run: RunFolder | None) -> Teacher:
    """Returns the teacher that `config` names. A run that is continued keeps to the weights that it began with."""
    own = teachers_model(config)
    known = run.record().teacher if run else None
    if run and known and known.identity and run.settings().distill.teacher == config.distill.teacher:
        named = relocate(known.files, own)
        files = find_same(named, known.identity) or named
    else:
        files = locate_model(own, key="distill.teacher")
    return Teacher(files=files, shape=describe_model(teachers_config(config, files), files.folder))


def check_teacher(
    config: Config, teacher: Teacher, tokenizer: Any, vocabulary: Vocabulary, data: DataSummary
) -> Iterator[Finding]:
    """`tokenizer` is the student's, as prepared for the run."""
    name = config.distill.teacher
    if teacher.shape.encoder_decoder or holds_score_model(teacher.files):
        yield error("teacher", f"{name} does not predict the next token of a text", "name a language model")
        return
    theirs = AutoTokenizer.from_pretrained(
        teacher.files.tokenizer_folder, trust_remote_code=config.model.trust_remote_code
    )
    known = theirs.get_vocab()
    unused = set(vocabulary.suppressed_ids)
    own = {token: number for token, number in tokenizer.get_vocab().items() if number not in unused}
    others = sorted((number, token) for token, number in own.items() if known.get(token) != number)
    if others:
        message = f"the tokenizers disagree: {name} has other ids, or none, for {len(others):,} of the student's tokens"
        yield error("teacher", f"{message}, such as {others[0][1]!r}", OTHER_WAY)
        return
    longest = data.longest + config.workload.generated_tokens
    if teacher.shape.max_positions and longest > teacher.shape.max_positions:
        message = f"an example may have {longest:,} tokens, and {name} takes {teacher.shape.max_positions:,}"
        yield error("teacher", message, "lower data.max_length or distill.max_new_tokens")
    if difference := _other_prompts(config, teacher, tokenizer, theirs):
        message = f"the teacher will read the student's prompts, and {difference}, so it may answer worse than it can"
        yield warning("teacher", message, "give the student the same")


def _other_prompts(config: Config, teacher: Teacher, own: Any, theirs: Any) -> str | None:
    """Says how the prompts that the teacher knows differ from the student's."""
    run = RunFolder(Path(teacher.files.tokenizer_folder).parent)
    if run.exists():
        trained = run.settings().data
        if trained.system != config.data.system:
            return f"it was trained with data.system={trained.system!r}"
        if "{" in f"{trained.prompt}{config.data.prompt}" and trained.prompt != config.data.prompt:
            return f"it was trained with data.prompt={trained.prompt!r}"
    if own.chat_template and theirs.chat_template:
        options = {"tokenize": False, "add_generation_prompt": True}
        if own.apply_chat_template(SAMPLE, **options) != theirs.apply_chat_template(SAMPLE, **options):
            return "it has another chat template"
    return None
