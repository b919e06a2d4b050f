"""A stand-in for the scheduler, the kubelet and the cluster's DNS, beside a real API server and Job controller.

Each pod's command runs on this machine, in process, mount and host-name namespaces of its own. It gets the variables,
volumes and names that the API's objects give it, and this environment's `ftlaunch` in place of the image's.
"""

import base64
import os
import re
import shlex
import signal
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import yaml

INHERITED = ("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "PYTHONPATH", "HOME")


def api_client():
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    cluster = config["clusters"][0]["cluster"]
    return httpx.Client(
        base_url=cluster["server"],
        headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
        verify=ssl.create_default_context(cafile=cluster["certificate-authority"]),
        trust_env=False,
        timeout=60,
    )


def expanded(text, variables):
    """As Kubernetes documents it: `$(NAME)` is a variable if there is one, and `$$` is `$`."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", text)


@dataclass
class Pod:
    name: str
    index: int
    sandbox: subprocess.Popen
    log: Path
    kill_at: float | None = None
    status: int | None = None

    def send(self, number):
        """Signals the container's main process, below `unshare` and the shell that stands for the pause container."""
        with suppress(psutil.Error, IndexError):
            psutil.Process(self.sandbox.pid).children()[0].children()[0].send_signal(number)


class Kubelet:
    def __init__(self, namespace, folder):
        self.api = api_client()
        self.root = f"/api/v1/namespaces/{namespace}"
        self.folder = folder
        self.pods = []
        self.problem = None
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self._thread.join()
        for pod in self.pods:
            pod.sandbox.kill()
            pod.sandbox.wait()

    def claim_folder(self, claim):
        (folder := self.folder / "claims" / claim).mkdir(parents=True, exist_ok=True)
        return folder

    def running(self, index):
        return next((pod for pod in self.pods if pod.index == index and pod.status is None), None)

    def evict(self, index):
        """Asks the real API, as `kubectl drain` does."""
        name = self.running(index).name
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.api.post(f"{self.root}/pods/{name}/eviction", json=eviction).raise_for_status()

    def statuses(self):
        """For each index, how its pods have ended."""
        indexes = sorted({pod.index for pod in self.pods})
        return [[pod.status for pod in self.pods if pod.index == index] for index in indexes]

    def logs(self):
        return "\n".join(f"--- {pod.name}: {pod.status}\n{pod.log.read_text()}" for pod in self.pods)

    def _get(self, path):
        return self.api.get(f"{self.root}/{path}").raise_for_status().json()

    def _serve(self):
        try:
            while not self._is_over.wait(0.1):
                for stored in self._get("pods")["items"]:
                    self._tend(stored)
        except Exception as problem:
            self.problem = problem

    def _tend(self, stored):
        metadata = stored["metadata"]
        pod = next((pod for pod in self.pods if pod.name == metadata["name"]), None)
        if not pod:
            if "deletionTimestamp" not in metadata:
                self._start(stored)
            return
        if pod.status is None and (status := pod.sandbox.poll()) is not None:
            status = 128 - status if status < 0 else status
            self._report(pod.name, "Failed" if status else "Succeeded", {"terminated": {"exitCode": status}})
            pod.status = status
        if "deletionTimestamp" not in metadata:
            return
        if pod.status is not None:
            self.api.delete(f"{self.root}/pods/{pod.name}", params={"gracePeriodSeconds": 0})
        elif not pod.kill_at:
            pod.kill_at = time.monotonic() + metadata["deletionGracePeriodSeconds"]
            pod.send(signal.SIGTERM)
        elif time.monotonic() > pod.kill_at:
            pod.sandbox.kill()

    def _report(self, name, phase, state):
        container = {"name": "ftlaunch", "state": state, "image": "none", "imageID": "", "ready": phase == "Running"}
        self.api.patch(
            f"{self.root}/pods/{name}/status",
            json={"status": {"phase": phase, "containerStatuses": [container]}},
            headers={"Content-Type": "application/merge-patch+json"},
        ).raise_for_status()

    def _start(self, stored):
        name = stored["metadata"]["name"]
        spec = stored["spec"]
        (container,) = spec["containers"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "stand-in"}}
        self.api.post(f"{self.root}/pods/{name}/binding", json=binding).raise_for_status()
        own = self.folder / "pods" / name
        for part in ("etc", "work"):
            (own / part).mkdir(parents=True)
        (own / "etc" / "hosts").write_text(self._hosts(stored))
        variables = self._variables(stored, container)
        words = [expanded(word, variables) for word in container["command"] + container["args"]]
        commands = [
            ["hostname", spec["hostname"]],
            ["mount", "-t", "overlay", "etc", "-o", f"lowerdir=/etc,upperdir={own}/etc,workdir={own}/work", "/etc"],
            *self._mounts(spec, container, own),
            ["cd", container["workingDir"]],
        ]
        script = " && ".join([*map(shlex.join, commands), '"$@"']) + "; exit $?"
        isolated = ["unshare", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
        image = {key: os.environ[key] for key in INHERITED if key in os.environ}
        image["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        with (own / "log").open("w") as log:
            sandbox = subprocess.Popen(
                [*isolated, "bash", "-c", script, "pause", *words], env=image | variables, stdout=log, stderr=log
            )
        self.pods.append(Pod(name, int(variables["JOB_COMPLETION_INDEX"]), sandbox, own / "log"))
        self._report(name, "Running", {"running": {}})

    def _hosts(self, stored):
        """Pods have names in DNS only through a headless Service that selects them and is named as their subdomain."""
        spec = stored["spec"]
        lines = ["127.0.0.1 localhost", f"127.0.0.1 {spec['hostname']}"]
        service = self._get(f"services/{spec['subdomain']}")["spec"]
        if service["clusterIP"] == "None" and service["selector"].items() <= stored["metadata"]["labels"].items():
            lines.append(f"127.0.0.1 {spec['hostname'].rpartition('-')[0]}-0.{spec['subdomain']}")
        return "\n".join(lines) + "\n"

    def _variables(self, stored, container):
        def secret(name):
            return {
                key: base64.b64decode(value).decode() for key, value in self._get(f"secrets/{name}")["data"].items()
            }

        variables = {}
        for source in container.get("envFrom", []):
            variables |= secret(source["secretRef"]["name"])
        for each in container["env"]:
            source = each.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                value = secret(reference["name"])[reference["key"]]
            elif source:
                kind, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", source["fieldRef"]["fieldPath"]).groups()
                value = stored["metadata"][kind][key]
            else:
                value = expanded(each.get("value", ""), variables)
            variables[each["name"]] = value
        return variables

    def _mounts(self, spec, container, own):
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            target = mount["mountPath"]
            if "emptyDir" in volume:
                yield ["mount", "-t", "tmpfs", "memory", target]
            elif "configMap" in volume:
                (folder := own / Path(target).relative_to("/")).mkdir()  # It lies in the overlay of /etc.
                for key, text in self._get(f"configmaps/{volume['configMap']['name']}")["data"].items():
                    (folder / key).write_text(text)
            else:
                yield ["mount", "--bind", str(self.claim_folder(volume["persistentVolumeClaim"]["claimName"])), target]
