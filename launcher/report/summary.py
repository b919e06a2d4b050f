"""The few lines before and after training."""

from ftlaunch.common.terminal import command_line, duration, one_line, say, say_labelled
from ftlaunch.config.schema import Config
from ftlaunch.config.tasks import figure_names
from ftlaunch.data.batches import total_steps
from ftlaunch.data.summary import DataSummary
from ftlaunch.model.shape import ModelShape
from ftlaunch.planning.forecast import Forecast
from ftlaunch.planning.lr_search import MOST_TRIALS, trial_steps
from ftlaunch.planning.plan import Plan
from ftlaunch.report.progress import evaluation_figures
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import history_of, stored
from ftlaunch.run.outcome import result_of


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"


def show_plan(config: Config, shape: ModelShape, data: DataSummary | None, plan: Plan) -> None:
    trained = f"LoRA r={config.lora.r} ({_count(shape.adapter_parameters)})" if config.lora.enabled else "all weights"
    if config.train.freeze and not config.lora.enabled:
        trained += f" but {', '.join(config.train.freeze)}"
    say_labelled("model", f"{config.model.name} ({_count(shape.parameters)}), {config.recipe}: {trained}")
    if data:
        say_labelled("data", f"{data.description}; {data.train:,} to train on, {data.held_out}")
        steps = total_steps(config, data.train)
        if config.train.lr == "auto":
            lr = f"from up to {MOST_TRIALS} trials of {trial_steps(config, data.train, steps)} steps"
        else:
            lr = f"{config.train.lr:g}"
        say_labelled("train", f"{steps:,} steps of {config.batch_size}, lr {lr}")
    how = [
        f"{plan.strategy} on {plan.device}" + (f" x {plan.processes}" if plan.processes > 1 else ""),
        *[f"{plan.replicas} replicas"] * (plan.replicas > 1),
        *[f"{plan.context_parallel} ranks to an example"] * (plan.context_parallel > 1),
        plan.precision + (f" on {plan.quantization} weights" if plan.quantization != "none" else ""),
        f"micro-batch {plan.micro_batch_size}" + (", gradient checkpointing" if plan.gradient_checkpointing else ""),
        *["sampling with vLLM"] * bool(plan.engine),
        f"{plan.memory.estimate_gib:.1f} of {plan.memory.available_gib:.1f} GiB",
    ]
    say_labelled("plan", ", ".join(how))


def show_forecast(expected: Forecast, assumed: int | None = None) -> None:
    low, high = (duration(float(f"{seconds:.2g}")) for seconds in (expected.low, expected.high))
    facts = [f"{low} to {high}, {'from a few timed steps' if expected.basis == 'measured' else 'estimated'}"]
    if assumed:
        facts[0] += f" for {assumed:,} examples of the greatest length"
    if expected.price_per_hour is not None:
        facts.append(f"costs {expected.cost(expected.low):,.2f} to {expected.cost(expected.high):,.2f}")
    say_labelled("time", "; ".join([*facts, f"up to {max(0.1, expected.disk_gib):,.1f} GiB of disk"]))


def show_result(run: RunFolder) -> None:
    history = history_of(run)
    result = result_of(run)
    facts = [f"{history.step:,} steps in {duration(history.seconds)}"]
    if result and result.step != result.last_step:
        facts.append(f"kept the weights of step {result.step:,}")
    if history.failures:
        facts.append(f"{len(history.failures)} failure(s) survived")
    if result and result.original and result.tuned:
        before, after = map(evaluation_figures, (result.original, result.tuned))
        settings = run.settings()
        names = figure_names(settings.task, settings.trainer)
        changes = (f"{names.get(name, name)} {before[name]} -> {after[name]}" for name in after if name in before)
        facts.append(f"held-out {', '.join(changes)}")
    facts += [f"warning: {each.message}" for each in (result.warnings if result else [])]
    say_labelled("finished", "; ".join(facts))
    samples = stored(run.samples_file, list)
    for sample in samples[:1]:
        say()
        for label, key in (("prompt", "prompt"), ("before", "original"), ("after", "tuned")):
            say_labelled(f"  {label}", one_line(sample.get(key, ""), 100))
        say()
    say_labelled("result", f"{run.model}, and {run.path / 'report.html'}")
    prompts = (str(sample["prompt"]) for sample in samples if sample.get("role") != "tool")
    prompt = next(
        (each for each in prompts if len(each) < 120 and "'" not in each and each.isprintable()), "your prompt"
    )
    words = ["generate", run.path, prompt, *["--image", "FILE"] * prompt.count("<image>"), "--compare"]
    if run.exists() and (run.settings().task_spec.gives_scores or run.settings().grpo.has_turns):
        words = ["eval", run.path]
    say_labelled("next", command_line("ftlaunch", *words))
