"""What `submit --to kubernetes` prints and refuses. `test_kubernetes.py` gives it to a real control plane."""

import pytest
import yaml

from ftlaunch.cli import main
from ftlaunch.cluster.placement import detect_placement
from ftlaunch.config.compose import load_config
from tests.cluster.kubelet import expanded
from tests.driving import ftlaunch

NEEDED = ["kubernetes.image=example.invalid/ftlaunch", "kubernetes.volume=shared"]
ELSEWHERE = "data.path=s3://bucket/corpus"
SECRET = "not-a-real-secret"


@pytest.fixture
def submit(capsys, monkeypatch, tmp_path):
    """Returns the objects by their kinds, or the refusal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ftlaunch.common.secrets._given_secrets", set())

    def call(*words, file=(), expect=0):
        assert main(["submit", "--to=kubernetes", "--dry-run", *file, *NEEDED, *words]) == expect
        out, err = capsys.readouterr()
        assert SECRET not in out + err
        return " ".join(err.split()) if expect else {each["kind"]: each for each in yaml.safe_load_all(out)}

    return call


def pod_of(objects):
    return objects["Job"]["spec"]["template"]["spec"]


def arguments_of(objects, **variables):
    return [expanded(word, variables) for word in pod_of(objects)["containers"][0]["args"]]


def test_a_dry_run_checks_the_job_and_prints_only_manifests(job, tmp_path):
    done = ftlaunch("submit", "--to", "kubernetes", *job, *NEEDED, "kubernetes.nodes=3", "--dry-run", cwd=tmp_path)
    service, indexed = yaml.safe_load_all(done.stdout)
    assert "nothing is copied from this machine" in " ".join(done.stderr.split())
    assert list(tmp_path.iterdir()) == []
    pod = indexed["spec"]["template"]["spec"]
    assert (pod["terminationGracePeriodSeconds"], pod["subdomain"]) == (600, service["metadata"]["name"])
    variables = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
    place = detect_placement(variables | {"JOB_COMPLETION_INDEX": "2"})
    assert (place.index, place.nodes, place.is_in_job) == (2, 3, True)
    assert place.address == f"{indexed['metadata']['name']}-0.{pod['subdomain']}"


def test_the_same_command_names_the_same_run_on_any_number_of_pods(submit):
    first, wider, other = (submit(ELSEWHERE, word) for word in ("kubernetes.nodes=1", "kubernetes.nodes=4", "lora.r=2"))
    assert arguments_of(first)[-1] == arguments_of(wider)[-1] != arguments_of(other)[-1]
    assert arguments_of(first)[-1].startswith("run.dir=/workspace/runs/sft_lora-")
    assert first["Job"]["metadata"]["name"] == wider["Job"]["metadata"]["name"] != other["Job"]["metadata"]["name"]


def test_a_prompt_stays_text_even_if_it_looks_like_a_variable_or_a_secret(submit):
    word = "data.prompt=$(NNODES) $$5\n---\npassword=hunter22 {question}"
    assert word in arguments_of(submit(ELSEWHERE, word), NNODES="2")


def test_a_file_of_settings_travels_with_the_job(submit, tmp_path, monkeypatch):
    url = f"json://127.0.0.1/{SECRET}"
    monkeypatch.setenv("NOTIFY_URL", url)
    (tmp_path / "mine.yaml").write_text(
        "recipe: dpo\ndata: {system: '$(A) ${b}'}\nnotify: {to: ['URL']}".replace("URL", url)
    )
    words = [ELSEWHERE, "train.lr=1e-5"]
    objects = submit(*words, "kubernetes.env_from=keys", file=["mine.yaml"])
    (tmp_path / "job.yaml").write_text(objects["ConfigMap"]["data"]["job.yaml"])
    assert arguments_of(objects)[0] == "/etc/ftlaunch/job.yaml"
    assert load_config([], None, "job.yaml") == load_config(words, None, "mine.yaml")
    reference = pod_of(objects)["containers"][0]["env"][-1]["valueFrom"]["secretKeyRef"]
    assert reference == {"name": "keys", "key": "NOTIFY_URL"}


def test_a_secret_goes_only_by_reference(submit, monkeypatch):
    command = ["--", "bash", "-c", "cat <$HOME>x", "--api_key", SECRET]
    assert "give it here as a variable" in submit(*command, expect=2)
    monkeypatch.setenv("JUDGE_TOKEN", SECRET)
    assert "put JUDGE_TOKEN into a Secret" in submit(*command, expect=2)
    objects = submit("kubernetes.env_from=keys", *command)
    assert arguments_of(objects, JUDGE_TOKEN=SECRET, HOME="/root")[-6:] == command


def test_a_secret_in_a_config_file_is_refused_by_its_key(submit, tmp_path):
    (tmp_path / "job.yaml").write_text("notify:\n  to: ['json://me:hunter2hunter2@localhost/told']\n")
    said = submit(ELSEWHERE, file=["job.yaml"], expect=2)
    assert "notify.to=" in said and "hunter2" not in said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["kubernetes.image=null"], "need an image"),
        (["kubernetes.volume=null"], "needs a volume"),
        (["kubernetes.namespace=--server=x"], "not a name"),
        (["kubernetes.shared_memory=16"], "not a size"),
        (["kubernetes.mount=/data", "run.dir=/tmp/run"], "not a folder inside the volume"),
        (["run.dir=../run"], "not a folder inside the volume"),
        ([f"kubernetes.env.HF_TOKEN={SECRET}"], "is a secret"),
        (["kubernetes.pod.restartPolicy=OnFailure"], "set by ftlaunch"),
        (["slurm.nodes=2"], "add --to slurm"),
    ],
)
def test_settings_that_cannot_work_are_refused(submit, words, said):
    assert said in submit(ELSEWHERE, *words, expect=2)
