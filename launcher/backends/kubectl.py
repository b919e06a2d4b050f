"""Hands manifests to a cluster through kubectl, which knows the user's contexts and credentials."""

import json
import subprocess
from typing import Any

from ftlaunch.common.terminal import command_line, one_line
from ftlaunch.config.schema import KubernetesConfig
from ftlaunch.findings import Refusal, refuse

SECONDS = 120


class Kubectl:
    def __init__(self, settings: KubernetesConfig) -> None:
        self._settings = settings
        self._words = ["kubectl", *([f"--namespace={settings.namespace}"] if settings.namespace else [])]

    def shown(self, *words: str) -> str:
        """Returns a command for the user to type."""
        return command_line(*self._words, *words)

    def submit(self, name: str, manifests: str) -> None:
        """Creates the Job and what goes with it, in place of one of that name that has ended."""
        self._check_volume()
        if self._settings.env_from:
            self._require("secret", self._settings.env_from, "kubernetes.env_from", "name")
        earlier = self._run("get", "job", name, "--ignore-not-found", "--output=json")
        if earlier and not _has_ended(json.loads(earlier)):
            fix = f"wait for it, or stop it with `{self.shown('delete', 'job', name)}`"
            raise refuse("run_in_use", f"the Job {name} is already at work on this run", fix)
        self._run("delete", "--ignore-not-found", "--filename=-", text=manifests)
        # Tried first, so that a Job which is turned down leaves no Service behind.
        self._run("create", "--dry-run=server", "--filename=-", text=manifests)
        # `apply --server-side` would read the text as YAML a second time, which changes some characters.
        self._run("create", "--filename=-", text=manifests)

    def _check_volume(self) -> None:
        """Without a claim that they can all mount, pods would wait for ever."""
        volume = str(self._settings.volume)
        claim = self._require("persistentvolumeclaim", volume, "kubernetes.volume", "json")
        modes = json.loads(claim)["spec"]["accessModes"] if claim else ["ReadWriteMany"]
        if self._settings.nodes > 1 and "ReadWriteMany" not in modes:
            message = f"the claim {volume} is {' and '.join(modes)}, so several nodes cannot share it"
            raise refuse("kubernetes", message, "name a claim that is ReadWriteMany, or set kubernetes.nodes=1")

    def _require(self, kind: str, name: str, key: str, output: str) -> str | None:
        """Returns an object that must exist; None if the user may start jobs, but not look at such objects."""
        try:
            found = self._run("get", kind, name, "--ignore-not-found", f"--output={output}")
        except Refusal as refusal:
            if "(Forbidden)" in str(refusal):
                return None
            raise
        if not found:
            fix = f"create it, or correct {key} or kubernetes.namespace; `{self.shown('get', kind)}` lists them"
            raise refuse("kubernetes", f"there is no {kind} named {name}", fix)
        return found

    def _run(self, *words: str, text: str = "") -> str:
        fix = "correct the kubernetes.* settings; `kubectl cluster-info` shows which cluster is asked"
        try:
            done = subprocess.run(
                [*self._words, *words], input=text, capture_output=True, encoding="utf-8", timeout=SECONDS
            )
        except subprocess.TimeoutExpired:
            raise refuse("kubernetes", f"kubectl {words[0]} did not end within {SECONDS} s", fix) from None
        if done.returncode:
            said = [line for line in done.stderr.splitlines() if "Unhandled Error" not in line]
            raise refuse("kubernetes", f"kubectl says: {one_line(' '.join(said), 1000)}", fix)
        return done.stdout.strip()


def _has_ended(job: dict[str, Any]) -> bool:
    conditions = job.get("status", {}).get("conditions", [])
    return any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions)
