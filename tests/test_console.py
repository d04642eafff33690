"""Log lines and progress bars in a real Jupyter kernel."""

import nbformat
from nbclient import NotebookClient

SETUP = """
import logging
logging.getLogger("entrenar").setLevel("WARNING")

import entrenar
import tqdm.auto  # as transformers does
from entrenar.console import log, progress

def work():
    log.info("Training...")
    for _ in progress(range(2), "steps"):
        list(progress(range(2), "validating"))
    log.warning("3 rows were empty.")
"""
LOUD = 'logging.getLogger("entrenar").setLevel("INFO"); work()'


def printed(cell, stream):
    return "".join(output.text for output in cell.outputs if output.name == stream)


def test_only_warnings_are_red_and_a_level_set_before_the_import_hides_the_rest():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (SETUP, "work()", LOUD)])
    setup, quiet, loud = NotebookClient(notebook, timeout=120, kernel_name="python3").execute().cells
    assert not setup.outputs and not printed(quiet, "stdout")
    assert printed(quiet, "stderr") == printed(loud, "stderr") == "warning: 3 rows were empty.\n"

    stage, bars = printed(loud, "stdout").split("\n")  # nested bars share one line
    assert stage == "Training..." and "steps" in bars and "validating" in bars
    assert not bars.rstrip("\r").rpartition("\r")[2].strip()  # and are wiped when they end
