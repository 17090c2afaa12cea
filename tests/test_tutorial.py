import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from smokyquartz.api.demo import _sample_files
from smokyquartz.cli.app import app

TUTORIAL = Path(__file__).parent.parent / "docs/tutorial.md"


def test_the_tutorials_commands_print_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in _sample_files():  # as `quartz demo` leaves them
        Path(name).write_text(content, "utf-8")
    printed, checked = "", 0
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", TUTORIAL.read_text("utf-8")):
        if language == "python":
            Path("rules.py").write_text(block)
        elif language == "sh":
            results = [CliRunner().invoke(app, shlex.split(c)[1:]) for c in block.splitlines()]
            assert [result.exception for result in results] == [None] * len(results), block
            printed = " ".join("".join(result.stdout for result in results).split())
        elif language == "text":
            for line in block.splitlines():
                assert " ".join(line.split()) in printed
                checked += 1
    assert checked >= 10
    assert "python_help" in Path("compared.html").read_text("utf-8")
