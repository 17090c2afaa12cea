import subprocess
import sys
from pkgutil import resolve_name

import pytest

from smokyquartz.cli.notebook import VIEWS


@pytest.mark.parametrize("result", VIEWS)
def test_each_result_and_its_view_are_where_they_are_said_to_be(result):
    kind = resolve_name(f"smokyquartz.{result}")
    assert f"{kind.__module__}.{kind.__name__}" == f"smokyquartz.{result}"
    assert callable(resolve_name(f"smokyquartz.cli.{VIEWS[result][0]}"))


def test_a_cell_shows_its_result_as_the_command_does(built_run, tmp_path):
    code = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(ipython_dir={str(tmp_path)!r})
shell.run_cell("import smokyquartz")
shell.run_cell("smokyquartz.why({str(built_run)!r}, 'zh.jsonl:1')")
shell.run_cell("smokyquartz.batch({str(built_run)!r}, step=1)")
"""
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Raw text (" in shown.stdout
    assert "Step 1 of base" in shown.stdout
    assert "Story(" not in shown.stdout
