import json
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest

from ftlaunch.findings import Refusal
from ftlaunch.python_objects import write_code, write_table


def test_a_dataframes_cells_keep_their_meaning(tmp_path):
    frame = pd.DataFrame(
        {
            "label": [3, None],
            "price": [2.0, 0.1 + 0.2],
            "day": pd.to_datetime(["2026-03-01", None]),
            "messages": [np.array([{"role": "user"}]), []],
            "kind": pd.Categorical(["NA", None]),
            7: [2**62, 1],
        },
        index=[9, 4],
    )
    rows = list(map(json.loads, write_table(frame, tmp_path).read_text().splitlines()))
    assert json.dumps(rows) == json.dumps(
        [
            {"label": 3, "price": 2.0, "day": "2026-03-01", "messages": [{"role": "user"}], "kind": "NA", "7": 2**62},
            {"label": None, "price": 0.1 + 0.2, "day": None, "messages": [], "kind": None, "7": 1},
        ]
    )


def test_a_table_is_named_after_its_content(tmp_path):
    from datasets import Dataset

    rows = [{"prompt": "a", "completion": "b"}]
    assert write_table(rows, tmp_path) == write_table(pd.DataFrame(rows), tmp_path) != write_table(rows * 2, tmp_path)
    assert write_table(Dataset.from_list(rows), tmp_path) == write_table(Dataset.from_list(rows), tmp_path)


@pytest.mark.parametrize(
    ("table", "said"), [(pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"), ([{"a": {1}}], "set")]
)
def test_a_table_that_has_no_file_form_is_refused(tmp_path, table, said):
    with pytest.raises(Refusal, match=said):
        write_table(table, tmp_path)


def test_code_takes_what_it_uses_into_another_process(tmp_path):
    factor = 3
    write_code(lambda number: factor * number, tmp_path / "tripled.py")
    done = subprocess.run([sys.executable, "-c", "from tripled import *; exit(tripled(14))"], cwd=tmp_path)
    assert done.returncode == 42
    lock = threading.Lock()
    with pytest.raises(Refusal, match="guarded uses something that cannot be sent"):
        write_code(lambda: lock, tmp_path / "guarded.py")
