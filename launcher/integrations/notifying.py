"""Tells the user, through Apprise, of a run that ends, fails or is in trouble.

The messages are sent by a process of their own, so a service that is down or slow costs the run nothing.
"""

import importlib.util
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ftlaunch.common.files import atomic_write
from ftlaunch.common.secrets import lacks_a_secret, redacted
from ftlaunch.common.terminal import command_line, duration, install_extra, print_findings
from ftlaunch.config.schema import Config
from ftlaunch.failures.causes import CAUSES
from ftlaunch.findings import Finding, Refusal, error, warning
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import ChildTask
from ftlaunch.report.status import held_out_score, run_status
from ftlaunch.run.events import Event, EventReader
from ftlaunch.run.folder import RunFolder

POLL_SECONDS = 0.2
LONGEST_TEXT = 1500
CHECK = ChildTask[[list[str]], list[Finding]]("ftlaunch.integrations.notifying:check_urls", "checking notify.to", 60)
FOLLOW = ChildTask[[RunFolder, list[str], float, Path], int](
    "ftlaunch.integrations.notifying:follow", "sending a notification", seconds=15
)
"""Its time counts from the end of the launch."""


@dataclass(frozen=True)
class Message:
    kind: Literal["success", "info", "warning", "failure"]
    what: str
    """Follows the run's name in the title."""
    lines: list[str]


@contextmanager
def notifying(children: Children, run: RunFolder, config: Config | None) -> Iterator[None]:
    """Sends what happens to the run inside this block, a refusal too. Without `config`, it does nothing."""
    urls = [url for url in config.notify.to if not lacks_a_secret(url)] if config else []
    if not urls:
        yield
        return
    if not importlib.util.find_spec("apprise"):
        raise Refusal(error("config", "notify.to needs Apprise, which is not installed", install_extra("notify")))
    if findings := children.run(CHECK(urls)):
        raise Refusal(*findings)
    done = children.scratch / "notifying-done"
    follower = children.start(FOLLOW(run, urls, time.time(), done))

    def finish(refusal: str = "") -> None:
        atomic_write(done, refusal)
        try:
            has_failed = bool(follower.result())
        except Refusal:
            has_failed = True
        if has_failed:
            print_findings([warning("network", "a notification could not be sent", "check notify.to and its service")])

    try:
        yield
    except Refusal as refusal:
        finish("\n".join(f"{each.message}\nfix: {each.fix}" for each in refusal.findings if each.level == "error"))
        raise
    finish()


def check_urls(urls: list[str]) -> list[Finding]:
    """Names the URLs that Apprise does not understand by their place, since they are secrets."""
    from apprise import Apprise

    fix = "write it as Apprise does, such as ntfy://TOPIC or slack://TOKEN/CHANNEL"
    unknown = (number for number, url in enumerate(urls, 1) if not Apprise().add(url))
    return [error("config", f"entry {number} of notify.to is not a URL that Apprise knows", fix) for number in unknown]


def follow(run: RunFolder, urls: list[str], since: float, done: Path) -> int:
    """Sends the news until `done` appears, which may hold a refusal. Returns how many messages were lost."""
    from apprise import Apprise

    services = Apprise(list(urls))
    reader = EventReader(run.events_file)
    news = _News(run)
    lost = 0
    while True:
        is_last_round = done.exists()
        events = (each for each in reader.read("failure", "warning", "end") if each["time"] >= since)
        messages = list(filter(None, map(news.about, events)))
        if is_last_round and (refusal := done.read_text(encoding="utf-8")):
            messages.append(Message("failure", "was refused", [refusal]))
        lost += sum(not _send(services, run, message) for message in messages)
        if is_last_round:
            return lost
        time.sleep(POLL_SECONDS)


def _send(services: Any, run: RunFolder, message: Message) -> bool:
    title = f"ftlaunch: {run.path.absolute().name} {message.what}"
    text = redacted("\n".join(filter(None, message.lines)))[:LONGEST_TEXT]
    body = f"{text}\n{run.path.absolute()} on {socket.gethostname()}"
    return bool(services.notify(body, title, notify_type=message.kind, body_format="text"))


class _News:
    """Turns events into messages. Each kind of trouble is told once, so that a bad night sends no flood."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._told: set[str] = set()

    def about(self, event: Event) -> Message | None:
        if event["event"] == "end":
            return self._ending(event)
        cause = str(event.get("cause") or event.get("code"))
        fix = event.get("fix") or (CAUSES[cause].fix if event["event"] == "failure" and cause in CAUSES else "")
        step = f" in step {event['step']:,}" if event.get("step") else ""
        lines = [f"{cause}{step}: {event['message']}", f"fix: {fix}" if fix else ""]
        if event.get("action") == "stop":
            return Message("failure", "has failed", [lines[1], lines[0]] if len(lines[0]) > LONGEST_TEXT / 2 else lines)
        if cause in self._told:
            return None
        self._told.add(cause)
        return Message("warning", "is in trouble, and goes on", lines)

    def _ending(self, event: Event) -> Message | None:
        if event["status"] == "stopped":
            resume = command_line("ftlaunch", "resume", self._run.path.absolute())
            return Message("info", "was stopped", [f"at step {event['step']:,}; `{resume}` goes on"])
        if event["status"] != "finished":
            return None  # Its failure has been told.
        status = run_status(self._run, is_running=False)
        lines = [f"{status.step:,} steps in {duration(status.seconds)}"]
        if status.eval_loss is not None:
            name = "loss" if status.reward is None else "reward"
            lines.append(f"held-out {name} {held_out_score(status):.3f}")
        lines += [f"warning: {each.message}" for each in status.warnings]
        return Message("warning" if status.warnings else "success", "has finished", lines)
