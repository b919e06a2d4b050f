"""One line of a log: who wrote it, and whether it reports an error or only mentions one."""

import re
from dataclasses import dataclass, replace

from ftlaunch.failures.signatures import SIGNATURES, UNCAUGHT, Signature, find_signature

LONGEST_LINE = 4000
MOST_BREAKS = 4
ESCAPES = re.compile(r"\x1b(\[[0-9;?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))|[\x00\ufeff]")
# Put before every line by torch, torchrun, srun, mpirun, pdsh, Ray, vLLM, docker compose and log collectors.
PREFIX = re.compile(
    r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*(Z|[+-]\d\d:?\d\d)?\]?( |$)"
    r"|ERROR \d\d-\d\d \d\d:\d\d:\d\d \[\S+\]( |$)"
    r"|(?P<writer>\[(rank|default|trainer|worker)? ?\d+\]:|\[\d+,\d+\]<std(out|err)>:|\[pod/\S+\]"
    r"|\([^()]{0,60}pid=\d+[^()]{0,60}\)| {0,3}\d{1,5}:(?= |$)|[a-z\d][a-z\d.-]*\d:(?= |$)|[\w.-]+[-_]\d+ +\|) ?"
)
PROGRESS_BAR = re.compile(r".*\d+/\d+ \[[\d:]+<[^\]]*\]")
EXCEPTION = re.compile(r"(\w+\.)*(?=[A-Z_])\w*(Error|Exception|StopIteration)(:|$)|([a-z_]\w*\.)+[A-Z]\w+: ")
NATIVE_ERROR = re.compile(r"Assertion `.*` failed|^what\(\):|" + UNCAUGHT)
CODE = re.compile(r"""(raise|except|if|elif|assert|return|File ")\W|[#│❱]|-*> ?\d+ |[\w.]+\(f?["']|\+ """)
# Each is looked for before the words of the error.
ASIDE = re.compile(
    r"Warning\b|\b(WARNING|INFO|DEBUG)\b|(?<!NCCL )\bWARN\b|^\[?[WI]\d{3,4} |^\[W |\[(info|debug|warn(ing)?)\]"
    r"|(?i:\b(warning|tip|hint|note|fix|usage|help|prompt|completion|question|answer|response|text|content)\W?\s*:)"
    r"|(?i:\b(if|when|unless|in case|avoids?|prevents?|may|might|can cause|instead of|no|without|retry on)\s)"
    r"|^[\"']?[a-z_][\w.]*[\"']?\s*(=|:\s*[\"'\[])|^[A-Z_]+=|Namespace\(|Arguments\("
)
ERROR_WORD = re.compile(r"ERROR|[Ee]rror\b")
RETRIED = re.compile(
    r"(?i)\bretrying\b|will retry|retry loop|\[retry \d|trying (to resume|again)|falling back|thrown while requesting"
)


@dataclass(frozen=True)
class Line:
    writer: str
    """The rank or host that the line's prefix names."""
    text: str
    indent: int

    @property
    def is_exception(self) -> bool:
        return bool(EXCEPTION.match(self.text))

    def signature(self) -> Signature | None:
        """Returns the known error that this line reports. Quoted source, warnings, settings and advice report none."""
        text = self.text
        is_certain = self.is_exception or bool(NATIVE_ERROR.search(text))
        if not is_certain and (self.indent >= 4 or CODE.match(text)):
            return None
        if not (found := find_signature(text)):
            return None
        lead_in = ERROR_WORD.split(text[: found[1].start()])[0]
        return None if not is_certain and (ASIDE.search(lead_in) or RETRIED.search(text)) else found[0]


@dataclass(frozen=True)
class Wrapped:
    """An error's line, joined with those after it, in case a terminal or rich has broken it."""

    first: Line
    readings: tuple[str, ...]
    """A break may stand for a space, or fall inside a word."""

    def joined(self, line: Line) -> tuple["Wrapped | None", Line | None]:
        """Returns what the next line may continue, and the whole line once it shows a known error."""
        if not line.text or line.is_exception or line.text.startswith("Traceback"):
            return None, None
        pairs = [(start, start + gap + line.text) for start in self.readings for gap in (" ", "")]
        known = {text: found for start, text in pairs if (found := _known_across(start, text))}
        if known:
            return None, replace(self.first, text=min(known, key=lambda text: SIGNATURES.index(known[text])))
        return Wrapped(self.first, tuple(text for _, text in pairs)) if len(pairs) < 2**MOST_BREAKS else None, None


def _known_across(start: str, text: str) -> Signature | None:
    """Returns a known error that lies across the break. After a whole message, the next line is another matter."""
    found = find_signature(text)
    if found and len(start) < found[1].end() and (found[1].start() < len(start) or EXCEPTION.fullmatch(start)):
        return found[0]
    return None


def shortened(text: str, size: int) -> str:
    return text if len(text) <= size else f"{text[: size // 2]} ... {text[-size // 2 :]}"


def parse_line(raw: str) -> Line:
    text = ESCAPES.sub("", shortened(raw, LONGEST_LINE)).rstrip()
    writer = ""
    if "<" in text and (bar := PROGRESS_BAR.match(text)) and text[bar.end() :].strip():  # A bar leaves its line open.
        text = text[bar.end() :].lstrip()
    while prefix := PREFIX.match(text):
        writer += prefix["writer"] or ""
        text = text[prefix.end() :]
    bare = text.lstrip(" \t|")  # An exception group draws a bar down its left side.
    return Line(writer, bare, len(text) - len(bare))
