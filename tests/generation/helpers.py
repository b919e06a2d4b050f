from dataclasses import replace

from ftlaunch.generation.built_in import BuiltInGenerator
from ftlaunch.generation.generator import Request
from ftlaunch.model.vocabulary import Vocabulary
from ftlaunch.run.folder import RunFolder
from tests.driving import ROOT

SHAPE = RunFolder(ROOT / "tests" / "run" / "format_1" / "run").record().shape


def generator_for(model, end_ids, suppressed_ids=(), batch_size=16, tokenizer=None, speedups=None, **shape):
    vocabulary = Vocabulary(model_rows=0, rows=0, pad_id=0, end_ids=list(end_ids), suppressed_ids=list(suppressed_ids))
    return BuiltInGenerator(
        model, replace(SHAPE, **shape), vocabulary, batch_size, tokenizer=tokenizer, speedups=speedups
    )


def tokens_of(generator, prompts, sampling, seeds=None):
    requests = [Request(list(prompt), seed) for prompt, seed in zip(prompts, seeds or range(len(prompts)), strict=True)]
    return [completion.tokens for completion in generator.generate(requests, sampling)]
