"""Files far past the limits are refused, and large good ones are read, by a process with little memory."""

import gzip
import json
import subprocess
import sys

import pytest

HEADROOM = 200 << 20
MEGABYTE = 1 << 20

READ_UNDER_A_CAP = f"""
import json, resource, sys
from pathlib import Path

from entrenar.errors import DataError
from entrenar.recipes.describe import describe_data

assert "torch" not in sys.modules
in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + {HEADROOM}, in_use + {HEADROOM}))
results = {{}}
for path in Path(sys.argv[1]).iterdir():
    try:
        results[path.name.removesuffix(".gz")] = describe_data(path).report["records"]
    except DataError as error:
        results[path.name.removesuffix(".gz")] = str(error)
print(json.dumps(results))
"""

# Each file is an opening, then one megabyte 256 times over, then a closing: more than the process may hold.
FILES = {
    "long_string.jsonl": ('{"text": "fine"}\n{"text": "', "a", '"}'),
    "long_list.jsonl": ('{"input_ids": [', "1000, ", "1]}"),
    "deep.json": ("", "[", ""),
    "long_cell.csv": ("text,label\nfine,1\n", "a", ",1"),
    "open_quote.csv": ('text,label\nfine,1\n"', "a" * 1023 + "\n", ""),
    "wide.csv": ("text,label\nfine,1\n", ",", ""),
    "good.json": ("[", json.dumps({"text": "a" * 9999}) + ",", '{"text": "end"}]'),
    "wrapped.json": ('{"version": 1, "data": [', json.dumps({"text": "a" * 9999}) + ",", '{"text": "end"}], "n": 2}'),
    "many_keys.json": ("{", '"a": 1, ', '"b": 2}'),
    "good.txt": ("", "a word ", ""),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on address space")
    folder = tmp_path_factory.mktemp("large")
    for name, (opening, unit, closing) in FILES.items():
        first, middle, last = (
            gzip.compress(part.encode()) for part in (opening, unit * (MEGABYTE // len(unit)), closing)
        )
        (folder / f"{name}.gz").write_bytes(first + middle * 256 + last)
    done = subprocess.run([sys.executable, "-c", READ_UNDER_A_CAP, folder], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("long_string.jsonl", "line 2: this record is longer than the limit of 10,000,000 characters"),
        ("long_list.jsonl", "line 1: this record is longer"),
        ("many_keys.json", "line 1: this record is longer"),
        ("deep.json", "line 1: this record is nested more than 100 levels"),
        ("long_cell.csv", "line 3: this record is longer"),
        ("open_quote.csv", "Is a quote left open?"),
        ("wide.csv", "line 3: this record is longer"),
    ],
)
def test_a_record_past_a_limit_is_refused_by_line(results, name, message):
    assert name in results[name] and message in results[name]


def test_a_good_file_larger_than_memory_is_read(results):
    assert results["good.txt"] == 1
    assert results["good.json"] == results["wrapped.json"] == 256 * (MEGABYTE // len(FILES["good.json"][1])) + 1
