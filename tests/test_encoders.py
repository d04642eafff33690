"""Embedders and classifiers through several verbs in a row, and the slips that users make on the way."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import entrenar
from entrenar.testing import tiny_model, tiny_wordpiece

PAIRS = [
    (f"{animal} {place}?", f"A {animal} is by the {place}.")
    for animal in ("cat", "dog", "owl")
    for place in ("barn", "lake", "wood", "town")
]
TEXTS = [text for _, text in PAIRS]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")  # these take most of a tiny run's time


def save(name, task, **config):
    tiny_model("bert", task, initializer_range=0.2, num_hidden_layers=2, **config).save_pretrained(name)
    tiny_wordpiece().save_pretrained(name)
    return name


def save_embedder(name, pooling="cls", size=16):
    torch.manual_seed(0)
    stages = [modules.Transformer(save("bare", "embedding")), modules.Pooling(32, pooling), modules.Dense(32, size)]
    SentenceTransformer(modules=stages).save(name, create_model_card=False)
    return name


def vectors(name):
    return SentenceTransformer(name).encode(TEXTS)


def test_merged_embedders_keep_their_modules_and_must_share_them():
    entrenar.merge([save_embedder("first"), save_embedder("second")], TEXTS, "merged")

    np.testing.assert_allclose(vectors("merged"), vectors("first"), atol=1e-5)  # their encoders are the same
    for other in (save_embedder("mean", "mean"), save_embedder("narrow", size=8)):
        with pytest.raises(entrenar.EntrenarError, match="pooling or dense layers differ|vectors of 16 numbers"):
            entrenar.merge(["first", other], out="never")


def test_an_embedders_adapter_merges_as_training_merged_it():
    entrenar.distill(save_embedder("teacher"), TEXTS, "lora", student=save_embedder("base"), finetune="lora", steps=2)

    run = entrenar.merge([Path("lora/adapter")], TEXTS, "merged")

    np.testing.assert_allclose(vectors("merged"), vectors("lora"), atol=1e-5)
    assert run.report["after"]["cosine"] == pytest.approx(1)


@pytest.mark.parametrize("problem_type", [None, "regression", "multi_label_classification"])
def test_a_packed_classifier_scores_in_cross_encoder(problem_type):
    bare = save("bare", "classification", num_labels=3, problem_type=problem_type)
    CrossEncoder(bare, activation_fn=torch.nn.Tanh()).save("original", create_model_card=False)

    entrenar.quantize("original", TEXTS, "packed", bits=8, group_size=32, method="rtn")

    np.testing.assert_allclose(*(CrossEncoder(name).predict(PAIRS) for name in ("packed", "original")), atol=0.1)


def test_a_head_on_an_embedder_leaves_its_modules_behind():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(save_embedder("embedder"), num_labels=1)

    run = entrenar.prune(model, TEXTS, "pruned", method="magnitude")

    assert run.report["task"] == "reranking" and not Path("pruned/modules.json").exists()


def test_a_bart_classifier_keeps_its_end_token():
    tiny_model("bart", "classification", num_labels=3, init_std=0.2).save_pretrained("bart")
    (tokenizer := tiny_wordpiece()).save_pretrained("bart")  # its [SEP] has the id of BART's end token
    rows = [{"premise": first[: 1 + n], "hypothesis": second} for n, (first, second) in enumerate(PAIRS)]

    run = entrenar.compress(
        "bart", [text[::-1] for text in TEXTS], "small", eval_data=rows, keep=0.7, steps=2, calibration_samples=2
    )

    inputs = tokenizer(*zip(*(row.values() for row in rows), strict=True), padding=True, return_tensors="pt")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    p, q = (load(name)(inputs.input_ids, inputs.attention_mask).logits.log_softmax(1) for name in ("bart", "small"))
    assert run.report["after"]["kl"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), abs=1e-4)
    assert run.report["after"]["parameters"] < run.report["before"]["parameters"]


def test_a_rerankers_training_is_told_in_its_own_units(monkeypatch):
    shown = []
    monkeypatch.setattr("entrenar.console.Progress.advance", lambda _, count=1, status="": shown.append(status))
    monkeypatch.setattr("entrenar.steps.precision.PrecisionCheck.LARGE", -1)  # so that any damage gets a note
    rows = [{"query": query, "passage": passage} for query, passage in PAIRS]

    run = entrenar.distill(
        save("ranker", "reranking", num_labels=1), rows, steps=1, finetune="qlora", teacher_precision="int8"
    )

    assert {"teacher_precision_divergence", "qlora_base_divergence", "merge_drift_divergence"} <= run.report[
        "training"
    ].keys()
    assert "KL" not in str(run) and "half the squared error" in " ".join(run.report["notes"])
    assert any("texts/s" in status for status in shown)


def test_pairs_may_be_tuples():
    model, scored = save("ranker", "reranking", num_labels=1), [(*pair, n / 7) for n, pair in enumerate(PAIRS)]
    named = [dict(zip(("sentence1", "sentence2", "score"), row, strict=True)) for row in scored]

    ours, theirs = (entrenar.describe_data(rows, CrossEncoder(model)).report for rows in (scored, named))

    assert ours["first_records"] == theirs["first_records"] and ours["model_reads"] == theirs["model_reads"]
    assert ours["first_records"][1] == [["text", PAIRS[1][0]], ["pair", PAIRS[1][1]], ["label", str(1 / 7)]]
    with pytest.raises(entrenar.EntrenarError, match="record 1"):  # a model of running text would lose the second
        entrenar.describe_data(PAIRS, save("masked", "masked"))


def test_an_embedder_reads_a_squad_file_and_not_its_titles():
    paragraphs = [{"context": text, "qas": [{"id": "1", "question": query, "answers": []}]} for query, text in PAIRS]
    Path("squad.json").write_text(json.dumps({"data": [{"title": "Where animals are", "paragraphs": paragraphs}]}))
    model = SentenceTransformer(save_embedder("embedder"), prompts={"query": "q: "})

    report = entrenar.describe_data("squad.json", model).report

    assert report["records"] == len(PAIRS) and report["first_records"][0] == [["text", PAIRS[0][0]], ["pair", TEXTS[0]]]
    assert "q : cat barn" in report["model_reads"][0][0][0]


def test_slips_with_onnx_say_what_to_do():
    with pytest.raises(entrenar.EntrenarError, match='bert with Dense after its pooling. Pass format="onnx"'):
        entrenar.export(save_embedder("embedder"), out="model.onnx")
    entrenar.export("embedder", out="out", format="onnx", type="f32")
    assert "a vector for each token" in Path("out/README.md").read_text()
    with pytest.raises(entrenar.EntrenarError, match="holds an ONNX file and no safetensors"):
        entrenar.prune("out", TEXTS)

    Path("out/2_Dense/mine.txt").write_text("Not the model's.")
    entrenar.prune(save("other", "classification"), TEXTS, "out", method="magnitude", overwrite=True)
    assert [path.name for path in Path("out").glob("[1-9o]*/**/*")] == ["mine.txt"]
    assert not Path("out/onnx").exists() and not Path("out/1_Pooling").exists()


def test_a_trimmed_model_is_refused_beside_its_original():
    entrenar.prune(save("whole", "classification"), TEXTS, "trimmed", method="vocabulary", sparsity=0.5)
    with pytest.raises(entrenar.EntrenarError, match="its own report compares them"):
        entrenar.evaluate("trimmed", TEXTS, against="whole")


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_a_classifier_with_a_decoder_is_calibrated(family):
    tiny_model(family, "classification", num_labels=3).save_pretrained(family)
    tiny_wordpiece().save_pretrained(family)

    entrenar.quantize(family, PAIRS, "packed", bits=8, group_size=32, samples=2)

    inputs = tiny_wordpiece()(TEXTS, padding=True, return_token_type_ids=False, return_tensors="pt")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    ours, theirs = (load(name)(**inputs).logits for name in ("packed", family))
    assert 0 < (ours - theirs).norm() < 0.05 * theirs.norm()


def test_the_onnx_folder_of_a_packed_model_does_not_claim_to_be_packed():
    entrenar.quantize(save("original", "classification"), TEXTS, "packed", bits=8, group_size=32, method="rtn")
    entrenar.export("packed", out="out", format="onnx", type="f32")
    assert ["quantization_config" in Path(name, "config.json").read_text() for name in ("packed", "out")] == [
        True,
        False,
    ]
