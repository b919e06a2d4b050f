"""The Indexed Job, the headless Service and the ConfigMap that `ftlaunch submit --to kubernetes` writes."""

import re
import sys
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import yaml

from ftlaunch.backends.pod_words import PodWords, escaped
from ftlaunch.cluster.foreign_launchers import TORCH_PORT
from ftlaunch.config.keys import flatten, spelled
from ftlaunch.config.schema import KubernetesConfig
from ftlaunch.findings import Exit

Manifest = dict[str, Any]
CONTAINER = "ftlaunch"
CONFIG_FILE = PurePosixPath("/etc/ftlaunch/job.yaml")
GPU = "nvidia.com/gpu"
CPUS_PER_GPU = 4
OWN_VARIABLES = ("NNODES", "MASTER_ADDR", "JOB_COMPLETION_INDEX")
OWN_POD_FIELDS = ("containers", "restartPolicy", "subdomain", "hostname", "terminationGracePeriodSeconds")
"""The run depends on both of these, so the user's settings may not replace them."""


@dataclass(frozen=True, kw_only=True)
class Manifests:
    settings: KubernetesConfig
    name: str
    mount: PurePosixPath
    working_directory: PurePosixPath
    words: PodWords
    config_text: str | None
    """The settings, where they came from files that the pods do not have."""
    grace_seconds: int

    def text(self) -> str:
        documents = [self._service(), *([self._config_map()] if self.config_text else []), self._job()]
        return str(yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=sys.maxsize, explicit_start=True))

    def _labels(self) -> dict[str, str]:
        more = {key: spelled(value) for key, value in flatten(self.settings.labels).items()}
        return more | {"app.kubernetes.io/name": "ftlaunch", "app.kubernetes.io/instance": self.name}

    def _object(self, version: str, kind: str, **fields: Any) -> Manifest:
        namespace = {"namespace": self.settings.namespace} if self.settings.namespace else {}
        metadata = {"name": self.name, **namespace, "labels": self._labels()}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    def _service(self) -> Manifest:
        """Gives each pod a name in DNS, which it keeps when it is replaced."""
        spec = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {"app.kubernetes.io/instance": self.name},
        }
        return self._object("v1", "Service", spec=spec)

    def _config_map(self) -> Manifest:
        return self._object("v1", "ConfigMap", data={CONFIG_FILE.name: self.config_text})

    def _job(self) -> Manifest:
        def on_exit(action: str, *statuses: Exit) -> Manifest:
            codes = {"containerName": CONTAINER, "operator": "In", "values": sorted(map(int, statuses))}
            return {"action": action, "onExitCodes": codes}

        # The first rule that matches decides. Any other end counts against `backoffLimit`.
        rules = [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            on_exit("Ignore", Exit.STOPPED),
            on_exit("FailJob", Exit.FAILED, Exit.REFUSED),
        ]
        spec = {
            "completionMode": "Indexed",
            "completions": self.settings.nodes,
            "parallelism": self.settings.nodes,
            "backoffLimit": self.settings.max_failures,
            "podReplacementPolicy": "Failed",  # A new pod waits until the old one has saved, and let go of the run.
            "podFailurePolicy": {"rules": rules},
            "template": {"metadata": {"labels": self._labels()}, "spec": self._pod()},
        }
        return self._object("batch/v1", "Job", spec=spec)

    def _pod(self) -> Manifest:
        settings = self.settings
        volumes: list[Manifest] = [
            {"name": "run", "persistentVolumeClaim": {"claimName": settings.volume}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": settings.shared_memory}},
        ]
        if self.config_text:
            volumes.append({"name": "config", "configMap": {"name": self.name}})
        pod: Manifest = {
            "restartPolicy": "Never",
            "subdomain": self.name,
            "terminationGracePeriodSeconds": self.grace_seconds,
            "shareProcessNamespace": True,  # As process 1, ftlaunch would have to reap orphans, and miss some signals.
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            "containers": [self._container()],
            "volumes": volumes,
        }
        if settings.gpus:
            pod["tolerations"] = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
        for key, value in settings.pod.items():
            pod[key] = pod[key] + value if isinstance(pod.get(key), list) and isinstance(value, list) else value
        if "nodeSelector" in pod:  # On the command line, the dots in a label's name make nested keys.
            pod["nodeSelector"] = {key: spelled(value) for key, value in flatten(pod["nodeSelector"]).items()}
        return pod

    def _container(self) -> Manifest:
        mounts: list[Manifest] = [
            {"name": "run", "mountPath": str(self.mount)},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ]
        if self.config_text:
            mounts.append({"name": "config", "mountPath": str(CONFIG_FILE.parent), "readOnly": True})
        secrets = {"envFrom": [{"secretRef": {"name": self.settings.env_from}}]} if self.settings.env_from else {}
        return {
            "name": CONTAINER,
            "image": self.settings.image,
            "command": ["ftlaunch"],
            "args": self.words.arguments,
            "workingDir": str(self.working_directory),
            "env": self._variables(),
            **secrets,
            "resources": self._resources(),
            "volumeMounts": mounts,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }

    def _variables(self) -> list[Manifest]:
        plain = {
            "NNODES": self.settings.nodes,
            "MASTER_ADDR": f"{self.name}-0.{self.name}",
            "MASTER_PORT": TORCH_PORT,
            # On the volume, a replaced pod finds the weights, and the data as far as it was prepared.
            "FTLAUNCH_CACHE": self.mount / ".cache" / "ftlaunch",
            "HF_HOME": self.mount / ".cache" / "huggingface",
            **self.settings.env,
        }
        variables: list[Manifest] = [{"name": name, "value": escaped(spelled(value))} for name, value in plain.items()]
        for name in self.words.secret_names:  # Named one by one, so that no pod starts without one.
            reference = {"name": self.settings.env_from, "key": name}
            variables.append({"name": name, "valueFrom": {"secretKeyRef": reference}})
        return variables

    def _resources(self) -> Manifest:
        gpus = self.settings.gpus
        wanted = ({"cpu": CPUS_PER_GPU * gpus, GPU: gpus} if gpus else {}) | flatten(self.settings.resources)
        requests = {name: str(amount) for name, amount in wanted.items()}
        return {"requests": requests, "limits": {name: amount for name, amount in requests.items() if name != "cpu"}}


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words. Kubernetes reads more than PyYAML does as a number or a truth value: `1e3`, `y`."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = None if re.fullmatch(r"[A-Za-z/][\w./=-]+", text, re.ASCII) else "|" if text.endswith("\n") else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)
