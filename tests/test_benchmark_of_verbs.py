"""The benchmark of every verb still runs, at a toy size."""

import subprocess
from unittest.mock import patch

import pytest
import verbs
from workers import Worker

from entrenar.cli import main


@pytest.mark.sweep
def test_a_job_gets_both_times_and_its_floor(tmp_path):
    def in_this_process(words, check):
        assert main(words[3:]) == 0

    with (
        patch.object(Worker, "call", lambda worker, seconds, function, *args: function(*args)),
        patch.object(verbs, "subprocess", wraps=subprocess, run=in_this_process),
    ):
        assert verbs.main(["--sizes", "toy", "--only", "rtn", "estimate", "--out", str(tmp_path / "table.md")]) == 0
    rows = [line.strip("| ").split(" | ") for line in (tmp_path / "table.md").read_text().splitlines() if "toy" in line]
    assert [row[0] for row in rows] == ["quantize rtn", "estimate"] and float(rows[0][5]) > 1
