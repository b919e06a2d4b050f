"""`generate`, `predict`, `eval`, `compare` and `serve` with a model in place of a run, and lm-eval's tasks."""

import csv
import json
import shutil
import signal

import pandas as pd
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftlaunch import Run
from ftlaunch.common.system import free_port
from tests.driving import finish, ftlaunch, ftlaunch_json, is_listening, started, train, wait_for

WORDING = ["data.prompt=Sort this: {text}", "data.response=kind", "data.system=Be brief."]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    file = tmp_path_factory.mktemp("table") / "rows.csv"
    file.write_text("text,kind\n" + "".join(f"number {n} it is,{'odd' if n % 2 else 'even'}\n" for n in range(40)))
    return file


@pytest.fixture(scope="module")
def run(job, table, tmp_path_factory):
    return train(tmp_path_factory.mktemp("sorting") / "run", *job, f"data.path={table}", *WORDING)


@pytest.fixture(scope="module")
def export(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "merged"
    ftlaunch("export", run, folder)
    return folder


@pytest.fixture(scope="module")
def scores(run):
    return ftlaunch_json("eval", run)


def plain_answer(folder, ids):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    return AutoTokenizer.from_pretrained(folder).decode(tokens).strip()


def answer(model, *words):
    return ftlaunch_json("generate", model, "number 7", "--max-new-tokens=6", *words)["tuned"].strip()


def test_a_model_answers_as_in_plain_transformers(tiny):
    messages = [{"role": "user", "content": "number 7"}]
    ids = AutoTokenizer.from_pretrained(tiny()).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert answer(tiny()) == plain_answer(tiny(), ids)


@pytest.mark.release
def test_a_model_without_a_chat_template_continues_the_text(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    assert answer(folder) == plain_answer(folder, AutoTokenizer.from_pretrained(folder)("number 7")["input_ids"])


def test_an_export_predicts_as_its_run_does(run, export, table, tmp_path):
    def predicted(model, name):
        ftlaunch("predict", model, table, "-o", tmp_path / name)
        rows = list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        return [row["prediction"] for row in rows], [float(row["confidence"]) for row in rows]

    labels, confidences = predicted(run, "run.csv")
    assert predicted(export, "export.csv") == (labels, pytest.approx(confidences, abs=2e-4))


@pytest.mark.release
def test_an_export_and_a_moved_adapter_keep_the_wording_of_their_prompts(run, export, table, scores, tmp_path):
    adapter = shutil.copytree(run / "model", tmp_path / "adapter")
    on_table = ftlaunch_json("eval", run, f"data.eval_path={table}")
    for model in (export, adapter):
        assert answer(model) == answer(run)
        found = ftlaunch_json("eval", model, f"data.eval_path={table}")
        assert found["tuned"] == pytest.approx(on_table["tuned"], abs=1e-4)
        assert found["seen"] == on_table["seen"] == 36


def test_a_baseline_has_the_scores_of_a_runs_original(tiny, table, scores):
    found = ftlaunch_json("eval", tiny(), "data.path=rows.csv", "data.eval_size=4", *WORDING, cwd=table.parent)
    assert found["tuned"] == pytest.approx(scores["original"], abs=1e-5)
    assert found["model"] == str(tiny())


@pytest.mark.release
def test_a_model_has_not_seen_the_file_that_it_is_scored_on(tiny, table):
    found = ftlaunch_json("eval", tiny(), f"data.eval_path={table}", "data.limit=10", *WORDING)
    assert (found["rows"], found["seen"], sorted(found["labels"])) == (10, 0, ["even", "odd"])


@pytest.mark.release
def test_compare_asks_a_model_as_the_run_was_asked(tiny, run, export, scores, tmp_path):
    found = ftlaunch_json("compare", tiny(), run, export, "-o", tmp_path / "page.html")
    assert [each["run"] for each in found["runs"]] == list(map(str, (tiny(), run, export)))
    expected = [scores[side]["loss"] for side in ("original", "tuned", "tuned")]
    assert [each["scores"]["loss"] for each in found["runs"]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.release
def test_a_model_is_served_with_the_answers_of_generate(export):
    openai = pytest.importorskip("openai", reason="needs OpenAI's client")
    port = free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)
    with started("serve", export, "--port", port) as process:
        wait_for(lambda: is_listening(port), process)
        asked = [{"role": "user", "content": "number 7"}]
        reply = client.chat.completions.create(model="any", messages=asked, max_tokens=6, temperature=0)
        process.send_signal(signal.SIGTERM)
        assert "loading the model" in finish(process)
    assert reply.choices[0].message.content.strip() == answer(export)


@pytest.mark.release
def test_a_model_labels_rows_with_the_labels_of_other_data(tiny, table, tmp_path):
    (tmp_path / "new.csv").write_text("id,text\n1,number 90\n2,number 91\n")
    ftlaunch("predict", tiny(), "new.csv", "-o", "out.jsonl", f"data.path={table}", *WORDING, cwd=tmp_path)
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert len(rows) == 2
    assert {row["prediction"] for row in rows} <= {"odd", "even"}


@pytest.mark.release
@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["eval"], "data.eval_path"),
        (["generate", "hi", "--compare"], "no original"),
        (["generate", "hi", "--step=2"], "no checkpoints"),
    ],
)
def test_what_only_a_run_has_is_refused(tiny, words, said):
    assert said in ftlaunch(words[0], tiny(), *words[1:], expect=2).stderr


@pytest.fixture
def task(tmp_path):
    rows = [{"question": f"number {n}", "choices": ["odd", "even", "none"], "gold": 1 - n % 2} for n in range(12)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "task": "parity",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "parity.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "parity.yaml"


@pytest.mark.release
def test_benchmarks_have_the_scores_of_lm_eval_itself(tiny, run, task):
    lm_eval = pytest.importorskip("lm_eval")

    def own(**options):
        options |= {"pretrained": str(tiny()), "dtype": "float32"}
        return lm_eval.simple_evaluate("hf", options, tasks=[str(task)], device="cpu")["results"]["parity"]

    found = ftlaunch_json("eval", run, f"eval.benchmarks=[{task}]")
    for side, theirs in (("original", own()), ("tuned", own(peft=str(run / "model")))):
        assert found[side]["benchmarks/parity"] == pytest.approx(theirs["acc,none"])
        assert found[side]["benchmarks/parity/acc_norm"] == pytest.approx(theirs["acc_norm,none"])
        assert "benchmarks/parity" in found["intervals"][side]
    alone = ftlaunch_json("eval", tiny(), f"eval.benchmarks=[{task}]")
    assert (alone["rows"], alone["tuned"]["benchmarks/parity"]) == (0, found["original"]["benchmarks/parity"])
    assert "did you mean hellaswag" in ftlaunch("eval", run, "eval.benchmarks=[helaswag]", expect=2).stderr


@pytest.mark.release
def test_compare_knows_that_a_lower_perplexity_is_better(tiny, run, task, tmp_path):
    pytest.importorskip("lm_eval")
    settings = yaml.safe_load(task.read_text()) | {"output_type": "loglikelihood", "doc_to_target": " odd"}
    del settings["doc_to_choice"]
    task.write_text(yaml.safe_dump(settings | {"metric_list": [{"metric": "perplexity"}]}))
    words = [f"eval.benchmarks=[{task}]", "--by=benchmarks/parity", "-o", tmp_path / "page.html"]
    found = ftlaunch_json("compare", tiny(), run, *words)
    assert found["best"] == min(found["runs"], key=lambda each: each["scores"]["benchmarks/parity"])["run"]


@pytest.mark.release
def test_python_predicts_plain_prompts_and_keeps_a_named_index(run, tmp_path):
    opened = Run(run)
    texts = pd.Series(["number 1 it is", "number 2 it is"], pd.Index([7, 9], name="id"), name="text")
    try:
        written = pd.read_csv(opened.predict(texts, tmp_path / "out.csv"))
        assert list(written["id"]) == [7, 9]
        assert list(opened.predict(list(texts))["prediction"]) == list(written["prediction"])
    finally:
        opened.close()
