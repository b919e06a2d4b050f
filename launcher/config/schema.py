"""Every setting, with its type, default, range and meaning. `--help` and docs/configuration.md are made from this."""

from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, TypeVar

from ftlaunch.config.tasks import ON_POLICY_DISTILLATION, TASKS, TaskSpec, Workload, needs_entropy

T = TypeVar("T")
RECIPES = sorted(f"`{Path(file.name).stem}`" for file in (files("ftlaunch.configs") / "recipe").iterdir())
Auto = Literal["auto"]
TRAINER_NAMES = {
    "schedule": "lr_scheduler_type",
    "warmup": "warmup_steps",
    "optimizer": "optim",
    "weight_decay": "weight_decay",
}
"""The keys under `train` that `trainer_args` can set too."""
SHARED_SOURCE_KEYS = (
    *("system", "images", "image_dir", "encoding", "transform", "columns", "prompt_with_input"),
    *("message_keys", "roles", "own_template", "tokenize", "long_rows"),
)
"""The keys under `data` that also hold for each entry of `data.sources` that leaves them unset."""
COLUMN_ROLES = (
    *("prompt", "input", "history", "messages", "response", "rejected", "verdict", "system", "tools", "images"),
    *("text", "segments", "input_ids", "labels"),
)
"""The keys of `data.columns`."""


def setting(default: T, doc: str, **rules: float | bool) -> T:
    """Declares a key. Rules: `min`, `above`, `below` and `max` bound numbers; `verbatim` keeps `${...}` as text."""
    metadata = {"doc": doc, **rules}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    name: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "hub id, model folder, or an earlier run's `model/`")
    revision: str | None = setting(None, "hub branch, tag or commit; pinned to a commit when the run starts")
    quantization: Literal["none", "8bit", "4bit"] = setting("none", "bitsandbytes quantization of the frozen weights")
    trust_remote_code: bool = setting(False, "allow code from the model's repository to run")
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2"] = setting("auto", "attention kernel")
    random_weights: bool = setting(False, "train from scratch: take only the architecture and the tokenizer")
    rope_scaling: dict[str, Any] = setting({}, "to train beyond the model's positions: `{rope_type: yarn, factor: 4}`")


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    name: str | None = setting(None, "hub id or folder of the tokenizer; unset: the model's")
    bos_token: str | None = setting(None, "start token; unset: the tokenizer's", verbatim=True)
    eos_token: str | None = setting(None, "end token; unset: the tokenizer's", verbatim=True)
    pad_token: str | None = setting(None, "pad token; unset: the tokenizer's, a reserved or a new one", verbatim=True)
    add_tokens: list[str] = setting([], "new tokens to add and learn", verbatim=True)
    chat_template: str | None = setting(
        None, "in place of the model's: Jinja, its file, or a format such as `chatml`", verbatim=True
    )
    template_args: dict[str, Any] = setting({}, "arguments for the template, such as `enable_thinking`", verbatim=True)
    processor_args: dict[str, Any] = setting({}, "settings of the image processor, such as `max_pixels`", verbatim=True)


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    path: str | None = setting(None, "file, glob, folder, URL or hub id; unset: the packaged example", verbatim=True)
    prompt: str | None = setting(None, "a column, or a template with `{column}` fields; unset: detected", verbatim=True)
    response: str | None = setting(
        None, "like `prompt`, for the text to learn; or a list of columns, as one JSON object", verbatim=True
    )
    rejected: str | None = setting(None, "like `response`, for the worse answer of a preference pair", verbatim=True)
    preferred: str | None = setting(
        None, "the column that names the better of two answers, or `none`; unset: detected", verbatim=True
    )
    verdict: str | None = setting(
        None, "the column that marks an answer as good or bad, or `none`; unset: detected", verbatim=True
    )
    system: str | None = setting(None, "system message for rows without one; a column or template too", verbatim=True)
    images: str | None = setting(None, "the column with a row's images, or `none`; unset: detected", verbatim=True)
    image_dir: str | None = setting(None, "where images' paths start; unset: the data file's folder", verbatim=True)
    split: str | None = setting(None, "a split, or a slice of one such as `train[:20%]`; unset: `train`", verbatim=True)
    subset: str | None = setting(None, "configuration of a hub data set, or sheet of a workbook")
    encoding: str | None = setting(None, "text encoding; unset: detected")
    files: list[str] = setting([], "of a hub data set, only these files, or one `folder/`", verbatim=True)
    sample: float | None = setting(None, "draw this many of a source's rows, or this fraction", above=0)
    transform: str | None = setting(None, "`file.py:function` that takes a row and returns more columns")
    columns: dict[str, str] = setting({}, "the only columns to read, by their role; unset: detected", verbatim=True)
    prompt_with_input: str | None = setting(
        None, "with `columns`: a template in place of `prompt`, for rows that have an input", verbatim=True
    )
    message_keys: dict[str, str] = setting({}, "with `columns`: a message's keys for `role` and `content`")
    roles: dict[str, str] = setting({}, "with `columns`: the role of each speaker, or `none` to leave one out")
    own_template: str | None = setting(
        None, "a template for this source alone; `none` takes prompts of plain text as they are", verbatim=True
    )
    tokenize: Literal["whole", "apart"] | None = setting(
        None, "as other tools do: a row as one text, or each turn on its own; unset: as in inference"
    )
    long_rows: Literal["drop", "refuse", "cut_end", "cut_turns", "split"] | None = setting(
        None, "what becomes of a row over `max_length`; unset: its prompt is cut first"
    )


@dataclass(frozen=True, kw_only=True)
class WeightedSource(SourceConfig):
    weight: float | None = setting(None, "this source's relative share of the training examples", above=0)


@dataclass(frozen=True, kw_only=True)
class DataConfig(SourceConfig):
    sources: list[WeightedSource] = setting(
        [], "several sources in place of `path`, each with a `weight`", verbatim=True
    )
    eval_path: str | None = setting(None, "held-out file, read like `path`", verbatim=True)
    eval_sources: list[SourceConfig] = setting(
        [], "held-out sources in place of `eval_path`, each with its own split and columns", verbatim=True
    )
    eval_size: float | None = setting(None, "fraction or count to hold out, 0 for none; unset: 10%, at most 100", min=0)
    max_length: int | None = setting(None, "cut examples to this many tokens; unset: nothing is cut", min=2)
    min_length: int | None = setting(None, "leave out examples with fewer tokens", min=0)
    limit: int | None = setting(None, "use this many rows, drawn with the seed", min=1)
    image_urls: bool = setting(False, "fetch the images that rows name by an http or https address")
    on_bad_rows: Literal["stop", "skip"] = setting("stop", "refuse bad rows, or leave them out and count them")
    train_on: Literal["responses", "last", "all", "completions"] = setting(
        "responses", "learn every answer, the last one, prompts too, or prompts only where a row is one conversation"
    )
    train_on_separator: bool = setting(False, "also learn what follows an answer's end token, such as a line break")
    image_pixels: list[int] = setting([], "scale each image into this range of pixels: `[fewest, most]`")
    image_size: list[int] = setting([], "scale each image to `[width, height]`, or into a black square of `[side]`")


@dataclass(frozen=True, kw_only=True)
class LoraSettings:
    enabled: bool = setting(True, "train an adapter; false trains all weights")
    r: int = setting(16, "rank", min=1)
    alpha: float = setting(32.0, "scale, divided by the rank", above=0)
    dropout: float = setting(0.0, "dropout on the adapter's input", min=0, below=1)
    target_modules: list[str] | str = setting("all-linear", "layer names, a regular expression, or `all-linear`")
    modules_to_save: list[str] = setting([], "modules to train whole beside the adapter, such as `embed_tokens`")
    experts: bool = setting(False, "also adapt a mixture's fused experts, each with a rank of `r`")
    use_dora: bool = setting(False, "weight-decomposed LoRA")
    use_rslora: bool = setting(False, "divide `alpha` by the square root of the rank")
    init: Literal["zero", "loftq"] = setting("zero", "`loftq` starts the adapter as a correction of 4-bit weights")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    max_steps: int | None = setting(None, "optimizer steps; wins over `epochs`", min=1)
    epochs: float | None = setting(None, "passes over the data; unset: 3 under 1,000 examples, else 1", above=0)
    batch_size: int | None = setting(None, "examples per step over all processes; unset: 8, GRPO 2 groups", min=1)
    batch_tokens: int | None = setting(None, "tokens per step on average; wins over `batch_size`", min=1)
    micro_batch_size: int | Auto = setting("auto", "most examples in one forward pass", min=1)
    lr: float | Auto = setting(4e-4, "peak learning rate; auto: found by short trials", min=0)
    schedule: str | None = setting(None, "of the learning rate, such as `cosine` or `constant`; unset: `linear`")
    warmup: float | None = setting(None, "steps, or a fraction of the run; unset: 5%, at most 100 steps", min=0)
    max_warmup: int | None = setting(None, "round a fraction in `warmup` down, to this many steps at most", min=0)
    optimizer: str | None = setting(None, "by transformers' name, such as `adamw_8bit` or `adafactor`; unset: `adamw`")
    weight_decay: float | None = setting(None, "of all weights but biases and norms; unset: 0", min=0)
    freeze: list[str] = setting([], "weights that full training leaves frozen: names, globs or regular expressions")
    vision: Literal["frozen", "projector", "all"] = setting("frozen", "how much of a model's image side is trained")
    router_aux_loss_coef: float = setting(0.0, "for SFT: weight of a mixture of experts' load-balancing loss", min=0)
    token_weights: Literal["equal", "dft", "eaft"] = setting(
        "equal", "for SFT: weigh each token's gradient by its probability (`dft`), or by the entropy there (`eaft`)"
    )
    seed: int = setting(0, "seed of the order of rows, the adapter and sampling", min=0, below=2**32)
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting("auto", "precision of the computation")
    weights: Literal["auto", "fp32", "bf16"] = setting(
        "auto", "of full training, with AdamW's state; `bf16` rounds stochastically; auto: fp32 where it fits"
    )
    gradient_checkpointing: bool | Auto = setting("auto", "recompute activations; auto: only when memory needs it")
    fast: bool = setting(True, "use packing and the fused kernels where the model passes their check")
    compile: bool | Auto = setting("auto", "torch.compile for the token-wise kernels; auto: in a long run on GPUs")
    deterministic: bool | Auto = setting("auto", "kernels that repeat bit for bit; auto: unless an operator has none")
    eval_every: int | float | Literal["epoch"] | None = setting(
        None, "steps between evaluations, or a fraction of the run; besides those before and after", above=0
    )
    keep_best: bool = setting(False, "end with the weights of the best evaluation")
    patience: int | None = setting(None, "stop after this many evaluations in a row without a new best", min=1)


@dataclass(frozen=True, kw_only=True)
class GrpoSettings:
    rewards: list[str] = setting([], "built-in names, reward models or `file.py:function`; unset: `correct_answer`")
    reward_weights: list[float] = setting([], "one weight for each reward; unset: 1 each")
    num_generations: int = setting(8, "completions per prompt", min=2)
    max_completion_length: int = setting(256, "tokens per completion, with all turns and tools' results", min=1)
    target_length: int = setting(50, "the number of characters that the `length` reward aims at", min=1)
    tools: list[str] = setting([], "functions that the model may call, each `file.py:function`")
    environment: str | None = setting(None, "`file.py:Class` with `reset`, tools as methods, and perhaps `get_reward`")
    max_turns: int | None = setting(None, "the model's turns in an episode; unset: as many as its tokens allow", min=1)
    resample: bool = setting(False, "replace groups whose rewards are all equal with those of other prompts")
    reward_seconds: float = setting(30.0, "time that a call of a reward may take for every 8 completions", above=0)
    tool_seconds: float = setting(60.0, "time that a call of a tool or an environment may take", above=0)
    outage_seconds: float = setting(900.0, "how long calls that keep failing are tried again", min=0)
    parallel_episodes: int = setting(64, "episodes with tools that a worker plays at once, each in a process", min=1)

    @property
    def has_turns(self) -> bool:
        """Whether episodes have tools or an environment."""
        return bool(self.tools or self.environment)


@dataclass(frozen=True, kw_only=True)
class DistillSettings:
    teacher: str | None = setting(None, "the model to learn from: a hub id, a folder or a run")
    on_policy: bool | None = setting(None, "the student writes the answers; unset: where the rows have none")
    beta: float | None = setting(
        None, "0 is forward KL, 1 reverse KL, and between is Jensen-Shannon; unset: 1 on-policy, else 0", min=0, max=1
    )
    temperature: float = setting(1.0, "of both distributions, and of the student's samples", above=0)
    max_new_tokens: int = setting(256, "on-policy: the longest answer", min=1)
    quantization: Literal["none", "8bit", "4bit"] = setting("none", "of the teacher's weights")


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    engine: Literal["auto", "builtin", "vllm"] = setting(
        "auto", "what samples for GRPO; auto: vLLM if another key of this group is set"
    )
    vllm_command: str | None = setting(None, "the `vllm` to start, which may be another environment's", verbatim=True)
    vllm_args: list[str] = setting([], "more options for `vllm serve`, such as `--enforce-eager`", verbatim=True)
    gpus: int | Auto = setting(
        "auto", "GPUs of each node that vLLM has to itself; auto: it shares where it fits", min=0
    )
    url: str | None = setting(None, "a vLLM server that is running, and can read the run folder", verbatim=True)


@dataclass(frozen=True, kw_only=True)
class HardwareConfig:
    processes: int | Auto = setting("auto", "worker processes on this node", min=1)
    profile: str | None = setting(None, "for `plan`: a name such as `h100` or `4x8xh100`, or `doctor --json`'s file")
    price_per_hour: float | None = setting(None, "of the whole machine, for the cost in the plan", min=0)
    device: Literal["auto", "cpu"] = setting("auto", "`cpu` ignores this machine's GPUs")
    threads: int | Auto = setting("auto", "CPU threads per worker", min=1)
    offload: bool | Auto = setting("auto", "keep FSDP's shards in host memory; auto: when nothing else fits")
    host_memory_gib: float | None = setting(None, "host memory that this node's workers may use", above=0)


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    context: int | Auto = setting("auto", "ranks that share each example; auto: when the longest needs it", min=1)
    replicas: int | Auto = setting("auto", "copies of FSDP's sharded model; auto: one for each node, if it fits", min=1)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every_steps: int | None = setting(None, "checkpoint every this many steps; unset: by the clock", min=1)
    keep: int = setting(2, "how many checkpoints to keep", min=1)
    mirror: str | None = setting(None, "a folder or an fsspec URL, such as `s3://bucket/job`, for a copy of the run")


@dataclass(frozen=True, kw_only=True)
class RecoveryConfig:
    max_restarts: int = setting(5, "restarts in a row without a new highest step", min=0)
    hang_seconds: float | Auto = setting("auto", "silence that counts as a hang; auto: from the run's pace", above=0)
    node_wait_seconds: float = setting(300.0, "how long to wait for a missing node", above=0)
    on_divergence: Literal["stop", "warn", "lower_lr"] = setting(
        "stop", "when the loss has left its range for good; `lower_lr` goes back, and on at a lower rate"
    )
    restart_command: bool = setting(False, "for `run`: also restart a command that is not known to resume")
    drill: str | None = setting(None, "faults to inject, such as `cuda_fault@20,hang@40`")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    dir: str | None = setting(None, "the run folder; unset: this command's unfinished run in `runs/`, or a new one")
    checks: Literal["refuse", "warn"] = setting("refuse", "for `run`: what follows when a script fails a check")
    progress: str | None = setting(
        None, "for `run`: a regular expression with the groups `step` and `loss`; unset: the usual forms", verbatim=True
    )


@dataclass(frozen=True, kw_only=True)
class SlurmConfig:
    partition: str | None = setting(None, "partition to submit to")
    account: str | None = setting(None, "account to charge")
    nodes: int = setting(1, "nodes", min=1)
    gpus: int = setting(1, "GPUs per node; 0 for none", min=0)
    cpus: int | None = setting(None, "cores per node; unset: 4 for each GPU", min=1)
    time: str = setting("04:00:00", "time limit of each job, in sbatch's format")
    memory: str | None = setting(None, "memory per node, such as `64G`")
    extra: list[str] = setting([], "more sbatch directives, such as `--qos=high`", verbatim=True)
    setup: list[str] = setting([], "shell lines to run first, such as `module load cuda`", verbatim=True)
    signal_seconds: int | Auto = setting("auto", "warning before the time limit; auto: time to save", min=1, max=65535)
    max_requeues: int = setting(20, "how often the job may requeue itself", min=0)


@dataclass(frozen=True, kw_only=True)
class KubernetesConfig:
    image: str | None = setting(None, "container image that has `ftlaunch` on its PATH")
    nodes: int = setting(1, "pods, each of which supervises its own GPUs", min=1)
    gpus: int = setting(1, "GPUs per pod; 0 for none", min=0)
    volume: str | None = setting(None, "PersistentVolumeClaim that holds the run folder and the caches")
    mount: str | None = setting(None, "where pods mount it; unset: an absolute `run.dir`'s top folder, or `/workspace`")
    namespace: str | None = setting(None, "namespace; unset: kubectl's")
    env_from: str | None = setting(None, "a Secret whose keys become variables, such as `HF_TOKEN`")
    env: dict[str, Any] = setting({}, "more variables, none of them secret", verbatim=True)
    resources: dict[str, Any] = setting({}, "more resources per pod, such as `memory`; `cpu` is 4 for each GPU")
    shared_memory: str = setting("16Gi", "the most that `/dev/shm` may hold")
    labels: dict[str, Any] = setting({}, "more labels of the Job and its pods, such as Kueue's queue")
    pod: dict[str, Any] = setting({}, "more fields of the pods' spec, such as `nodeSelector`", verbatim=True)
    grace_seconds: int | Auto = setting("auto", "how long an evicted pod may take; auto: time to save", min=1)
    max_failures: int = setting(20, "how many pods may die or lose the others; evictions do not count", min=0)


@dataclass(frozen=True, kw_only=True)
class TrackConfig:
    to: list[Literal["tensorboard", "wandb", "mlflow", "trackio"]] = setting([], "trackers to log to")
    project: str = setting("ftlaunch", "wandb's or trackio's project, or MLflow's experiment")


@dataclass(frozen=True, kw_only=True)
class NotifyConfig:
    to: list[str] = setting([], "Apprise URLs that hear of the end, a failure or trouble", verbatim=True)


@dataclass(frozen=True, kw_only=True)
class HubConfig:
    repo: str | None = setting(None, "upload `model/` to this repository when the run finishes")
    private: bool = setting(True, "create the repository as private")


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    metric: list[str] = setting([], "for `eval`: your own metrics, each `file.py:function`")
    forgetting_path: str | None = setting(None, "for `eval`: a second file whose loss shows forgetting", verbatim=True)
    benchmarks: list[str] = setting([], "for `eval`: lm-eval's tasks, by name or as YAML files")
    benchmark_rows: int | None = setting(None, "use only so many rows of each benchmark; unset: all", min=1)
    max_new_tokens: int | None = setting(None, "longest answer in `eval` and `predict`; unset: follows the data", min=1)
    batch_size: int = setting(16, "for `eval` and `predict`: answers generated together", min=1)


@dataclass(frozen=True, kw_only=True)
class Config:
    recipe: str = setting("sft_lora", f"one of {', '.join(RECIPES)}")
    task: Literal["sft", "grpo", "dpo", "kto", "orpo", "reward", "distill"] = setting(
        "sft", "the examples that the recipe takes"
    )
    trainer: str = setting("ftlaunch.recipes.sft:SftRecipe", "the recipe's class, `module:Class` or `file.py:Class`")
    strategy: Literal["auto", "single", "ddp", "fsdp", "device_map"] = setting("auto", "how devices share the work")
    model: ModelConfig = field(default_factory=ModelConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    lora: LoraSettings = field(default_factory=LoraSettings)
    train: TrainConfig = field(default_factory=TrainConfig)
    grpo: GrpoSettings = field(default_factory=GrpoSettings)
    distill: DistillSettings = field(default_factory=DistillSettings)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    trainer_args: dict[str, Any] = setting({}, "other fields of the transformers or trl training config")
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    run: RunConfig = field(default_factory=RunConfig)
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    kubernetes: KubernetesConfig = field(default_factory=KubernetesConfig)
    track: TrackConfig = field(default_factory=TrackConfig)
    notify: NotifyConfig = field(default_factory=NotifyConfig)
    hub: HubConfig = field(default_factory=HubConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)

    @property
    def task_spec(self) -> TaskSpec:
        return ON_POLICY_DISTILLATION if self.distill.on_policy else TASKS[self.task]

    @property
    def workload(self) -> Workload:
        if not self.task_spec.generates:
            return Workload()
        if self.distill.on_policy:
            return Workload(generated_tokens=self.distill.max_new_tokens)
        parts = int(self.trainer_args.get("steps_per_generation") or 1)
        return Workload(
            default_batch_size=2 * self.grpo.num_generations,
            group_size=self.grpo.num_generations,
            generated_tokens=self.grpo.max_completion_length,
            parts_per_batch=parts,
            steps_per_batch=parts * int(self.trainer_args.get("num_iterations", 1)),
            has_only_full_batches=True,
            rewards=self.grpo.rewards,
            has_episodes=True,
            needs_entropy=needs_entropy(self.trainer_args),
        )

    def with_policy(self, rows_have_answers: bool) -> "Config":
        """Settles an unset `distill.on_policy`."""
        if self.task != "distill" or self.distill.on_policy is not None:
            return self
        return replace(self, distill=replace(self.distill, on_policy=not rows_have_answers))

    @property
    def uses_vllm(self) -> bool:
        engine = self.generation.engine
        is_implied = self.generation != GenerationConfig() or bool(self.trainer_args.get("use_vllm"))
        return self.workload.has_episodes and (engine == "vllm" or (engine == "auto" and is_implied))

    @property
    def environment_gives_prompts(self) -> bool:
        """Whether there is no data, so that each prompt is what the environment's `reset` returns."""
        return bool(self.grpo.environment) and not (self.data.path or self.data.sources)

    @property
    def reference_rewards(self) -> list[str]:
        """The built-in rewards in use that compare a completion with its row's answer."""
        return [reward for reward in self.workload.rewards if reward in ("correct_answer", "exact_match")]

    @property
    def all_trainer_args(self) -> dict[str, Any]:
        """`trainer_args`, with the keys of our own that stand for some of them."""
        own = {theirs: getattr(self.train, ours) for ours, theirs in TRAINER_NAMES.items()}
        if own["optim"] == "adamw":  # transformers has no such name: it takes the fastest AdamW by default.
            del own["optim"]
        return self.trainer_args | {name: value for name, value in own.items() if value is not None}

    @property
    def batch_size(self) -> int:
        """Examples (for GRPO, completions) per optimizer step."""
        return self.train.batch_size or self.workload.default_batch_size

    @property
    def sampled_together(self) -> int:
        """Examples that are made at once, for one step or for several."""
        return self.batch_size * self.workload.parts_per_batch

    @property
    def rows_per_batch(self) -> int:
        """Rows of the data that those examples are made from."""
        return max(1, self.sampled_together // self.workload.group_size)
