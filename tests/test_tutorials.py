"""The tutorials check their own results; these tests run them as a user would."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.py"))


@pytest.mark.parametrize("script", TUTORIALS, ids=lambda path: path.stem)
def test_runs_without_a_warning(script, tmp_path):
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout


def test_the_page_of_operators_is_current():
    docs = Path(__file__).parents[1] / "docs"
    pages = (
        runpy.run_path(str(docs / "operators.py"))["page"](),
        (docs / "operators.md").read_text(),
    )
    # These two lists depend on the installed onnx package.
    fresh, written = (re.sub("These are (expanded|refused).*", "", page) for page in pages)
    assert fresh == written
