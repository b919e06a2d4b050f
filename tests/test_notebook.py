"""The shipped notebook in a real kernel, with a tiny model in place of its own."""

import pytest

from tests.driving import ROOT

CHECKS = """
assert answered.index.equals(new.index) and answered["prediction"].notna().all()
assert scores["rows"] == 16 and scores["tuned"]["loss"] < scores["original"]["loss"]
assert shorter.status == "finished"
assert [event["cause"] for event in shorter.events if event["event"] == "failure"] == ["crash"]
assert any("rewards/brevity" in event for event in shorter.events)
"""


@pytest.mark.release
def test_it_goes_from_a_dataframe_to_scores_and_through_a_killed_worker(tiny, tmp_path):
    nbformat = pytest.importorskip("nbformat")
    nbclient = pytest.importorskip("nbclient")
    notebook = nbformat.read(ROOT / "notebooks/start.ipynb", as_version=4)
    notebook.cells[1].source = f"MODEL = {str(tiny())!r}\nSTEPS = 5"
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    *progress, report = notebook.cells[4].outputs
    assert "step 5/5" in "".join(each["text"] for each in progress)
    assert report["data"]["text/html"].startswith("<iframe sandbox srcdoc=")
