"""Wrappers on data with pictures: each verb's result loads in the stock class, sees, and has the towers that it had.

test_families.py runs every verb on them with text alone.
"""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from simulated_gpu import simulated_gpu
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText

import entrenar
from entrenar.artifact import Artifact
from entrenar.calibration.inputs import model_calls
from entrenar.calibration.recording import record
from entrenar.cli import main
from entrenar.data.collator import DistillationCollator
from entrenar.distillation.cache import row_keys
from entrenar.errors import DataError, ModelError
from entrenar.formats.base import FORMATS
from entrenar.goals.shapes import Shapes, Sizes
from entrenar.models import processors
from entrenar.models.processors import load_processor
from entrenar.models.wrappers import towers
from entrenar.options.pruning import BudgetOptions
from entrenar.testing import save_images, save_tiny
from entrenar.tiny_wrappers import WRAPPERS

DATA = "--data data/chats.jsonl --max-windows 2 --batch-size 2 --no-evaluate --out out"
COMMANDS = {
    "quantize": f"quantize model --samples 2 {DATA}",
    "prune 2:4": f"prune model --samples 2 --method sparsegpt --pattern 2:4 --exclude mlp {DATA}",
    "compress": f"compress model --calibration-samples 2 --steps 2 {DATA}",
    "trim": f"prune model --method vocabulary {DATA}",
    "distill": f"distill model --steps 2 {DATA}",
}
QUICK = [("qwen3_vl", "quantize"), ("gemma3", "compress"), ("gemma4", "trim")]
SEEING = [
    family for family in WRAPPERS if family not in ("mistral3", "smolvlm")
]  # their processors need other packages


def chat(paths, answer="Red."):
    parts = [*({"type": "image", "path": str(path)} for path in paths), {"type": "text", "text": "Hue?"}]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = sorted(save_images("data/pictures", 12).rglob("*.png"))
    rows = [chat([file.relative_to("data")] * (n % 3), f"{file.parent.name} {n}") for n, file in enumerate(files)]
    Path("data/chats.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows), encoding="utf-8")
    return files


def save(folder, family, **options):
    "In bfloat16, as published models are."
    model = AutoModelForImageTextToText.from_pretrained(save_tiny(folder, family, **options), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model


def stock_inputs(folder, messages):
    return load_processor(folder).apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")


def corpus_of(artifact, rows):
    return artifact.task.reader.read([{"messages": row} for row in rows], artifact.tokenizer)


@pytest.mark.parametrize(
    ("family", "verb"),
    [pytest.param(f, v, marks=() if (f, v) in QUICK else pytest.mark.sweep) for f in SEEING for v in COMMANDS],
)
def test_a_result_sees_with_the_same_towers_and_processor(family, verb, pictures):
    original = save("model", family)
    unpackable = " --exclude experts" * ((family, verb) == ("qwen3_vl_moe", "quantize"))
    assert main((COMMANDS[verb] + unpackable).split()) == 0
    result, info = AutoModelForImageTextToText.from_pretrained("out", output_loading_info=True)
    assert type(result) is type(original) and not any(info.values())
    for name, tower in towers(original).items():
        assert_close(result.get_submodule(name).state_dict(), tower.state_dict(), rtol=0, atol=0)
    for file in Path("model").glob("*processor_config.json"):
        assert Path("out", file.name).read_bytes() == file.read_bytes()
    red, blue = (result(**stock_inputs("out", chat([file])).to(result.dtype)).logits[0, -1] for file in pictures[::-11])
    assert not torch.equal(red, blue)


@pytest.mark.sweep
@pytest.mark.parametrize("verb", ["quantize", "compress"])
def test_pictures_reach_a_card(verb):
    save("model", "qwen3_vl")
    with simulated_gpu():
        assert main(COMMANDS[verb].replace("--no-evaluate", "").split()) == 0


@pytest.mark.sweep
def test_a_gguf_file_is_measured_on_pictures_with_its_mmproj():
    save("model", "idefics3")
    report = entrenar.export("model", type="q4_0", data="data/chats.jsonl", samples=2, out="out").report
    assert "pictures" in report["protocol"]["simulated"] and 0 < report["after"]["kl"] < 0.01


def test_the_reports_kl_is_that_of_the_stock_models_on_the_pictures(pictures, monkeypatch):
    sharp = {"text_config": {"initializer_range": 0.3}}
    folders = [save_tiny(name, "idefics3", seed=seed, **sharp) for seed, name in enumerate(["model", "other"])]
    rows, looks = [chat(pictures[:1]), chat(pictures[1:3])], []
    monkeypatch.setattr("entrenar.tasks.multimodal.look", lambda *given: looks.append(1) or processors.look(*given))
    report = entrenar.evaluate("other", against="model", data=[{"messages": row} for row in rows]).report
    terms = []
    for row in rows:
        models = map(AutoModelForImageTextToText.from_pretrained, folders)
        p, q = (model(**stock_inputs("model", row)).logits[0, -7:-2, :268].double().log_softmax(1) for model in models)
        terms += (p.exp() * (p - q)).sum(1).tolist()  # at "Red." and its end marker, over the tokenizer's tokens
    assert report["after"]["kl"] == pytest.approx(sum(terms) / len(terms), rel=1e-3)
    assert len(looks) <= 2 * 3


def test_blocks_that_run_alone_get_what_qwen_adds_between_them(pictures):
    artifact = Artifact.of(save_tiny("model", "qwen3_vl"))
    model, rows = artifact.load(), [chat(pictures[:2])]
    batches = corpus_of(artifact, rows).calibration_batches(1, 8, 0, True, 0, None)
    with torch.no_grad():
        recording = record(model, model_calls(model, batches))
        for index in range(4):
            recording.advance(index)
        assert_close(recording.finish(0, recording.hidden[0]).logits, model(**stock_inputs("model", rows[0])).logits)


def test_chats_that_differ_only_in_their_pictures_share_nothing_that_is_stored(pictures):
    artifact = Artifact.of(save_tiny("model", "llava"))
    first, second = (corpus_of(artifact, [chat([file])]) for file in pictures[:2])
    examples = [corpus.examples(64)[0] for corpus in (first, second)]
    assert examples[0].input_ids == examples[1].input_ids and first.fingerprint != second.fingerprint
    assert len(set(row_keys(artifact.task.prepare(DistillationCollator()(examples))))) == 2
    Path("moved.png").write_bytes(pictures[0].read_bytes())
    assert corpus_of(artifact, [chat(["moved.png"])]).fingerprint == first.fingerprint


def test_the_original_describes_a_folder_of_pictures():
    model = save("model", "idefics3", text_config={"initializer_range": 0.3})
    letters = Artifact.of("model").tokenizer("abcdefghijklmnopqrstuvwxyz").input_ids
    model.generation_config.update(suppress_tokens=sorted(set(range(272)) - set(letters)))
    model.save_pretrained("model")
    entrenar.quantize("model", data="data/pictures", seq_len=64, evaluate=False, out="out")
    artifact = Artifact.of("model")
    assert artifact.task.reader.read("out/written.jsonl", artifact.tokenizer).summary["pictures"] == 12
    assert entrenar.describe_data("data/pictures", model="model").report["records"] == 12


def test_a_text_file_beside_each_picture_is_its_caption(pictures):
    artifact = Artifact.of(save_tiny("model", "gemma3"))
    pictures[0].with_suffix(".txt").write_text("Blue.", encoding="utf-8")
    with pytest.raises(DataError, match="has no caption"):
        artifact.task.reader.read("data/pictures", artifact.tokenizer)
    for file in pictures:
        file.with_suffix(".txt").write_text("Noise.", encoding="utf-8")
    example = artifact.task.reader.read("data/pictures", artifact.tokenizer).examples(128)[0]
    assert artifact.tokenizer.decode([label for label in example.labels if label >= 0]) == "Noise.</s>"
    assert len(example.pictures) == 1


def test_a_template_that_reads_only_parts_still_gets_the_text():
    folder = Path(save_tiny("model", "llava"))
    template = (folder / "chat_template.jinja").read_text(encoding="utf-8").replace("m.content is string", "false")
    (folder / "chat_template.jinja").unlink()
    parts_only = template.replace("in m.content", "in m.content if part is mapping")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": parts_only}), encoding="utf-8")
    artifact, rows = Artifact.of(folder), chat([])
    rows[1]["content"] = [{"type": "text", "text": "Red."}]
    assert [corpus_of(artifact, [rows]).examples(64)[0].input_ids] == stock_inputs(folder, rows).input_ids.tolist()


def test_mistrals_towers_can_be_run_apart():
    "Its processor needs torchvision, so the tokens of a 2 x 2 grid are written out here."
    model = Artifact.of(save_tiny("model", "mistral3")).load()
    pixels = dict(
        processors.AutoImageProcessor.from_pretrained("model")(Image.new("RGB", (16, 16), "red"), return_tensors="pt")
    )
    ids = torch.tensor([[260, 260, 261, 260, 260, 262, 9]])
    inputs = processors.with_seen(model, ids, [processors.look(model, pixels | {"input_ids": ids})])
    assert_close(model(**inputs).logits, model(input_ids=ids, **pixels).logits)


def test_a_model_of_text_is_not_taught_or_judged_on_pictures():
    save_tiny("model", "idefics3")
    save_tiny("text", vocab_size=272)
    with pytest.raises((DataError, ModelError), match="text"):
        entrenar.distill("text", student="model", data="data/chats.jsonl", chat_template="student")


def test_the_towers_do_not_count_in_a_files_bits_a_weight():
    artifact = Artifact.of(save_tiny("model", "idefics3"))
    shapes = Shapes(artifact, BudgetOptions(keep=1))
    assert 8.3 < Sizes(shapes, FORMATS["gguf"]).mean_bits(shapes.whole, FORMATS["gguf"].size(artifact, "q8_0")) < 8.7
