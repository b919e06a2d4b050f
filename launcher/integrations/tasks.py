"""The supervisor's side of trackers and the hub. Whatever goes wrong here after training has begun is a warning."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ftlaunch.common.secrets import redacted
from ftlaunch.common.terminal import command_line, install_extra, print_findings, say_labelled
from ftlaunch.config.schema import Config, HubConfig
from ftlaunch.findings import Finding, Refusal, error, has_errors, warning
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import ChildTask
from ftlaunch.run.folder import RunFolder

CHECK_HUB = ChildTask[[HubConfig], list[Finding]]("ftlaunch.integrations.hub:check_access", "asking the hub", 60)
UPLOAD = ChildTask[[RunFolder, HubConfig], str]("ftlaunch.integrations.hub:upload", "uploading", seconds=6 * 3600)
CHECK_WANDB = ChildTask[[str], list[Finding]]("ftlaunch.integrations.trackers:check_wandb", "checking wandb", 60)
FOLLOW = ChildTask[[RunFolder, str, Path], str | None]("ftlaunch.integrations.trackers:follow", "sending", seconds=60)
"""Its time counts from the end of training."""


def check_integrations(children: Children, config: Config) -> list[Finding]:
    missing = (name for name in config.track.to if not importlib.util.find_spec(name))
    findings = [
        error("config", f"track.to names {name}, which is not installed", install_extra(name)) for name in missing
    ]
    try:
        if "wandb" in config.track.to and not findings:
            findings += children.run(CHECK_WANDB(config.track.project))
    except Refusal as refusal:
        findings.append(warning("access", redacted(str(refusal)), "run `wandb login`"))
    if config.hub.repo and not has_errors(findings):
        try:
            findings += children.run(CHECK_HUB(config.hub))
        except Refusal as refusal:
            findings.append(warning("network", f"{refusal}; the upload is tried at the end"))
    return findings


@contextmanager
def tracking(children: Children, run: RunFolder, names: Sequence[str]) -> Iterator[None]:
    done = children.scratch / "tracking-done"
    followers = {name: children.start(FOLLOW(run, name, done), log=run.logs / f"{name}.log") for name in names}
    yield
    done.touch()
    for name, follower in followers.items():
        try:
            problem = follower.result()
        except Refusal as refusal:
            problem = str(refusal)
        if problem:
            fix = f"when it is back, `{command_line('ftlaunch', 'resume', run.path)}` sends the rest"
            print_findings([warning("network", f"{name} did not get all of the run ({problem[:300]})", fix)])


def push(children: Children, run: RunFolder, config: Config) -> None:
    """Uploads a finished run's `model/`, unless that has been done."""
    sent = {(event["repo"], event["step"]) for event in run.events("upload")}
    if not config.hub.repo or (config.hub.repo, run.finished_at()) in sent:
        return
    say_labelled("uploading", config.hub.repo)
    try:
        url = children.run(UPLOAD(run, config.hub))
    except Refusal as refusal:
        fix = f"the model is safe in {run.model}; `{command_line('ftlaunch', 'resume', run.path)}` tries again"
        print_findings([warning("network", f"the upload failed ({refusal})", fix)])
    else:
        run.log_event("upload", repo=config.hub.repo, step=run.finished_at(), url=url)
        say_labelled("uploaded", url)
