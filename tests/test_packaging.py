"""What a user installs works: a wheel built from the sdist, in a new environment outside the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from entrenar.testing import save_tiny

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.packaging


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, cwd=ROOT)  # the sdist first, then the wheel from it
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    run(folder / "bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel, cwd=folder)
    yield folder / "bin"
    shutil.rmtree(folder)  # pytest would keep it, and it holds a copy of torch


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "entrenar").rglob("*.py")}
    texts = {"evaluation/prompts.json", "evaluation/prose.jsonl", "report/page.html.jinja", "generation/openings.json"}
    assert packed == modules | {f"entrenar/{name}" for name in ("py.typed", *texts)}


def test_every_module_imports_without_the_extras(programs, tmp_path):
    script = """
import importlib, importlib.util, pkgutil, sys, entrenar
assert entrenar.__file__.startswith(sys.prefix) and not importlib.util.find_spec("nbdev")
for module in pkgutil.walk_packages(entrenar.__path__, "entrenar."):
    print(importlib.import_module(module.name).__name__)
"""
    assert "entrenar.recipes.export" in run(programs / "python", "-c", script, cwd=tmp_path).split()


def test_the_installed_command_compresses(programs, tmp_path):
    model = save_tiny(tmp_path / "model")
    flags = ["--data", "builtin", "--keep", "0.7", "--steps", "2", "--seq-len", "32", "--out", "small", "--json"]
    report = json.loads(run(programs / "entrenar", "compress", model, *flags, cwd=tmp_path))
    assert report["after"]["block_parameters"] <= 0.7 * report["before"]["block_parameters"]
    assert (tmp_path / "small" / "report.html").exists()


def test_a_missing_extra_names_a_command_that_installs_it(programs, tmp_path):
    command = [programs / "entrenar", "export", save_tiny(tmp_path / "model"), "--out", "model.gguf"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    words = shlex.split(done.stderr.partition("Run: pip ")[2])
    planned = json.loads(run(programs / "pip", *words, "--dry-run", "--quiet", "--report", "-", cwd=tmp_path))
    names = [one["metadata"]["name"] for one in planned["install"]]
    assert "gguf" in names and "entrenar" not in names  # pip keeps the one that is installed, whatever an index has


def test_it_installs_from_a_git_url(programs, tmp_path):
    url = "entrenar @ git+" + ROOT.as_uri().replace("//", "//localhost", 1)  # older pips want a host
    run(programs / "pip", "install", "--no-compile", "--no-deps", "--force-reinstall", url, cwd=tmp_path)
    test_the_installed_command_compresses(programs, tmp_path)
