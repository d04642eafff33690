"""Goals, from the call to the saved file. Times are pretended, so that no test depends on the machine's speed."""

import json
import random
import shutil
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import entrenar
from entrenar.cli import main
from entrenar.errors import GoalError
from entrenar.evaluation.cost import weight_bytes
from entrenar.evaluation.prose import prose_examples
from entrenar.formats.base import FORMATS, Format
from entrenar.models.anatomy import block_parameters
from entrenar.models.memory import empty_model
from entrenar.steps.evaluate import compare_artifacts
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer, trained_tokenizer

TEXT = [sample_text(8000)]
REVIEWS = [{"text": line, "label": len(line) % 2} for line in sample_text(12_000).splitlines() if line.strip()]
QUICK = {"seq_len": 32, "calibration_samples": 16, "calibration_seq_len": 32, "max_windows": 2, "steps": 2}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("goals") / "llama", initializer_range=0.1)


def chosen(run):
    (row,) = [row for row in run.report["goal"]["candidates"] if row["chosen"]]
    return row


def pretending(format, seconds):
    "A runtime in which a model takes `seconds` of it."

    def times(artifacts, *_):
        return [seconds(empty_model(one.config)) for one in artifacts]

    return patch.object(FORMATS[format], "times", times)


@pytest.mark.parametrize(("size", "is_pruned"), [(120_000, False), (50_000, True)])
def test_a_folder_spends_bits_first_and_is_as_large_as_predicted(llama, size, is_pruned):
    run = entrenar.compress(llama, TEXT, size=size, group_size=32, **QUICK)
    assert 0.9 * chosen(run)["bytes"] < weight_bytes(run.folder) <= chosen(run)["bytes"] <= size
    assert ("pruning" in run.report) == is_pruned and run.report["goal"]["met"]
    stock = AutoModelForCausalLM.from_pretrained(run.folder).config
    assert block_parameters(empty_model(stock)) == round(chosen(run)["keep"] * block_parameters(tiny_model()))
    assert chosen(run)["words"] in " ".join(repr(run).split())
    assert "damage against their size" in (run.folder / "report.html").read_text()


@pytest.mark.timed
def test_an_onnx_file_meets_a_size_and_a_speed_together():
    model = tiny_model("bert", "classification", hidden_size=64, intermediate_size=256, num_hidden_layers=2)
    with pretending("onnx", lambda one: 10_000 + block_parameters(one)):
        run = entrenar.compress(
            model, REVIEWS, tokenizer=tiny_tokenizer(), format="onnx", size="150kB", speedup=1.8, **QUICK
        )
    size = (run.folder / "onnx/model.onnx").stat().st_size
    assert 0.95 * chosen(run)["bytes"] < size <= 150_000
    assert 10_000 + block_parameters(model) >= 1.8 * (10_000 + run.report["after"]["block_parameters"])


def test_a_speed_in_llama_cpp_is_timed_there(llama):
    if not shutil.which("llama-bench"):
        pytest.skip("needs llama.cpp")
    plan = entrenar.compress(llama, TEXT, format="gguf", keep=0.5, dry_run=True, **QUICK)
    assert plan.report["speedup"] > 0
    with patch("shutil.which", return_value=None), pytest.raises(entrenar.EntrenarError, match="llama-bench"):
        entrenar.compress(llama, TEXT, format="gguf", speedup=2, **QUICK)


def test_max_loss_gives_the_smallest_model_within_a_metric_of_ones_own(llama):
    def depth(model, tokenizer):
        return 96 + model.config.num_hidden_layers

    run = entrenar.compress(
        llama, TEXT, max_loss="1.5%", metric=depth, shrink=["blocks"], bits=8, **QUICK | {"steps": 0}
    )
    assert run.model.config.num_hidden_layers == 3 and "a loss of 1.00% in depth" in run.report["goal"]["sentence"]


@pytest.mark.timed
def test_a_missed_goal_exits_2_and_keeps_the_model(llama, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(TEXT[0], encoding="utf-8")
    flags = [word for name, value in QUICK.items() for word in (f"--{name.replace('_', '-')}", str(value))]

    def seconds(artifacts, *_):  # the real file is slower than its stand-ins
        return [9 if str(tmp_path / "o") in str(one.location) else one.config.num_hidden_layers for one in artifacts]

    with patch.object(FORMATS["transformers"], "times", seconds):
        assert (
            main(["compress", llama, "--speedup", "1.8", "--data", str(text), "--out", str(tmp_path / "o"), *flags])
            == 2
        )
    assert "missed: 0.44 times as fast" in capsys.readouterr().err
    assert entrenar.Run.open(tmp_path / "o").model.config.num_hidden_layers == 2


def test_an_interrupted_search_resumes_to_the_same_file_and_its_config_repeats_it(llama, tmp_path):
    class Interrupt:
        def on_step(self, trainer):
            raise KeyboardInterrupt

    (text := tmp_path / "text.txt").write_text(TEXT[0], encoding="utf-8")
    options = {"size": "36kB", "format": "gguf", **QUICK}
    with pytest.raises(KeyboardInterrupt):
        entrenar.compress(llama, text, tmp_path / "cut", callbacks=[Interrupt()], **options)
    with patch("entrenar.goals.search.run_trials", side_effect=AssertionError("the trials were run again")):
        entrenar.compress(llama, text, tmp_path / "cut", resume=True, **options)
    assert main(["compress", "--config", str(tmp_path / "cut/run_config.yaml"), "--out", str(tmp_path / "whole")]) == 0
    first, second = ((tmp_path / name / "model.gguf").read_bytes() for name in ("cut", "whole"))
    assert first == second and len(first) <= 36_000
    assert json.loads((tmp_path / "cut/report.json").read_text())["export"]["file"] == str(tmp_path / "cut/model.gguf")
    assert not (tmp_path / "cut/checkpoints").exists()


def test_time_sizes_the_training(llama):
    def steps(time):
        options = {name: value for name, value in QUICK.items() if name != "steps"}
        with patch("entrenar.pipeline.clock.measure_pace", return_value=(2e-5, 1e-11)):
            return entrenar.compress(llama, TEXT, keep=0.6, time=time, evaluate=False, **options).report["training"][
                "steps"
            ]

    assert 4 <= steps("8h") < steps("14h") < 200


def test_a_trimmed_vocabulary_counts_towards_a_size():
    tokenizer = trained_tokenizer("BPE")
    model, text = (
        tiny_model("gpt2", vocab_size=len(tokenizer), num_hidden_layers=2),
        [" ".join(random.Random(0).choices(["the", "name", "of", "value", "is", "a", "name."], k=1600))],
    )
    with pytest.raises(GoalError, match="add trim_vocabulary=True"):
        entrenar.compress(model, text, tokenizer=tokenizer, size="45kB", **QUICK)
    run = entrenar.compress(model, text, tokenizer=tokenizer, size="45kB", vocabulary_size=300, **QUICK)
    assert weight_bytes(run.folder) <= 45_000 and len(run.tokenizer) == 300


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"size": "0MB"}, "size must be above 0"),
        ({"speedup": "fast"}, "speedup must be a finite number"),
        ({"size": "1GB"}, "as they are"),
        ({"size": "1GB", "format": "gguf"}, "as they are"),
        ({"size": "40kB", "keep": 0.9}, "with keep 0.9 the smallest file"),
        ({"speedup": 500}, "cannot reach speedup 500"),
        ({"size": "60kB", "time": "0.01s"}, "the run needs about"),
        ({"size": "60kB", "type": "q8_0", "format": "gguf"}, "not both"),
        ({"size": "60kB", "type": "q4_0", "format": "gguf"}, "not both"),
    ],
)
def test_a_hopeless_goal_is_refused_before_any_data_is_written(llama, tmp_path, goal, message):
    with pytest.raises(entrenar.EntrenarError, match=message):
        entrenar.compress(llama, out=tmp_path / "never", **goal)
    assert not (tmp_path / "never").exists()


def test_a_size_that_leaves_no_room_for_a_loss_is_refused_before_training(llama):
    with pytest.raises(GoalError, match="leave no room"):
        entrenar.compress(llama, TEXT, size="50kB", max_loss="0.1%", **QUICK)


@pytest.mark.timed
def test_a_missed_goal_leaves_its_model_and_prints_its_report(llama, tmp_path, capsys):
    out, text = tmp_path / "missed", tmp_path / "text.txt"
    text.write_text(TEXT[0], "utf-8")
    flags = [word for name, value in QUICK.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    with pretending("transformers", lambda model: 1 if out.exists() else block_parameters(model)):  # once work begins
        status = main(["compress", str(llama), "--speedup", "2", "--data", str(text), "--out", str(out), *flags])
    said = capsys.readouterr()
    assert status == 2 and "missed: 1.00 times as fast, for 2" in said.out and "busy machine" in said.err
    assert AutoModelForCausalLM.from_pretrained(out).num_parameters() < tiny_model().num_parameters()


@pytest.mark.timed
def test_a_type_binds_a_goal_even_if_it_is_the_formats_default(llama):
    with pretending("gguf", block_parameters):
        run = entrenar.compress(llama, TEXT, speedup=1.5, format="gguf", type="q8_0", **QUICK)
    assert all("q8_0" in row["words"] for row in run.report["goal"]["candidates"])
    assert run.report["export"]["type"] == "q8_0"


@pytest.fixture
def own_format():
    "A format from outside the package: float16, or int8 with a scale for each row. Its `size` forgets the header."

    def build(config):
        return getattr(transformers, config.architectures[0])(config)

    def pack(model, type):
        tensors = {name: weight.detach().half() for name, weight in model.named_parameters()}
        for name, weight in model.named_parameters():
            if type == "int8" and weight.ndim == 2:
                scale = weight.detach().abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
                tensors |= {name: (weight.detach() / scale).round().to(torch.int8), f"{name}.scale": scale}
        return tensors

    class RowScaled(Format):
        name, file_name, types = "rowscaled", "model.rows.safetensors", ("int8", "float16")

        def size(self, artifact, type):
            with torch.device("meta"):
                return sum(tensor.nbytes for tensor in pack(build(artifact.config), type).values())

        def write(self, artifact, place, type):
            save_file(pack(artifact.read(), type), place)
            return {"type": type}

        def load(self, artifact, dtype="auto"):
            model, tensors = build(artifact.config), load_file(artifact.location)
            for name, weight in model.named_parameters():
                weight.data = tensors[name].float() * tensors.get(f"{name}.scale", 1)
            return model.eval()

    yield RowScaled.name
    del FORMATS.members[RowScaled.name]


@pytest.mark.parametrize(
    ("asked", "type", "is_pruned"),
    [
        ({}, "int8", False),
        ({"size": "80kB"}, "int8", False),
        ({"size": "48kB"}, "int8", True),
        ({"max_loss": "30%"}, "int8", True),
    ],
)
def test_a_format_of_ones_own_serves_a_goal(llama, own_format, asked, type, is_pruned):
    run = entrenar.compress(llama, TEXT, format=own_format, **asked, **QUICK | {"steps": 0})
    size = (run.folder / "model.rows.safetensors").stat().st_size
    assert size == run.report["after"]["bytes"] <= {"80kB": 80_000, "48kB": 48_000}.get(asked.get("size"), size)
    assert run.report["export"]["type"] == type and ("pruning" in run.report) == is_pruned
    assert run.model.num_parameters() == run.report["after"]["parameters"] and run.report["after"]["kl"] > 0


def test_a_loss_is_chosen_on_other_text_than_it_is_judged_on_and_the_worse_text_counts(llama):
    with patch("entrenar.goals.loss.compare_artifacts", wraps=compare_artifacts) as compare:
        report = entrenar.compress(llama, TEXT, max_loss="50%", shrink=["blocks"], **QUICK | {"steps": 0}).report
    on_data, on_prose = ({tuple(row.input_ids) for row in call.args[2]} for call in compare.call_args_list[:2])
    context = compare.call_args.args[3]
    judged = [*context.evaluation, *prose_examples(context.original.task, tiny_tokenizer(), 32)]
    assert on_data and on_prose and not (on_data | on_prose) & {tuple(row.input_ids) for row in judged}
    losses = [report["after"][key] / report["before"][key] - 1 for key in ("perplexity", "prose_perplexity")]
    assert f"a loss of {max(losses):z.2%}" in report["goal"]["sentence"]
