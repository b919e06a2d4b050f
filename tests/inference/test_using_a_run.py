import json
import shutil

import pytest
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftlaunch.evaluation.measures import Measure, text_measures
from tests.driving import ROOT, events, ftlaunch, ftlaunch_json, train

DECISIVE = {"initializer_range": 0.15}  # With the usual tiny head, an adapter cannot make any token likely.
SHORT = "--max-new-tokens=6"


def plain_answer(folder, prompt):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(output).removesuffix(tokenizer.eos_token).strip()


@pytest.fixture(scope="module", params=["sft_lora", "sft_full"])
def run(request, job, tiny, tmp_path_factory):
    """It has learned to answer with a new token."""
    folder = tmp_path_factory.mktemp("used")
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Say {n}", "completion": "<sure> yes"}) + "\n" for n in range(24))
    )
    words = [
        f"recipe={request.param}",
        f"data.path={folder / 'rows.jsonl'}",
        "tokenizer.add_tokens=[<sure>]",
        "train.max_steps=40",
        "train.lr=1e-2",
    ]
    return train(folder / "run", *job, *words, f"model.name={tiny(**DECISIVE)}")


@pytest.mark.release(but_first=1)
def test_the_original_really_is_the_original(run, tiny):
    answers = ftlaunch_json("generate", run, "--compare", SHORT, input="Say 77\n")
    assert answers == {"prompt": "Say 77", "tuned": "<sure> yes", "original": plain_answer(tiny(**DECISIVE), "Say 77")}


@pytest.mark.release(but_first=1)
def test_an_unfinished_run_is_used_from_its_checkpoint(run, tmp_path):
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    done = ftlaunch("generate", tmp_path / "run", "--chat", input="Say 1\n/new\nSay 2\n")
    assert done.stdout == "<sure> yes\n" * 2
    assert "using step 40" in done.stderr
    assert "using step 40" in ftlaunch("eval", tmp_path / "run").stderr


def test_a_folder_of_runs_is_answered_with_one_of_them(run):
    assert f"such as {run}" in ftlaunch("generate", run.parent, "Hi", expect=2).stderr


def test_eval(run, rows):
    metric = f"eval.metric=[{ROOT}/tests/own_code.py:answer_length]"
    scores = ftlaunch_json("eval", run, metric, f"eval.forgetting_path={rows}")
    assert (scores["original"]["exact_match"], scores["tuned"]["exact_match"], scores["tuned"]["answer_length"]) == (
        0,
        1,
        10,
    )
    assert scores["tuned"]["loss"] == pytest.approx(events(run, "eval")[-1]["loss"], abs=1e-4)
    assert scores["tuned"]["forgetting_loss"] != scores["original"]["forgetting_loss"]
    assert [json.loads(line)["tuned"] for line in (run / "eval-answers.jsonl").read_text().splitlines()] == [
        "<sure> yes"
    ] * 4


def test_an_export_answers_alike_in_plain_transformers(run, tmp_path):
    folder = tmp_path / "merged"
    ftlaunch("export", run, folder)
    assert plain_answer(folder, "Say 77") == "<sure> yes"
    assert not (folder / "adapter_config.json").exists()
    assert "rows.jsonl" in (card := (folder / "README.md").read_text())
    assert str(run.parent) not in card
    assert "--overwrite" in ftlaunch("export", run, folder, expect=2).stderr
    assert "part of the run" in ftlaunch("export", run, run / "model", "--overwrite", expect=2).stderr


def test_a_quantized_run_answers_each_line_of_a_file(job, tmp_path):
    run = train(tmp_path / "run", *job, "recipe=sft_qlora", "train.max_steps=3")
    assert "14 layers are quantized to 4bit" in events(run, "note")[0]["message"]
    (tmp_path / "prompts.txt").write_text("One\n\nTwo\n", encoding="utf-16")
    answers = ftlaunch_json("generate", run, "--file", tmp_path / "prompts.txt", SHORT, "--temperature=1", "--top-k=5")
    assert [answer["prompt"] for answer in answers] == ["One", "Two"]


@pytest.mark.release(but_first=1)
def test_gguf_goes_through_the_users_converter_and_gets_a_modelfile(run, tmp_path):
    converter, folder = tmp_path / "convert_hf_to_gguf.py", tmp_path / "merged"
    words = ["export", run, folder, "--gguf", "--gguf-type=q8_0", "--llama-cpp", tmp_path]
    assert "--gguf needs llama.cpp" in ftlaunch(*words, expect=2).stderr
    converter.write_text("raise ImportError('no gguf')")
    assert "ImportError: no gguf" in ftlaunch(*words, expect=2).stderr
    assert list(tmp_path.iterdir()) == [converter]
    # A stand-in for llama.cpp's script, which knows only published tokenizers.
    converter.write_text("import os, sys; print(*os.listdir(sys.argv[1]), sys.argv[5], file=open(sys.argv[3], 'w'))")
    assert "model.gguf was not tried" in ftlaunch(*words, variables={"PATH": ""}).stderr
    assert (
        "q4_k_m needs llama-quantize"
        in ftlaunch(*words, "--gguf-type=q4_k_m", "--overwrite", variables={"PATH": ""}, expect=2).stderr
    )
    assert {"model.safetensors", "tokenizer.json", "q8_0"} <= set((folder / "model.gguf").read_text().split())
    modelfile = (folder / "Modelfile").read_text()
    assert modelfile.startswith("FROM ./model.gguf\n") and 'PARAMETER stop "<|im_end|>"' in modelfile
    assert r'{{ else }}{{ "<|im_start|>user\n" }}{{ end }}' in modelfile
    assert r'{{ .Content }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}' in modelfile


@pytest.mark.parametrize(
    "text",
    [
        "Он пришёл домой и сразу лёг спать",
        "他回到家里就睡觉了",
        "वह घर आया और तुरंत सो गया",
        "Él llegó a casa y se durmió",
    ],
)
def test_rouge_reads_any_script(text):
    same, half = (text_measures([answer], [text])["rouge1"].mean for answer in (text.upper(), text[: len(text) // 2]))
    assert same == 1 and 0.4 < half < 0.8


def test_rouge_of_english_is_the_librarys_own():
    answer, reference = "The cats weren't running, at 3.5 km/h!", "A cat runs at 3.5 km_h, and it isn't tired."
    theirs = RougeScorer(["rouge2"], use_stemmer=True).score(reference, answer)["rouge2"].fmeasure
    assert text_measures([answer], [reference])["rouge2"].mean == theirs > 0


def test_intervals_and_rouge():
    assert Measure([0.0] * 100).interval() == pytest.approx((0, 0.037), abs=1e-3)
    assert Measure([1.0, 3.0], [3, 1]).mean == 1.5
    low, high = Measure([float(n % 10) for n in range(400)]).interval()
    assert (low, high) == pytest.approx((4.22, 4.78), abs=0.05)
    assert text_measures(["a b c x y z"], ["a b c d e f"])["rouge1"].mean == 0.5
    assert list(text_measures([" Yes"], ["yes"])) == ["exact_match"]
