"""Failures that raise no error: a job that retries, waits or runs without its GPU says so only in warnings.

Such a line is harmless where the job gets over it, so it counts only while nothing in the log shows that.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from ftlaunch.failures.log_lines import CODE, PROGRESS_BAR, parse_line

LINES_OF_GOING_ON = 5
REPEATS_IN_TRAINING = 3
"""Once steps are logged, trackers and uploads retry in the background, and the log may end at any of those lines."""


class Until(Enum):
    """What shows that a job has got over a symptom."""

    OUTPUT = auto()
    """Some ordinary lines."""
    STEP = auto()
    """A logged loss, or a progress bar that moves."""
    FINISH = auto()
    """Only the end of training: without its GPU, a job still takes steps."""


@dataclass(frozen=True)
class Symptom:
    cause: str
    until: Until
    patterns: list[str]
    explains: tuple[str, ...] = ()
    """Causes of later errors that only follow from this."""
    fix: str = ""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(self.patterns))


UNREACHABLE = (
    r"(?i:timed? ?out|No route to host|Network is unreachable|Connection (refused|reset|closed|abort)|Broken pipe)"
)
NCCL_GAVE_UP = r"NCCL INFO (init|group)\.cc:\d+ -> [26]\b"
"""The last frames of a system's or a peer's error, as NCCL traces it."""
COLLECTIVE = r"(barrier|all_reduce|all_gather\w*|all_to_all\w*|broadcast\w*|reduce_scatter\w*|_store_based_barrier)"

# fmt: off
SYMPTOMS = [
    Symptom("driver_mismatch", Until.FINISH, [
        r"NVIDIA driver on your system is too old", r"driver version is insufficient",
        r"CUDA initialization: .{0,300}(Error 80[234]\b|driver initialization failed|forward compatibility)",
        r"Driver/library version mismatch", r"compatibility mode is UNAVAILABLE", r"does not match DSO version",
    ], explains=("precision", "device_mismatch", "communication", "cuda_fault")),
    Symptom("cuda_fault", Until.FINISH, [r"CUDA initialization: CUDA unknown error"], explains=("precision",)),
    Symptom("kernel_mismatch", Until.STEP, [r"is not compatible with the current PyTorch installation"]),
    Symptom("host_out_of_memory", Until.STEP, [r"/dev/shm.{0,60}(is full|No space left)"], explains=("communication",)),
    Symptom("communication", Until.STEP, [
        r"NCCL WARN .{0,200}" + UNREACHABLE, r"NCCL INFO .{0,80}connect returned " + UNREACHABLE,
        r"NCCL WARN NET/\w+ ?: (Got completion|socket progress error|Got async (error )?event ?: port error)",
        r"\[c10d\] .{0,200}" + UNREACHABLE, r"\[c10d\] .{0,80}(recv|send)\w+ failed",
        r"Failed to check the \"should dump\" flag", r"Waiting in store based barrier", NCCL_GAVE_UP,
        r"are waiting for remainder of ranks", r"[Ss]talled (ranks|ops)", r"Rendezvous\w*Error",
        r"UCX +ERROR .{0,200}" + UNREACHABLE, r"ORTE (was unable to|has lost communication|does not know how to route)",
    ]),
    Symptom("hang", Until.STEP, [
        r"No available shared memory broadcast block found", r"distributed_c10d\.py\", line \d+,? in " + COLLECTIVE,
        COLLECTIVE + r" \(\S*distributed_c10d\.py:\d+\)",
    ], fix="a rank waits for the others: look for a collective that not every rank reaches, and for a rank that died"),
    Symptom("network", Until.OUTPUT, [
        r"thrown while requesting", r"Retrying \(Retry\(", r"Retrying in \S+ \[Retry \d", r"Max retries exceeded",
        r"Network error \(\w+\), entering retry loop", r"Error while downloading from http",
        r"(?i:(connection|connect|read|operation|handshake|request) timed out)", r"(Connect|Read)Timeout\b(?!=)",
        r"curl: \((6|7|28|35|56)\)", r"Could not resolve host", r"Temporary failure (in name resolution|resolving)",
        r"dial tcp .{0,80}i/o timeout", r"Network is unreachable", r"Trying to resume download",
    ]),
    # A line at the level of an error, in words that nothing above knows.
    Symptom("unknown", Until.OUTPUT, [
        r"^\[?[EF]\d{3,4} [\d:.]+ ", r"^\[[EF] \w+\.cpp", r"^\W*+(\w++\W++){0,8}?(ERROR|FATAL|CRITICAL)[]:| ]",
        r"^(\w+: )?(?i:error|fatal): ", r"^Traceback \(most recent call last\)",
    ], fix="read the log around that line"),
]
# fmt: on
HARMLESS = re.compile(
    r"Unable to register cu\w+ factory|computation placer already registered|pip's dependency resolver|ERROR: ld\.so"
    r"|not a git repository|(?i:\b(if|in case|prompt|completion|question|answer|text|content)\b[ :\"'])"
)
"""Errors that every healthy job of some kind prints, advice, and the data's own words."""
CAUGHT = re.compile(r"Exception ignored|--- Logging error|\w+(Error|Exception)\b")
RECOVERED = re.compile(r"Network error resolved|Init COMPLETE|Completed store-based barrier")
IN_ROUTINE_LINES = re.compile(rf"connect returned|store.based barrier|broadcast block|Init COMPLETE|{NCCL_GAVE_UP}")
"""What counts even in a line at the level of information."""


@dataclass
class Sighting:
    symptom: Symptom
    line: str
    count: int = 1
    ordinary_lines: int = 0
    """How many have followed the last of its kind."""


class Symptoms:
    """Follows a log, and keeps the symptoms that the job has not got over."""

    def __init__(self) -> None:
        self._sightings: dict[int, Sighting] = {}
        """By the symptom's place in `SYMPTOMS`."""
        self._has_stepped = False

    def standing(self) -> Sighting | None:
        """Returns the symptom that says most about the job's state at the end of the log."""
        for _, sighting in sorted(self._sightings.items()):
            is_in_background = sighting.symptom.cause == "network" and self._has_stepped
            if not is_in_background or sighting.count >= REPEATS_IN_TRAINING:
                return sighting
        return None

    def note_step(self) -> None:
        self._has_stepped = True
        self._forget(Until.OUTPUT, Until.STEP)

    def note_finish(self) -> None:
        self._forget(*Until)

    def read(self, raw: str) -> None:
        """Takes one line of the log."""
        text = parse_line(raw).text
        if RECOVERED.search(text) or PROGRESS_BAR.fullmatch(text):
            self._forget(Until.OUTPUT, Until.STEP)
        elif not self._sight(text) and text and not text.startswith("File ") and not raw.startswith("  "):
            self._count_ordinary_line(text)

    def _sight(self, text: str) -> bool:
        if CODE.match(text) and not text.startswith("File "):
            return False
        for place, symptom in enumerate(SYMPTOMS):
            match = symptom.pattern.search(text)
            if not match:
                continue
            if HARMLESS.search(text if symptom.cause == "unknown" else text[: match.start()]):
                return False
            sighting = self._sightings.setdefault(place, Sighting(symptom, text, count=0))
            sighting.count += 1
            sighting.ordinary_lines = 0
            return True
        return False

    def _count_ordinary_line(self, text: str) -> None:
        for place, sighting in list(self._sightings.items()):
            sighting.ordinary_lines += 1
            has_gone_on = sighting.symptom.until == Until.OUTPUT and sighting.ordinary_lines >= LINES_OF_GOING_ON
            # A traceback that is whole is judged by its last line.
            is_whole_traceback = sighting.line.startswith("Traceback") and CAUGHT.match(text)
            if has_gone_on or is_whole_traceback:
                del self._sightings[place]

    def _forget(self, *kinds: Until) -> None:
        self._sightings = {place: each for place, each in self._sightings.items() if each.symptom.until not in kinds}
