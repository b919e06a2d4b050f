import re
import runpy

import pytest

from tests.driving import ROOT, events, train

PAGES = runpy.run_path(str(ROOT / "scripts" / "write_docs.py"))["PAGES"]


@pytest.mark.parametrize("name", PAGES)
def test_made_pages_are_current(name):
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == PAGES[name](), "run `make docs`"


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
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
