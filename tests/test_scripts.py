"""The benchmarks run only by hand, so a name that has moved would go unnoticed."""

import ast
import runpy
import sys
from pathlib import Path

import gpu_check
import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.mark.parametrize("script", sorted(SCRIPTS.rglob("*.py")), ids=lambda path: path.name)
def test_a_script_finds_what_it_imports_from_draftsmith(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("draftsmith"):
            exec(ast.unparse(node), {})


@pytest.mark.parametrize(
    ("part", "figure"),
    [("decoding", "1 of 1 answers equal"), ("throughput", "Trained tokens/s"), ("pipeline", "outputs equal")],
)
def test_a_part_of_the_gpu_check_runs_on_a_cpu(part, figure, monkeypatch, capsys):
    """The other two parts are the doctor and tests, which run anyway."""
    _, (script, *options) = gpu_check.parts("tiny")[part]
    monkeypatch.setattr(sys, "argv", [script, *options])
    runpy.run_path(str(SCRIPTS.parent / script), run_name="__main__")
    assert figure in capsys.readouterr().out


def test_the_gpu_check_outlives_a_part_that_fails_or_hangs(tmp_path):
    programs = {"FAILED": "1 / 0", "OUT OF TIME": "import time; time.sleep(60)", "ran": ""}
    for outcome, program in programs.items():
        assert gpu_check.run_part("part", 0.1 if "sleep" in program else 60, ["-c", program], tmp_path) == outcome
    assert sum(seconds for seconds, _ in gpu_check.parts("8b").values()) < 8 * 60
