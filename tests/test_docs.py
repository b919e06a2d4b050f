import re
import runpy
import shlex
import subprocess
import sys

import pytest

from ftlaunch.commands import COMMANDS
from ftlaunch.common.patching import replaced
from ftlaunch.failures.causes import CAUSES
from tests.driving import ROOT, events, ftlaunch, train

with replaced(sys, "path", [str(ROOT / "scripts"), *sys.path]):
    WRITE_DOCS = runpy.run_path(str(ROOT / "scripts" / "write_docs.py"))
PAGES = WRITE_DOCS["PAGES"]


@pytest.mark.parametrize("name", PAGES)
def test_made_pages_are_current(name):
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == PAGES[name](), "run `make docs`"


def test_each_finding_code_is_explained():
    sources = [file for folder in ("launcher", "recipes") for file in (ROOT / folder).rglob("*.py")]
    text = "".join(file.read_text(encoding="utf-8") for file in sources if "peers" not in file.parts)
    used = set(re.findall(r'(?:\b(?:refuse|error|warning|note)\)?\(\s*|\bcode=)"([a-z_]+)"', text))
    assert used - CAUSES.keys() == {code for codes in WRITE_DOCS["CODES"].values() for code in codes}


@pytest.mark.release(but_first=1)
@pytest.mark.parametrize("page", ["tutorial.md", *sorted(f"guides/{file.name}" for file in ROOT.glob("docs/guides/*"))])
def test_the_commands_of_the_tutorial_and_the_guides_run(page, tiny, tmp_path):
    """They run as they are written, but on a tiny model and for two steps."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(source)
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "").splitlines()
    assert lines
    for program, *words in map(shlex.split, lines):
        if program == "python":
            with (tmp_path / words[-1]).open("w") as output:
                subprocess.run([sys.executable, *words[:-2]], stdout=output, cwd=tmp_path, check=True)
        elif program == "ftlaunch" and words[0] != "serve":  # It never ends; tests/inference/test_serving.py has it.
            ftlaunch(*made_tiny(words, tiny()), cwd=tmp_path)


def made_tiny(words, model):
    words = [str(model) if word.startswith("HuggingFaceTB/") else word for word in words]
    if words[0] in COMMANDS.keys() - {"data", "plan", "submit"}:
        return [*words, *["eval.max_new_tokens=8"] * (words[0] == "eval")]
    names_model = any(word.startswith("model.name=") for word in words)
    return [*words, "train.max_steps=2", *[f"model.name={model}"] * (not names_model)]


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    links = [
        page.parent / link
        for page in pages
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_documented_recipe_of_ones_own(job, tmp_path):
    (tmp_path / "focal.py").write_text(
        re.search(r"# focal.py\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.DOTALL)[1]
    )
    (tmp_path / "conf" / "recipe").mkdir(parents=True)
    (tmp_path / "conf" / "recipe" / "focal.yaml").write_text("trainer: focal.py:FocalRecipe")
    before, after = events(train(tmp_path / "run", *job, "recipe=focal", "--config-dir=conf", cwd=tmp_path), "eval")
    assert after["loss"] < before["loss"]


def test_the_documented_recipe_from_scratch(job, tmp_path):
    source = re.search(r"# margin.py\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.DOTALL)[1]
    (tmp_path / "margin.py").write_text(source)
    run = train(tmp_path / "run", *job, "trainer=margin.py:MarginRecipe", "task=dpo", cwd=tmp_path)
    before, after = events(run, "eval")
    assert after["loss"] < before["loss"] and 0 <= before["accuracy"] <= after["accuracy"] <= 1
