"""An option means the same as a keyword, a flag and a config key, and a mistake in it is named as the user wrote it."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import entrenar
from entrenar.cli import VERBS, main, parse
from entrenar.errors import OptionError, flag
from entrenar.options.schema import value_type
from entrenar.steps import Prune

SAVED = sorted(Path(__file__).parent.glob("**/run_config.yaml"))


def numbers(verb):
    return [field.name for field in dataclasses.fields(VERBS[verb].options) if value_type(field.type) in (int, float)]


@pytest.mark.parametrize("verb", [verb for verb in VERBS if numbers(verb)])
def test_a_wrong_number_is_named_as_it_was_written(verb, tmp_path, capsys):
    function, config = getattr(entrenar, VERBS[verb].function or verb), tmp_path / "run.yaml"
    assert set(numbers(verb)) <= set(inspect.signature(function).parameters)
    for name in numbers(verb):
        with pytest.raises(OptionError, match=f"^{name} must be .*, not 'lots'") as raised:
            function("model", **{name: "lots"})
        assert raised.value.option == name

        config.write_text(f"{name}: lots")
        for words in ([flag(name), "lots"], ["--config", str(config)]):
            assert main([verb, "model", *words]) == 2
            assert capsys.readouterr().err == f"error: {flag(name)} {raised.value.problem}\n"


@pytest.mark.parametrize(("name", "value"), [("size", "85"), ("size", "1,5GB"), ("max_memory", "16"), ("time", "20")])
def test_a_size_or_a_time_needs_its_unit(name, value, capsys):
    assert main(["compress", "model", flag(name), value, "--out", "never"]) == 2
    assert capsys.readouterr().err.startswith(f"error: {flag(name)} ")


def test_the_command_passes_on_only_what_was_given(tmp_path):
    (config := tmp_path / "run.yaml").write_text("steps: null\nsparsity:\nbatch-size: 4\nmethod: Wanda")
    command = parse(["prune", "model", "--config", str(config), "--out", "small"])
    assert command.keywords == {"batch_size": 4, "method": "wanda", "out": "small"}


@pytest.mark.parametrize("config", SAVED, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_every_stored_config_is_a_command(config):
    verb = config.read_text(encoding="utf-8").partition("verb: ")[2].split()[0]
    assert parse([verb, "--config", str(config), "--out", "again"]).keywords["seed"] == 42


def test_a_dataclass_under_one_of_our_steps_is_still_checked():
    @dataclasses.dataclass(kw_only=True)
    class Gentle(Prune):
        patience: int = 1

    assert (Gentle(keep="0.9").keep, Gentle(keep=0.9, patience="3").patience) == (0.9, 3)
    with pytest.raises(OptionError, match="keep must be above 0 and at most 1"):
        Gentle(keep=90)


def messages(tree):
    "Each piece of text inside a `raise` or a call of `log`."
    for node in ast.walk(tree):
        if isinstance(node, ast.Raise) or isinstance(node, ast.Call) and ast.unparse(node.func).startswith("log."):
            yield from (part for part in ast.walk(node) if isinstance(getattr(part, "value", None), str))


def test_no_message_holds_a_flag_that_a_caller_in_python_could_not_use():
    flags = re.compile(
        r"--(no-)?(" + "|".join(flag(name)[2:] for verb in VERBS.values() for name in verb.keywords) + r")\b"
    )
    assert [part.value for part in messages(ast.parse("raise E(f'{a} --seq-len')")) if flags.search(part.value)]
    files = [file for file in Path(entrenar.__file__).parent.rglob("*.py") if file.name != "cli.py"]
    texts = [(file.name, part.value) for file in files for part in messages(ast.parse(file.read_bytes()))]
    assert [(name, text) for name, text in texts if flags.search(text)] == [], "Write the option with errors.spell."
