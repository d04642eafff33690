"""A program that follows a release's user docs keeps working: the names that they show, every flag, the report's keys.

Never change a file under releases/. To record a release, run this file with that release installed:
python tests/test_documented_names.py NAME
"""

import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import entrenar
from entrenar.cli import VERBS, verb_parser
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

RELEASES = Path(__file__).parent / "releases"
RECORDS = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(RELEASES.glob("*.json"))]
# What the README, the tutorials and the reference pages show besides `entrenar.__all__`. Of a class, the members.
SHOWN = {
    "calibration.sweep": "output_error",
    "data.collator": "DistillationCollator",
    "data.corpus": "load_corpus",
    "errors": "GoalError",
    "models.anatomy": "linear_layers",
    "pruning.patterns": "Pattern",
    "pruning.solvers": "admm magnitude sparsegpt wanda",
    "report.figures": "plot_loss plot_sweep",
    "report.table": "summary_text",
    "steps": "Step Step.check Step.cost Step.run Artifact.take Artifact.changed Artifact.read TrimVocabulary Prune "
    "TakeBlocks FitBlocks Quantize Distill Merge Export ExportGGUF ExportONNX Evaluate",
    "tasks.reranking": "Reranking.matches Reranking.prepare Reranking.score Reranking.score_all Reranking.distance "
    "Reranking.metrics Reranking.distances Reranking.shares",
    "testing": "sample_text tiny_chat_model tiny_model tiny_tokenizer",
}
NOT_SHOWN = r".*\.(over|settings|clock|side_hash|Pipeline\.cost)"
NAMED_ONLY = r"entrenar\.(Run|Pipeline|PruningStage|steps\.(?!TakeBlocks)\w+)"  # the docs give no parameters
MARKS = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*, "}


def parameters(function):
    "Each as `name`, or `name=` if it may be left out, with a star in front unless it can be given by position."
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception's are those of its built-in base
        return []
    return [MARKS.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty) for p in found]


def outline(name):
    "The parameters of a function or a class, or None for anything else."
    value = pkgutil.resolve_name(name)
    return parameters(value) if callable(value) else None


def flags(verb):
    "Each flag of a verb as its help shows it, with what it takes."
    shown = re.findall(r"^  (-\S.*?)(?:  |$)", verb_parser(verb).format_help(), re.MULTILINE)
    return dict(one.partition(" ")[::2] for line in shown for one in line.split(", "))


def breaks(released, now):
    "The released parameters that a caller could no longer use as before, and the new ones that it would have to give."
    positional = [one for one in released if not one.startswith("*")]
    lost = [old for old, new in zip(positional, [*now, *[""] * len(positional)], strict=False) if not same(old, new)]
    lost += [old for old in released[len(positional) :] if not any(same(old, new) for new in now)]
    known = {bare(one) for one in released}
    return lost + [new for new in now if bare(new) not in known and "=" not in new and not re.match(r"\*+\w", new)]


def bare(parameter):
    return parameter.removeprefix("*, ").partition("=")[0]


def same(old, new):
    "A parameter may gain a default, and one that was by keyword may become positional too."
    if new.startswith("*, ") and not old.startswith("*, "):
        return False
    return bare(old) == bare(new) and old.endswith("=") <= new.endswith("=")


def test_the_check_tells_a_break_from_an_addition():
    released = ["a", "b=", "*, c="]
    assert breaks(released, ["a=", "b=", "c=", "d=", "**more"]) == []
    assert breaks(released, ["b=", "a", "*, c="]) == ["a", "b="]
    assert breaks(released, ["a", "*, b=", "*, c"]) == ["b=", "*, c="]
    assert breaks(released, ["a", "b=", "*, d"]) == ["*, c=", "*, d"]


@pytest.mark.parametrize(
    ("name", "released"), [pytest.param(*item, id=item[0]) for record in RECORDS for item in record["names"].items()]
)
def test_documented_names(name, released):
    now = outline(name)
    assert released is None or breaks(released, now) == []


@pytest.mark.parametrize(
    ("verb", "released"), [pytest.param(*item, id=item[0]) for record in RECORDS for item in record["flags"].items()]
)
def test_flags(verb, released):
    now = flags(verb)
    assert released.keys() <= now.keys()
    for flag, takes in released.items():  # a flag may gain choices
        assert set(takes.replace(" ", "|").split("|")) <= set(now[flag].replace(" ", "|").split("|")), flag


def test_a_release_is_recorded():
    assert "entrenar.compress" in RECORDS[0]["names"] and "--keep" in RECORDS[0]["flags"]["compress"]


def report_keys():
    "Those of a run that prunes, fits, quantizes and trains, to a depth of two."
    sizes = {"seq_len": 16, "calibration_samples": 8, "max_windows": 2, "steps": 2, "device": "cpu"}
    run = entrenar.compress(tiny_model(), [sample_text(4000)], tokenizer=tiny_tokenizer(), keep=0.7, bits=8, **sizes)
    report = json.loads((run.folder / "report.json").read_text(encoding="utf-8"))
    assert all(key in run.report for key in report)
    for name in report["protocol"].get("too_noisy", ()):  # on a busy machine it was timed, and the report says so
        for model in ("before", "before_training", "after"):
            report[model].setdefault(name)
    return [*report, *(f"{key}.{part}" for key, value in report.items() if isinstance(value, dict) for part in value)]


def test_report_keys():
    assert {key for record in RECORDS for key in record["report"]} - set(report_keys()) == set()


def record(release):
    names = [f"entrenar.{module}.{name}" for module, shown in SHOWN.items() for name in shown.split()]
    for name in entrenar.__all__:
        names.append(f"entrenar.{name}")
        if inspect.isclass(value := getattr(entrenar, name)) and value.__module__.startswith("entrenar"):
            names += [f"entrenar.{name}.{member}" for member in vars(value) if not member.startswith("_")]
    names, keys = ([name for name in both if not re.fullmatch(NOT_SHOWN, name)] for both in (names, report_keys()))
    outlines = {name: None if re.fullmatch(NAMED_ONLY, name) else outline(name) for name in names}
    content = {"names": outlines, "flags": {verb: flags(verb) for verb in VERBS}, "report": keys}
    text = re.sub(r"\n {3,}|\n {2}(?=[]}])", " ", json.dumps(content, indent=1))
    (RELEASES / f"{release}.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    record(sys.argv[1])
