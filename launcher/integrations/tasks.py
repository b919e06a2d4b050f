"""The supervisor's side of trackers and the hub. Whatever goes wrong here after training has begun is a warning."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ftlaunch.common.secrets import redacted
from ftlaunch.common.serialization import from_json
from ftlaunch.common.terminal import command_line, print_findings, say_labelled
from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, Refusal, error, has_errors, warning
from ftlaunch.processes.children import Children
from ftlaunch.run.events import of_kind
from ftlaunch.run.folder import RunFolder

ACCESS_SECONDS = 60
FLUSH_SECONDS = 60
UPLOAD_SECONDS = 6 * 3600


def check_integrations(children: Children, config: Config) -> list[Finding]:
    missing = (name for name in config.track.to if not importlib.util.find_spec(name))
    findings = [
        error("config", f"track.to names {name}, which is not installed", f"pip install {name}") for name in missing
    ]
    if "wandb" in config.track.to and not findings:
        findings += _check_wandb(children)
    if config.hub.repo and not has_errors(findings):
        try:
            found = children.start("ftlaunch.integrations.hub:check_access", config.hub).result(
                "asking the hub", ACCESS_SECONDS
            )
            findings += [from_json(Finding, finding) for finding in found]
        except Refusal as refusal:
            findings.append(warning("network", f"{refusal}; the upload is tried at the end"))
    return findings


def _check_wandb(children: Children) -> Iterator[Finding]:
    try:
        if children.start("ftlaunch.integrations.trackers:lacks_wandb_login").result("checking wandb", ACCESS_SECONDS):
            fix = "run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline; `ftlaunch resume` catches up"
            yield warning("access", "wandb has no login on this machine, so it will get nothing", fix)
    except Refusal as refusal:
        yield warning("access", redacted(str(refusal)), "run `wandb login`")


@contextmanager
def tracking(children: Children, run: RunFolder, names: Sequence[str]) -> Iterator[None]:
    done = children.scratch / "tracking-done"
    argument = {"run": str(run.path.absolute()), "done": str(done)}
    followers = {
        name: children.start(
            "ftlaunch.integrations.trackers:follow", argument | {"name": name}, log=run.logs / f"{name}.log"
        )
        for name in names
    }
    yield
    done.touch()
    for name, follower in followers.items():
        try:
            problem = follower.result("sending", FLUSH_SECONDS)
        except Refusal as refusal:
            problem = str(refusal)
        if problem:
            fix = f"when it is back, `{command_line('ftlaunch', 'resume', run.path)}` sends the rest"
            print_findings([warning("network", f"{name} did not get all of the run ({problem[:300]})", fix)])


def push(children: Children, run: RunFolder, config: Config) -> None:
    """Uploads a finished run's `model/`, unless that has been done."""
    sent = {(event["repo"], event["step"]) for event in of_kind(run.events(), "upload")}
    if not config.hub.repo or (config.hub.repo, run.finished_at()) in sent:
        return
    say_labelled("uploading", config.hub.repo)
    child = children.start("ftlaunch.integrations.hub:upload", {"run": str(run.path.absolute()), "hub": config.hub})
    try:
        outcome = child.result("uploading", UPLOAD_SECONDS)
    except Refusal as refusal:
        outcome = {"problem": str(refusal)}
    if "url" in outcome:
        run.log_event("upload", repo=config.hub.repo, step=run.finished_at(), url=outcome["url"])
        say_labelled("uploaded", outcome["url"])
    else:
        fix = f"the model is safe in {run.model}; `{command_line('ftlaunch', 'resume', run.path)}` tries again"
        print_findings([warning("network", f"the upload failed ({outcome['problem']})", fix)])
