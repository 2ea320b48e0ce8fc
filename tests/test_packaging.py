import os
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import SMALL_DATA
from tiny import spawn

ROOT = Path(__file__).parents[1]


def test_a_wheel_runs_the_main_job_outside_the_checkout(model_dir, tmp_path):
    shutil.copytree(ROOT / "draftsmith", tmp_path / "source/draftsmith")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "source"]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    words = [
        "run",
        f"target.name={model_dir}",
        *SMALL_DATA,
        "train.max_steps=2",
        "eval.limit=2",
        "eval.max_new_tokens=4",
    ]
    with spawn(*words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}) as process:
        said = process.communicate(timeout=200)[0]
    assert process.returncode == 0 and (tmp_path / "runs/draft/report.html").exists(), said
    data_files = [path for path in (ROOT / "draftsmith").rglob("*.*") if path.suffix not in (".py", ".pyc")]
    assert [path for path in data_files if not (tmp_path / "site" / path.relative_to(ROOT)).exists()] == []
