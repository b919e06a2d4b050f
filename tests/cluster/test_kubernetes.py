"""Against a real kube-apiserver and Job controller, with a stand-in for the kubelet: `make test-kubernetes`."""

import json
import os
import shutil
import subprocess
import sys
import time
from itertools import count

import pytest
import yaml

from tests.cluster.kubelet import Kubelet
from tests.driving import PACED, ROOT, assert_same_weights, events, failures, ftlaunch, train, wait_for

pytestmark = [
    pytest.mark.kubernetes,
    pytest.mark.skipif(
        "INSIDE_TEST_KUBERNETES" not in os.environ, reason="needs the control plane that `make test-kubernetes` starts"
    ),
]
NUMBERS = count()
ODD_TEXTS = [
    *("$(NNODES) $$ $$(HOME) $HOME a$", "'\"`touch hit`; \\n", "a\n---\nkind: Secret\n", " #: {[*&!|>%@ \t"),
    *(
        "y",
        "no",
        "null",
        "~",
        "1e3",
        "0o7",
        "0x1F",
        "1_000",
        "2027-01-01",
        ".inf",
        "",
        "é 日本 \N{ROCKET} \x85\u2028\x1b",
    ),
]


class Cluster:
    """A namespace of its own, with a claim."""

    def __init__(self, folder):
        self.namespace = f"team-{next(NUMBERS)}"
        self.kubelet = Kubelet(self.namespace, folder)
        self.volume = self.kubelet.claim_folder("shared.1")
        self.kubectl("create", "namespace", self.namespace)
        self.add_claim("shared.1", "ReadWriteMany")

    def kubectl(self, *words, **options):
        command = ["kubectl", f"--namespace={self.namespace}", *words]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout

    def add_claim(self, name, mode):
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "--filename=-", input=json.dumps(claim))

    def objects(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def submit(self, *words, file=None, **options):
        own = ["image=example.invalid/ftlaunch:1", "volume=shared.1", "mount=/mnt", "gpus=0"]
        settings = [f"kubernetes.{each}" for each in [*own, f"namespace={self.namespace}"]]
        return ftlaunch("submit", "--to=kubernetes", *([file] if file else []), *settings, *words, **options)

    def wait_until(self, condition):
        def holds():
            assert not self.kubelet.problem, self.kubelet.problem
            time.sleep(0.05)
            return condition()

        try:
            return wait_for(holds)
        except AssertionError:
            print(self.kubelet.logs())
            raise

    def wait_for_step(self, run, step):
        self.wait_until(lambda: any(event["step"] >= step for event in events(run, "step")))

    def ending(self):
        """Waits for the Job's end. Returns its reason, and how many pods have counted as failed."""

        def ended():
            (job,) = self.kubelet.api.get(f"/apis/batch/v1/namespaces/{self.namespace}/jobs").json()["items"]
            status = job["status"]
            ends = [each for each in status.get("conditions", []) if each["type"] in ("Complete", "Failed")]
            return ends and (ends[0]["reason"], status.get("failed", 0))

        found = self.wait_until(ended)
        print(self.kubelet.logs())
        return found


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    with cluster.kubelet:
        yield cluster


@pytest.fixture(scope="module")
def long_job(job):
    return [*job, "train.max_steps=24", "checkpoint.every_steps=4", "recovery.node_wait_seconds=40"]


@pytest.fixture(scope="module")
def calm(long_job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("calm") / "run", *long_job, "hardware.processes=2")


@pytest.mark.parametrize("index", [0, 1])
def test_a_run_on_two_pods_survives_an_eviction(cluster, calm, long_job, index):
    cluster.submit(*long_job, PACED, "kubernetes.nodes=2")
    run = cluster.wait_until(lambda: next(cluster.volume.glob("runs/*"), None))
    cluster.wait_for_step(run, 5)
    cluster.kubelet.evict(index)
    assert cluster.ending() == ("CompletionsReached", 0)
    assert cluster.kubelet.statuses() == [[75, 0], [75, 0]]
    assert [event["step"] for event in events(run, "step")] == list(range(1, 25))
    assert list(cluster.volume.glob("runs/*")) == [run]
    assert_same_weights(run, calm)


def test_a_run_on_two_pods_survives_the_loss_of_a_node(cluster, calm, long_job):
    cluster.submit(*long_job, PACED, "kubernetes.nodes=2", "run.dir=run")
    cluster.wait_for_step(run := cluster.volume / "run", 6)
    cluster.kubelet.running(0).sandbox.kill()
    assert cluster.ending() == ("CompletionsReached", 2)
    assert cluster.kubelet.statuses() == [[137, 0], [69, 0]]
    assert events(run, "attempt")[-1]["from_step"] >= 4
    assert_same_weights(run, calm)


def test_an_eviction_during_the_checks_is_survived(cluster, calm, long_job):
    cluster.submit(*long_job, "kubernetes.nodes=2", "run.dir=run")
    cluster.wait_until(lambda: (pod := cluster.kubelet.running(0)) and "checking" in pod.log.read_text())
    cluster.kubelet.evict(0)
    assert cluster.ending() == ("CompletionsReached", 1)
    assert cluster.kubelet.statuses() == [[75, 0], [69, 0]]
    assert_same_weights(cluster.volume / "run", calm)


def test_a_refusal_is_not_retried_and_the_same_command_then_runs(cluster, job, rows, on_cpu, tmp_path):
    (tmp_path / "mine.yaml").write_text("train: {lr: 3e-3}\ndata: {path: rows.jsonl}\nrun: {dir: run}")
    words = [word for word in job if not word.startswith(("data.path", "train.lr"))]
    done = cluster.submit(*words, "kubernetes.nodes=2", file=tmp_path / "mine.yaml")
    assert "checked when the job starts" in done.stderr
    assert cluster.ending()[0] == "PodFailurePolicy"
    assert [len(statuses) for statuses in cluster.kubelet.statuses()] == [1, 1]
    assert cluster.kubelet.statuses()[0] == [2] and "rows.jsonl does not exist" in cluster.kubelet.logs()

    shutil.copy(rows, cluster.volume)
    cluster.submit(*words, file=tmp_path / "mine.yaml")
    assert "already at work" in cluster.submit(*words, file=tmp_path / "mine.yaml", expect=2).stderr
    assert cluster.ending() == ("CompletionsReached", 0)
    assert_same_weights(cluster.volume / "run", on_cpu)


def test_a_failure_that_would_recur_is_not_retried(cluster, job):
    cluster.submit(*job, "run.dir=run", "recovery.drill=disk_full@2")
    assert cluster.ending() == ("PodFailurePolicy", 1)
    assert cluster.kubelet.statuses() == [[1]]
    assert failures(cluster.volume / "run") == [("disk_full", "stop")]


def test_a_script_on_two_pods_survives_an_eviction(cluster, tiny, tmp_path):
    script = [ROOT / "tests" / "scripts" / "train.py", tiny()]
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    subprocess.run([*torchrun, "--master-addr=127.0.0.1", "--nproc-per-node=2", *script, tmp_path / "calm"], check=True)
    words = ["kubernetes.nodes=2", "kubernetes.env.PACE=0.5", "run.dir=run", "checkpoint.every_steps=2"]
    cluster.submit(*words, "--", *torchrun, *script, "out")
    cluster.wait_for_step(cluster.volume / "run", 3)
    cluster.kubelet.evict(1)
    assert cluster.ending() == ("CompletionsReached", 0)
    assert cluster.kubelet.statuses() == [[75, 0], [75, 0]]
    assert events(cluster.volume / "run", "attempt")[-1]["from_step"] >= 3
    assert_same_weights(cluster.volume / "out", tmp_path / "calm")


def test_users_text_reaches_the_pod_as_it_was_and_a_secret_by_reference(cluster):
    secret = "not-a-real-$(secret)"
    cluster.kubectl("create", "secret", "generic", "keys", f"--from-literal=JUDGE_TOKEN={secret}")
    record = "import json, os, sys; json.dump([sys.argv[1:], os.environ['ODD']], open('seen.json', 'w'))"
    folder = "9 It's $(NNODES), É: " + "long " * 30
    words = [f"run.dir={folder}.", "kubernetes.env_from=keys", "kubernetes.env.ODD='$(NNODES) $$'"]
    arguments = [*ODD_TEXTS, f"--api_key={secret}"]
    cluster.submit(*words, "--", "python", "-c", record, *arguments, variables={"JUDGE_TOKEN": secret})
    assert cluster.ending() == ("CompletionsReached", 0)
    assert json.loads((cluster.volume / "seen.json").read_text()) == [arguments, "$(NNODES) $$"]
    assert events(cluster.volume / f"{folder}.", "end")
    assert "not-a-real" not in json.dumps(cluster.objects("jobs,pods,services,configmaps"))


def test_the_server_accepts_a_large_job_with_all_additions(tmp_path, job):
    cluster = Cluster(tmp_path)
    prompt = "{prompt} " + " ".join(ODD_TEXTS)
    (tmp_path / "odd.yaml").write_text(yaml.safe_dump({"data": {"prompt": prompt}}))
    words = [*job, "data.path=s3://bucket/corpus", "run.dir=" + "x" * 200, "--dry-run"]
    more = [
        "nodes=16",
        "gpus=8",
        "resources.memory=1Ti",
        "resources.rdma/hca=1",
        "labels.kueue.x-k8s.io/queue-name=1",
    ]
    more += ["pod.nodeSelector.nvidia.com/gpu.count=8", "pod.tolerations=[{key:spot,operator:Exists}]"]
    manifests = cluster.submit(*words, *(f"kubernetes.{each}" for each in more), file=tmp_path / "odd.yaml").stdout
    tried = ["create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=name", "--filename=-"]
    kinds = [line.partition("/")[0] for line in cluster.kubectl(*tried, input=manifests).splitlines()]
    assert kinds == ["service", "configmap", "job.batch"]
    cluster.kubectl("create", "--filename=-", input=manifests)
    (stored,) = cluster.objects("configmaps")
    assert yaml.safe_load(stored["data"]["job.yaml"])["data"]["prompt"] == prompt
    cluster.kubectl("delete", "jobs", "--all")


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("volume=other", "no persistentvolumeclaim named other"),
        ("volume=local", "several nodes cannot share it"),
        ("env_from=keys", "no secret named keys"),
        ("pod.nodeSelectr.a=b", "nodeSelectr"),
        ("resources.memory=lots", "quantities must match"),
    ],
)
def test_what_could_not_start_is_refused_and_leaves_nothing(tmp_path, word, said):
    cluster = Cluster(tmp_path)
    cluster.add_claim("local", "ReadWriteOnce")
    done = cluster.submit("kubernetes.nodes=2", f"kubernetes.{word}", "--", "true", expect=2)
    assert said in " ".join(done.stderr.split())
    assert cluster.objects("jobs,services") == []
