"""A program written against a release keeps working: its names, parameters, methods and flags are all still there.

Never change a file under releases/. To record a release, run this file with that release installed:
python tests/test_released_api.py 0.2.0
"""

import importlib
import inspect
import json
import pkgutil
import re
import sys
from functools import cached_property
from pathlib import Path

import pytest

import entrenar
from entrenar.cli import VERBS, verb_parser

RELEASES = Path(__file__).parent / "releases"
RECORDS = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(RELEASES.glob("*.json"))]
MARKS = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*, "}


def parameters(function):
    "Each as `name` or `name=default`, with a star in front unless it can be given by position."
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception's are those of its built-in base
        return []
    defaults = ["" if p.default is p.empty else "=" + re.sub(r" at 0x\w+", "", repr(p.default)) for p in found]
    return [MARKS.get(p.kind.name, "") + p.name + default for p, default in zip(found, defaults, strict=True)]


def members(cls):
    "What a class of ours offers: the parameters of each public method, and None for any other member."
    ours = [base for base in cls.__mro__ if base.__module__.startswith("entrenar")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_") or name == "__call__"}
    return {name: member(cls, name) for name in sorted(names)}


def member(cls, name):
    value = getattr(cls, name)
    return parameters(value) if inspect.isroutine(value) and not isinstance(value, cached_property) else None


def outline(value):
    if inspect.isclass(value):
        return {"parameters": parameters(value), "members": members(value)}
    return {"parameters": parameters(value)} if inspect.isfunction(value) else {}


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
    return bare(old) == bare(new) and old.partition("=")[2] in ("", new.partition("=")[2])


def test_the_check_tells_a_break_from_an_addition():
    released = ["a", "b=1", "*, c=2"]
    assert breaks(released, ["a=0", "b=1", "c=2", "d=3", "**more"]) == []
    assert breaks(released, ["b=1", "a", "*, c=2"]) == ["a", "b=1"]
    assert breaks(released, ["a", "*, b=1", "*, c=5"]) == ["b=1", "*, c=2"]
    assert breaks(released, ["a", "b=1", "*, d"]) == ["*, c=2", "*, d"]


@pytest.mark.parametrize(
    ("module", "names"), [pytest.param(*item, id=item[0]) for record in RECORDS for item in record["modules"].items()]
)
def test_released_names(module, names):
    imported = importlib.import_module(module)
    for name, released in names.items():
        value = getattr(imported, name)
        if "parameters" in released:
            assert breaks(released["parameters"], parameters(value)) == [], name
        for attribute, takes in released.get("members", {}).items():
            assert hasattr(value, attribute), f"{name}.{attribute}"
            assert takes is None or breaks(takes, member(value, attribute)) == [], f"{name}.{attribute}"
    assert names.keys() <= set(imported.__all__), "`import *` would lose a name"


@pytest.mark.parametrize(
    ("verb", "released"), [pytest.param(*item, id=item[0]) for record in RECORDS for item in record["flags"].items()]
)
def test_released_flags(verb, released):
    now = flags(verb)
    assert released.keys() <= now.keys()
    for flag, takes in released.items():  # a flag may gain choices
        assert set(takes.replace(" ", "|").split("|")) <= set(now[flag].replace(" ", "|").split("|")), flag


def test_a_release_is_recorded():
    assert "entrenar.recipes.job" in RECORDS[0]["modules"] and "--keep" in RECORDS[0]["flags"]["compress"]


def record(version):
    found = [module.name for module in pkgutil.walk_packages(entrenar.__path__, "entrenar.") if "._" not in module.name]
    modules = [importlib.import_module(name) for name in ("entrenar", *found)]
    names = {m.__name__: {name: outline(getattr(m, name)) for name in getattr(m, "__all__", ())} for m in modules}
    content = {"modules": {name: own for name, own in names.items() if own}, "flags": {v: flags(v) for v in VERBS}}
    text = re.sub(r"\n {4,}|\n {3}(?=})", " ", json.dumps(content, indent=1))  # one line for each name
    (RELEASES / f"{version}.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    record(sys.argv[1])
