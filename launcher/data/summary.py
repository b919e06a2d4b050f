"""What preparing the data found, in a form that travels between processes and is stored with the run."""

from dataclasses import dataclass, field
from typing import Literal

from ftlaunch.findings import Finding, warning

SEE_THE_DATA = "see the result with `ftlaunch data`"
"""A fix, or the end of one, which that command leaves out."""
Order = Literal["table", "computed"]
"""A table has an entry for every example. A computed order finds each place by itself, and takes no memory."""


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    folder: str
    """Where the tokens are. The folder is self-contained: it can be copied, and opened with `Examples`."""
    fingerprint: str
    """A hash of the examples' content and order: equal exactly when training would see the same thing."""
    inputs: str = ""
    """A hash of what the examples were made from. Unlike `fingerprint`, no change to ftlaunch can alter it."""
    stamps: str = field(default="", compare=False)
    """Like `inputs`, but of the files' sizes and times, which spares a later launch reading them."""
    commits: dict[str, str] = field(default_factory=dict)
    """For each hub data set, by its path in the config, the commit that was read."""
    train: int
    eval: int
    eval_rows: int | None = None
    """Fewer than `eval` where long text is split into several examples."""
    eval_seen: int = 0
    """The held-out rows whose prompts are trained on too, in this run or an earlier stage."""
    split: str = "split_rows"
    """Names the function that chose the held-out rows."""
    order: Order = "table"
    """How an epoch is shuffled."""
    skipped: int
    cut: int
    longest: int
    """Tokens in the longest sequence. For GRPO: the longest prompt. For an encoder-decoder: input plus target."""
    longest_labels: int
    """Most learned tokens in one sequence."""
    mean_length: float
    has_labels: bool = True
    """False where the examples are prompts alone."""
    images: int = 0
    pixels_per_token: float = 0.0
    """The most pixel values that an example has for each of its tokens."""
    description: str
    """What was detected, in a line: `train.csv: prompt "text", response "category"`."""
    columns: list[str] = field(default_factory=list)
    """Those that are read."""
    added_prompt_tokens: int = 0
    """What GRPO's tools and environment add to a prompt."""
    has_tools: bool = False
    template_steps: list[str] = field(default_factory=list)
    """The steps of `chat/adaptations.py` that the rows needed."""

    def seen_findings(self) -> list[Finding]:
        """The warning that goes with every score on these held-out rows, if some were trained on."""
        if not self.eval_seen:
            return []
        message = (
            f"{self.eval_seen:,} of the {self.eval_rows:,} scored rows have a prompt that is also trained on, "
            "so the scores flatter the model"
        )
        return [warning("held_out_seen", message, "name a file of other rows with data.eval_path")]

    @property
    def held_out(self) -> str:
        if self.eval_rows and self.eval_rows < self.eval:
            return f"{self.eval_rows:,} row{'s' * (self.eval_rows > 1)} held out, as {self.eval:,} examples"
        return f"{self.eval:,} held out"
