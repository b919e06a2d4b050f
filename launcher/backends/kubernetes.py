"""Submits to Kubernetes. The pods see their volume and their image, and nothing of this machine."""

import posixpath
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from ftlaunch.backends.backend import Backend, Job
from ftlaunch.backends.kubectl import Kubectl
from ftlaunch.backends.manifests import CONFIG_FILE, OWN_POD_FIELDS, OWN_VARIABLES, Manifests
from ftlaunch.backends.pod_words import PodWords
from ftlaunch.common.files import digest_of
from ftlaunch.common.secret_names import is_secret
from ftlaunch.common.secrets import anonymous_words, concealed
from ftlaunch.config.compose import config_to_yaml
from ftlaunch.config.keys import flatten
from ftlaunch.config.paths import is_local
from ftlaunch.config.schema import Config, KubernetesConfig, SlurmConfig
from ftlaunch.config.storing import comparable, without_secrets
from ftlaunch.data.readers.sources import is_hub_id
from ftlaunch.findings import Finding, error, refuse, warning

DEFAULT_MOUNT = "/workspace"
LEAST_GRACE_SECONDS = 600
UNKNOWN_SAVE_SECONDS = 1800
ENDING_SECONDS = 300
"""Time for the step under way and a mirror's last round. A pod that is done sooner leaves sooner."""
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_QUANTITY = re.compile(r"\d+(\.\d+)?([KMGT]i|[kMGT])")


class Kubernetes(Backend):
    @property
    def nodes(self) -> int:
        return self.config.kubernetes.nodes

    @property
    def gpus_per_node(self) -> int:
        return self.config.kubernetes.gpus

    @property
    def has_own_environment(self) -> bool:
        return True

    @classmethod
    def require_client(cls) -> None:
        if not shutil.which("kubectl"):
            raise refuse("kubernetes", "there is no kubectl on this machine", "install it, or add --dry-run")

    @cached_property
    def _mount(self) -> PurePosixPath:
        run = _normal(self.config.run.dir or "")
        top = PurePosixPath(*run.parts[:2]) if run.is_absolute() else DEFAULT_MOUNT
        return _normal(self.config.kubernetes.mount or top)

    @cached_property
    def _working_directory(self) -> PurePosixPath:
        """This folder, if the user says that it is on the volume, as in a notebook's pod; or else the volume's top."""
        here = PurePosixPath(Path.cwd().as_posix())
        return here if self.config.kubernetes.mount and here.is_relative_to(self._mount) else self._mount

    @cached_property
    def own_run_folder(self) -> PurePosixPath:
        """Without `run.dir` it is named after the settings, so that the same command finds its run again."""
        digest = digest_of([asdict(comparable(self._config_for_pods)), anonymous_words(self.command)])
        default = f"runs/{'command' if self.command else self.config.recipe}-{digest[:8]}"
        return _normal(self._working_directory / (self.config.run.dir or default))

    @cached_property
    def _name(self) -> str:
        """Names the Job after its run, in what is left of a DNS label beside a pod's index and random ending."""
        folder = self.own_run_folder
        words = re.findall(r"[a-z0-9]+", " ".join(re.findall(r"[a-z0-9]+", folder.name.lower()))[:28])
        digest = digest_of([self.config.kubernetes.volume, str(folder.relative_to(self._mount))])
        return "-".join(["ftlaunch", *words, digest[:8]])

    @property
    def _config_for_pods(self) -> Config:
        return replace(
            self.config,
            hardware=replace(self.config.hardware, profile=None),
            slurm=SlurmConfig(),
            kubernetes=KubernetesConfig(),
        )

    def check(self) -> list[Finding]:
        return [*self._check_names(), *self._check_additions(), *self._check_paths()]

    def _check_names(self) -> Iterator[Finding]:
        settings = self.config.kubernetes
        if not settings.image or re.search(r"\s", settings.image):
            fix = "set kubernetes.image to one that has ftlaunch; the project's Dockerfile builds one"
            yield error("config", "the pods need an image", fix)
        if not settings.volume:
            fix = "set kubernetes.volume to a PersistentVolumeClaim"
            yield error("config", "the run folder needs a volume that outlives the pods", fix)
        for key in ("volume", "namespace", "env_from"):
            if (name := getattr(settings, key)) and not _NAME.fullmatch(name):
                message = f"kubernetes.{key}={name} is not a name that Kubernetes allows"
                yield error("config", message, "such a name has lower-case letters, digits and hyphens")
        if not _QUANTITY.fullmatch(settings.shared_memory):
            message = f"kubernetes.shared_memory={settings.shared_memory} is not a size"
            yield error("config", message, "write 16Gi, for example")

    def _check_additions(self) -> Iterator[Finding]:
        settings = self.config.kubernetes
        taken = [f"pod.{key}" for key in OWN_POD_FIELDS if key in settings.pod]
        taken += [f"env.{name}" for name in OWN_VARIABLES if name in settings.env]
        for key in taken:
            yield error("config", f"kubernetes.{key} is set by ftlaunch", "leave it out, or edit what --dry-run prints")
        if not isinstance(settings.pod.get("nodeSelector", {}), dict):
            yield error("config", "kubernetes.pod.nodeSelector is not a mapping", "write ...nodeSelector.LABEL=VALUE")
        for name, value in settings.env.items():
            if is_secret(name, str(value)) or concealed(str(value)) != str(value):
                fix = "put it into a Secret, and name that with kubernetes.env_from"
                yield error("config", f"kubernetes.env.{name} is a secret, which the manifest would show", fix)

    def _check_paths(self) -> Iterator[Finding]:
        mount = self._mount
        run = self.own_run_folder
        if not mount.is_absolute() or not mount.name:
            yield error("config", f"the volume cannot be mounted at {mount}", "set kubernetes.mount=/workspace")
        elif mount not in run.parents or str(self.config.run.dir).startswith("~"):
            message = f"run.dir={self.config.run.dir} is not a folder inside the volume, which is mounted at {mount}"
            yield error("config", message, f"write run.dir={mount}/runs/NAME, or correct kubernetes.mount")
        for path in self._inputs():
            there = _normal(self._working_directory / path)
            is_on_volume = there.is_relative_to(mount) and there == _normal(Path(path).absolute().as_posix())
            if is_local(path) and not (is_on_volume and self.config.kubernetes.mount):
                message = f"nothing is copied from this machine, so the pods look for {path} at {there}"
                yield warning("kubernetes", message, f"put it there, in the image or on the volume at {mount}")

    def _inputs(self) -> list[str]:
        """Returns what the settings name that may be a path: models, data and the user's code."""
        config = self.config
        sources = [config.data, *config.data.sources, *config.data.eval_sources]
        named = [config.model.name, config.tokenizer.name, config.distill.teacher, config.data.eval_path]
        named += [path for source in sources for path in (source.path, source.image_dir)]
        if re.fullmatch(r"[^{]+\.\w+", config.tokenizer.chat_template or ""):
            named.append(config.tokenizer.chat_template)
        named += [reward for reward in config.grpo.rewards if "/" in reward and ":" not in reward]
        code = [config.trainer, config.grpo.environment, *config.grpo.rewards, *config.grpo.tools]
        code += [source.transform for source in sources]
        named += [reference.rpartition(":")[0] for reference in code if reference and ".py:" in reference]
        return list(dict.fromkeys(filter(None, named)))

    def unseen_inputs(self) -> list[str]:
        """A corpus in an object store is among them, since it would be fetched here for nothing."""

        def is_here(path: str) -> bool:
            is_on_hub = is_hub_id(path) and not path.endswith((".py", ".jinja"))
            return is_local(path) or is_on_hub

        return [path for path in self._inputs() if not is_here(path)]

    def _grace_seconds(self, save_seconds: float | None) -> int:
        """Enough for a save that is under way, and for the last one."""
        if (given := self.config.kubernetes.grace_seconds) != "auto":
            return given
        save = UNKNOWN_SAVE_SECONDS if save_seconds is None else save_seconds
        return max(LEAST_GRACE_SECONDS, int(ENDING_SECONDS + 2 * save))

    def check_stopping(self, save_seconds: float) -> list[Finding]:
        if (grace := self._grace_seconds(save_seconds)) >= save_seconds:
            return []
        message = f"a checkpoint may take {save_seconds:.0f} s, and an evicted pod is killed after {grace} s"
        return [warning("kubernetes", message, "leave kubernetes.grace_seconds at auto")]

    def render(self, job: Job) -> str:
        words = PodWords()
        config_text = None
        if job.config_flags:
            stored = without_secrets(self._config_for_pods)
            config_text = config_to_yaml(stored)
            given = flatten(asdict(self._config_for_pods))
            for key, value in flatten(asdict(stored)).items():
                words.note_secrets(f"{key}={given[key]}", f"{key}={value}")
            job = replace(job, settings=[str(CONFIG_FILE)], config_flags=[])
        words.add(job.words)
        if words.secret_names and not self.config.kubernetes.env_from:
            names = ", ".join(words.secret_names)
            fix = f"put {names} into a Secret, and name that with kubernetes.env_from"
            raise refuse("kubernetes", f"the job needs the value of {names}, which is kept out of the manifest", fix)
        return Manifests(
            settings=self.config.kubernetes,
            name=self._name,
            mount=self._mount,
            working_directory=self._working_directory,
            words=words,
            config_text=config_text,
            grace_seconds=self._grace_seconds(job.save_seconds),
        ).text()

    def submit(self, text: str, file: Path | None) -> str:
        kubectl = Kubectl(self.config.kubernetes)
        kubectl.submit(self._name, text)
        first_pod = f"app.kubernetes.io/instance={self._name},batch.kubernetes.io/job-completion-index=0"
        return f"the Job {self._name}; `{kubectl.shown('logs', '--follow', '--tail=-1', '-l', first_pod)}` shows it"


def _normal(path: str | PurePosixPath) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath(path))
