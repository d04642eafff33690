"""The package's rules that neither mypy nor the layer check can see."""

import ast
from pathlib import Path

import pytest

import entrenar
from entrenar import steps
from entrenar.formats.base import FORMATS

PACKAGE = Path(entrenar.__file__).parent
MODULES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
    if path.name != "_modidx.py"
}
# These read what an earlier release stored, in which the type of a file depended on its format.
MIGRATIONS = {"options/config.py", "pipeline/resume.py", "goals/search.py"}


def words_in(*nodes):
    "The names and the texts within some expressions."
    parts = [part for node in nodes for part in ast.walk(node)]
    return {getattr(part, field) for part in parts for field in ("id", "attr", "value") if hasattr(part, field)}


def class_tests(tree):
    "The classes that `isinstance`, `issubclass` and `match` ask about."
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    asked = [call.args[1] for call in calls if getattr(call.func, "id", "") in ("isinstance", "issubclass")]
    return words_in(*asked, *(node.cls for node in ast.walk(tree) if isinstance(node, ast.MatchClass)))


def compared(tree):
    "The texts that are compared with something, matched, or the keys of a table that is looked up at once."
    texts = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            texts += [item for side in (node.left, *node.comparators) for item in getattr(side, "elts", [side])]
        elif isinstance(node, ast.MatchValue):
            texts.append(node.value)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Dict):
            texts += node.value.keys
    return {text.value for text in texts if isinstance(text, ast.Constant)}


def subclasses(base):
    return {name for child in base.__subclasses__() for name in (child.__name__, *subclasses(child))}


@pytest.mark.parametrize("code", ["isinstance(s, A | steps.Export)", "match s:\n case [Export()]: pass"])
def test_a_branch_on_a_class_is_found(code):
    assert "Export" in class_tests(ast.parse(code))


@pytest.mark.parametrize("code", ["f == 'gguf'", "f in ('a', 'gguf')", "{'gguf': 1}.get(f)"])
def test_a_branch_on_a_name_is_found(code):
    assert "gguf" in compared(ast.parse(code))


def test_nothing_branches_on_the_class_of_a_step():
    classes = subclasses(steps.Step)
    assert {"Export", "Calibrated"} <= classes
    assert {name: asked for name, tree in MODULES.items() if (asked := class_tests(tree) & classes)} == {}


def test_keys_are_made_in_the_store():
    "The two others hash rows and records to find or to match them, and name no stored work."
    hashing = {name for name, tree in MODULES.items() if "hashlib" in words_in(tree)}
    assert hashing == {"store.py", "data/tokenizing.py", "distillation/cache.py"}


def test_only_the_formats_branch_on_the_name_of_one():
    assert FORMATS["gguf"]
    others = {
        name: tree for name, tree in MODULES.items() if not name.startswith("formats/") and name not in MIGRATIONS
    }
    assert {name: asked for name, tree in others.items() if (asked := compared(tree) & set(FORMATS.members))} == {}
