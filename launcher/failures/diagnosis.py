"""Names the cause in a log, an exception or an exit status."""

import errno
import math
import re
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ftlaunch.failures.causes import CAUSES
from ftlaunch.failures.log_lines import Line, Wrapped, parse_line, shortened
from ftlaunch.failures.signatures import SHARED_MEMORY_FIX, SHARED_MEMORY_FRAME, WINDOWS_STATUSES, Signature, Weight
from ftlaunch.failures.symptoms import IN_ROUTINE_LINES, Symptoms
from ftlaunch.findings import Refusal, refuse

LONGEST_EVIDENCE = 1000
FRAME_LINES = 4
"""How far a traceback's last frame may lie before its error."""
SKIPPED_STEPS = 25
"""fp16 skips steps while it looks for its loss scale, which it halves each time: never this many in a row."""
NUMBER = r"""['"]?\s*[:= ]\s*(?:tensor\()?['"]?([-+]?(?:nan|inf(?:inity)?|\d+\.?\d*(?:e[-+]?\d+)?))(?!\w)"""
LOSS = re.compile(r"(?<![\w/])(?<!eval )(?<!best )(?<!val )(?:train(?:ing)?[_/])?loss" + NUMBER, re.IGNORECASE)
GRADIENT_NORM = re.compile(r"grad[_ ]norm" + NUMBER, re.IGNORECASE)
FINISHED = re.compile(r"""['"]train_runtime['"]:|\bTraining (completed?|finished)\b|^finished  +\d""")
CHAINED = re.compile(r"During handling of the above|The above exception was the direct cause|Original Traceback")
TROUBLE = re.compile(r"rror|ERROR|[Ff]ailed|terminat|Abort|fault\b|Killed|^(\w+\.){2,}\w+$")
# A logger's routine line, after a time, a rank or NCCL's host. Of those, only progress and what is glued on matter.
ROUTINE = re.compile(r"(?:[-\d\s:,.\[\]|+TZ]|rank|default)*+(?:[\w.-]+:\d+:\d+ \[\d+\] NCCL )?(?:INFO|DEBUG)\b")
NOT_ROUTINE = ("loss", "Loss", "LOSS", "Training", "train_runtime", "Assertion `", "terminat")
IGNORED = re.compile(r"Exception ignored (in|on|while)|--- Logging error ---")


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    evidence: str
    """The deciding line."""
    weight: int = Weight.ROOT
    fix: str = ""
    """Set where the message calls for something more exact than the cause's own fix."""
    blames_device: bool = False


@dataclass(frozen=True)
class _Suspect:
    diagnosis: Diagnosis
    line: Line
    hides: tuple[str, ...] = ()
    is_metric: bool = False
    """A logged NaN, which stops nothing by itself."""
    is_outlived: bool = False
    """Steps were logged after it. That proves little: buffered output is often flushed after the traceback."""


def _suspect(line: Line, signature: Signature | None) -> _Suspect:
    evidence = shortened(line.text, LONGEST_EVIDENCE)
    if not signature:
        return _Suspect(Diagnosis("unknown", evidence, Weight.VAGUE), line)
    diagnosis = Diagnosis(signature.cause, evidence, signature.weight, signature.fix, signature.blames_device)
    return _Suspect(diagnosis, line, signature.hides)


def _displaces(new: _Suspect, old: _Suspect, is_chained: bool) -> bool:
    """Whether a later error is the better account. Unless there is a reason, the first one stands."""
    first = old.diagnosis
    later = new.diagnosis
    is_real = later.weight >= Weight.VAGUE
    if old.is_outlived and is_real and not new.is_metric:
        return True
    if is_chained and new.line.writer == old.line.writer:
        if "RewardError" in later.evidence.partition(":")[0]:
            return True
        if later.cause == "unknown":  # A wrapper says less than the known error inside it.
            return first.cause == "unknown" and is_real
        if first.cause == "unknown":
            return is_real or first.weight < later.weight
    if first.weight <= Weight.FOLLOWS:
        if first.weight == Weight.FOLLOWS and later.cause == "crash":  # A time-out ends in signals of its own making.
            return is_real and "crash" in old.hides
        return later.weight > first.weight or (first.cause, later.cause) == ("unknown", "crash")
    if first.cause == "unknown":  # The rest of its message may say more; another rank's later error does not.
        is_detail = not new.line.is_exception and new.line.writer == old.line.writer and later.cause != "crash"
        return is_detail and is_real and "RewardError" not in first.evidence and not new.is_metric
    if first.cause == "crash" and later.weight == Weight.ROOT:
        return True
    return later.cause in old.hides and is_real and not new.is_metric and new.hides != old.hides


class _Reader:
    """Keeps the best account so far, and nothing else that grows with the log."""

    def __init__(self) -> None:
        self.best: _Suspect | None = None
        self._chained: set[str] = set()
        self._ignoring: set[str] = set()
        self._skipped_steps = 0
        self._wrapped: dict[str, Wrapped] = {}
        self._writer = ""
        self._lines_since_shared_memory = math.inf

    def read(self, line: Line) -> None:
        self._continue_wrapped(line)
        self._lines_since_shared_memory = (
            0 if SHARED_MEMORY_FRAME.search(line.text) else self._lines_since_shared_memory + 1
        )
        if CHAINED.match(line.text):
            self._chained.add(line.writer)
        elif IGNORED.match(line.text):
            self._ignoring.add(line.writer)
        elif line.is_exception and line.writer in self._ignoring:
            self._ignoring.discard(line.writer)
        elif not line.is_exception and line.indent < 4 and self._read_progress(line):
            pass
        elif (signature := line.signature()) or (line.is_exception and line.indent < 4):
            self._consider(_suspect(line, signature))
            self._wrapped[self._writer] = Wrapped(line, (line.text,))
        elif line.indent < 4 and TROUBLE.search(line.text):
            self._wrapped.setdefault(self._writer, Wrapped(line, (line.text,)))

    def _continue_wrapped(self, line: Line) -> None:
        self._writer = line.writer or self._writer  # A terminal repeats no prefix on the lines that it breaks.
        if not (wrapped := self._wrapped.pop(self._writer, None)):
            return
        longer, whole = wrapped.joined(line)
        if longer:
            self._wrapped[self._writer] = longer
        if whole and (signature := whole.signature()):
            if self.best and self.best.line is wrapped.first:
                self.best = None
            self._consider(_suspect(whole, signature))

    def _consider(self, new: _Suspect) -> None:
        if new.diagnosis.cause == "disk_full" and self._lines_since_shared_memory <= FRAME_LINES:
            new = replace(new, diagnosis=replace(new.diagnosis, cause="host_out_of_memory", fix=SHARED_MEMORY_FIX))
        is_chained = new.line.is_exception and new.line.writer in self._chained
        if new.line.is_exception:
            self._chained.discard(new.line.writer)
        if not self.best or _displaces(new, self.best, is_chained):
            self.best = new

    def _read_progress(self, line: Line) -> bool:
        """Notes a logged loss or the end of training. Returns whether the line is only such a report."""
        loss = LOSS.search(line.text)
        best = self.best
        if FINISHED.search(line.text) and not (best and best.is_metric):
            self.best = best = None
        if not loss or (TROUBLE.search(line.text) and line.signature()):
            return False
        norm = GRADIENT_NORM.search(line.text)
        is_skipped = bool(norm and not math.isfinite(float(norm[1])))
        self._skipped_steps = self._skipped_steps + 1 if is_skipped else 0
        # transformers logs a NaN loss as 0.
        if (
            not math.isfinite(value := float(loss[1]))
            or (is_skipped and not value)
            or self._skipped_steps > SKIPPED_STEPS
        ):
            self._consider(
                _Suspect(Diagnosis("nonfinite", shortened(line.text, LONGEST_EVIDENCE)), line, is_metric=True)
            )
        elif best and best.is_metric:
            # Neither a zero, nor another rank's loss, nor the whole run's mean shows a recovery.
            if value and line.writer == best.line.writer and not FINISHED.search(line.text):
                self.best = None
        elif best:
            self.best = None if best.diagnosis.cause == "network" else replace(best, is_outlived=True)
        return True


def diagnose_lines(lines: Iterable[str]) -> Diagnosis | None:
    """Finds the first real error, not the time-outs and tracebacks that follow it. A healthy log gives None."""
    reader = _Reader()
    for raw in lines:
        for part in raw.splitlines():
            if not ROUTINE.match(part) or any(map(part.__contains__, NOT_ROUTINE)):
                reader.read(parse_line(part))
    return reader.best.diagnosis if reader.best else None


def diagnose_log(lines: Iterable[str]) -> Diagnosis | None:
    """Does as `diagnose_lines` for a job whose end is unknown, where a warning may be all that its failure has left."""
    symptoms = Symptoms()

    def watched() -> Iterator[str]:
        for raw in lines:
            if FINISHED.search(raw):
                symptoms.note_finish()
            elif LOSS.search(raw):
                symptoms.note_step()
            if not ROUTINE.match(raw) or IN_ROUTINE_LINES.search(raw):
                symptoms.read(raw)
            yield raw

    error = diagnose_lines(watched())
    sighting = symptoms.standing()
    if not sighting:
        return error
    symptom = sighting.symptom
    is_echo = error and error.weight == Weight.ECHO and symptom.cause != "unknown"
    if error and not is_echo and error.cause not in symptom.explains:
        return error
    return Diagnosis(symptom.cause, shortened(sighting.line, LONGEST_EVIDENCE), Weight.VAGUE, symptom.fix)


def diagnose_exception(problem: BaseException) -> Diagnosis:
    lines = f"{type(problem).__name__}: {problem}".splitlines()
    return diagnose_lines(lines) or Diagnosis("unknown", lines[0], Weight.VAGUE)


def diagnose_exit(status: int) -> Diagnosis:
    """Names a death that left no message: a negative status is a POSIX signal, a large one a Windows status."""
    if (code := status % 2**32) >> 28 == 0xC:
        cause, meaning = WINDOWS_STATUSES.get(code, ("crash", ""))
        evidence = f"Windows status 0x{code:08X}" + (f" ({meaning})" if meaning else "")
        return Diagnosis(cause, evidence, Weight.VAGUE if cause == "crash" else Weight.ROOT)
    if status >= 0:
        return Diagnosis("crash", f"exit status {status}", Weight.VAGUE)
    names = {number.value: number.name for number in signal.Signals}
    return Diagnosis("crash", f"killed by {names.get(-status) or -status}", Weight.VAGUE)


def refusal_from(problem: Exception) -> Refusal:
    """Turns any error before training into findings."""
    if isinstance(problem, Refusal):
        return problem
    if isinstance(problem, OSError) and problem.filename and problem.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        fix = "change its permissions, or work on a copy in a folder of your own"
        return refuse("access", f"cannot use {problem.filename}: {problem.strerror}", fix)
    diagnosis = diagnose_exception(problem)
    is_path_trouble = isinstance(problem, OSError) and diagnosis.cause == "unknown"
    fix = "check the path" if is_path_trouble else diagnosis.fix or CAUSES[diagnosis.cause].fix
    return refuse("access" if is_path_trouble else diagnosis.cause, diagnosis.evidence, fix)
