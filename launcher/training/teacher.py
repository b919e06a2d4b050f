"""Loads the teacher of a distillation: whole on each rank, frozen, and quantized if that is asked for."""

from ftlaunch.compute.scoring import Scorer
from ftlaunch.model import internals
from ftlaunch.model.files import fetch_weights, relocate
from ftlaunch.model.loading import DTYPES, load_adapter, load_weights
from ftlaunch.model.merging import fit_embedding, merged
from ftlaunch.model.teacher import teachers_config, teachers_model
from ftlaunch.run.integrity import same_model
from ftlaunch.training.context import Context


def load_teacher(context: Context) -> Scorer:
    """Returns the teacher's scorer. Refuses if its files have changed under the run."""
    teacher = context.record.teacher
    assert teacher and teacher.identity
    quantization = context.config.distill.quantization
    dtype = DTYPES[context.plan.precision]
    with context.heartbeat.waiting():
        files = relocate(teacher.files, teachers_model(context.config))
        fetch_weights(files)
        files = same_model(files, teacher.identity, context.run.path)
        config = teachers_config(context.config, files)
        model = load_weights(files.folder, config, dtype, quantization, device_map={"": context.device})
    if files.adapter:
        fit_embedding(model, files.adapter)
        adapted = load_adapter(model, files.adapter)
        model = merged(adapted) if quantization == "none" else internals.transformers_model(adapted)
    scorer = Scorer(model.eval().requires_grad_(False))
    scorer.dtype = dtype
    if context.plan.packing and teacher.shape.packable:
        scorer.try_packing()
    return scorer
