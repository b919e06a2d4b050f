"""The terminal during training: one bar, or plain lines where there is no terminal. Fed from the run's events."""

import statistics
import time
from collections import deque
from contextlib import suppress
from typing import Self

from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar
from rich.text import Text

from ftlaunch.common.terminal import duration, err, out, print_findings, printable, say, say_labelled
from ftlaunch.failures.causes import CAUSES
from ftlaunch.findings import warning
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder

LINE_SECONDS = 15
ACTIVITIES = {
    Phase.CONNECTING: "connecting the processes",
    Phase.LOADING: "loading the model",
    Phase.WARMING_UP: "taking the first step",
    Phase.EVALUATING: "evaluating the model",
    Phase.SAVING: "saving",
}
NEXT = {"retry": "trying again", "shrink": "going on with less memory", "stop": "stopping"}


def evaluation_figures(event: Event) -> dict[str, str]:
    if "reward" in event:
        return {"reward": f"{event['reward']:.3f}"}
    return {name: format(event[name], form) for name, form in (("loss", ".3f"), ("accuracy", ".0%")) if name in event}


def describe_evaluation(event: Event) -> str:
    return ", ".join(f"{name} {figure}" for name, figure in evaluation_figures(event).items())


class Progress:
    def __init__(self, run: RunFolder, total_steps: int, visible: bool) -> None:
        self._run = run
        self._total = total_steps
        self._visible = visible
        self._recent: deque[Event] = deque(maxlen=10)
        self._printed = 0.0
        self._phase: Phase | None = None
        self._phase_began = 0.0
        self._announced = False
        columns = (BarColumn(bar_width=20), TextColumn("{task.description}", markup=False))
        self._bar = Bar(*columns, console=out, transient=True, auto_refresh=False)
        self._has_bar = visible and out.is_terminal and not out.is_dumb_terminal
        self._task = self._bar.add_task(ACTIVITIES[Phase.LOADING], total=total_steps)

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            with suppress(OSError):
                self._bar.stop()

    def tick(self, phase: Phase) -> None:
        """Says what takes so long between events."""
        now = time.monotonic()
        if phase != self._phase:
            self._phase = phase
            self._phase_began = now
            self._announced = False
        waited = now - self._phase_began
        if self._visible and phase in ACTIVITIES:
            if self._has_bar and waited > 1:
                self._bar.update(self._task, description=f"{ACTIVITIES[phase]}, {duration(waited)}")
            elif waited > LINE_SECONDS and not self._announced:
                self._announced = True
                say(f"{ACTIVITIES[phase]} ...")
        if self._has_bar:
            with suppress(OSError):
                self._bar.refresh()

    def show(self, event: Event) -> None:
        match event["event"]:
            case "attempt":
                self._bar.update(self._task, completed=event["from_step"], description=ACTIVITIES[Phase.LOADING])
                if step := event["from_step"]:
                    say_labelled("resuming", f"from the checkpoint of step {step}")
            case "step":
                self._show_step(event)
            case "eval":
                say_labelled("held-out", f"{describe_evaluation(event)} at step {event['step']}")
            # A folder that was moved is named as the cause, by the launch.
            case "failure" if self._run.has_record():
                self._show_failure(event)
            case "warning":
                print_findings([warning(event["code"], event["message"], event.get("fix", ""))])
            case "note" | "refresh":
                say_labelled("note", event["message"])

    def _show_step(self, event: Event) -> None:
        step = event["step"]
        self._recent.append(event)
        seconds = max(1e-9, statistics.fmean(each["seconds"] for each in self._recent))
        speed = statistics.fmean(each["tokens"] for each in self._recent) / seconds
        reward = f"  reward {event['reward']:.3f}" if "reward" in event else ""
        line = (
            f"step {step}/{self._total}  loss {event['loss']:.3f}{reward}  {speed:,.0f} tokens/s  "
            f"{event['memory_gib']:.1f} GiB  {duration(seconds * (self._total - step))} left"
        )
        if self._has_bar:
            self._bar.update(self._task, completed=step, description=line)
        elif step == self._total or time.monotonic() - self._printed > LINE_SECONDS:
            self._printed = time.monotonic()
            say(line)

    def _show_failure(self, event: Event) -> None:
        is_final = event["action"] == "stop"
        meaning = f": {CAUSES[event['cause']].meaning}" if event["cause"] in CAUSES else ""
        where = f" in step {event['step']}" if event.get("step") else ""
        then = NEXT[event["action"]] + (f" ({event['remark']})" if event.get("remark") else "")
        label = ("error: ", "bold red") if is_final else ("failure: ", "bold yellow")
        text = Text.assemble(label, f"{event['cause']}{where}{meaning}; {then}")
        log = str(self._run.path / event["log"]) if event.get("log") and is_final else ""
        rows = ", ".join(event.get("rows", [])[:32])
        for name, detail in {"evidence": event["message"], "rows": rows, "log": log, "fix": event.get("fix")}.items():
            if detail:
                text.append_text(Text.assemble((f"\n  {name}: ", "bold"), printable(detail)))
        say(text, console=err)
