"""Embedders and classifiers through several verbs in a row, and the slips that users make on the way."""

from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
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
    stages = [modules.Transformer(save("bare", "embedding")), modules.Pooling(32, pooling), modules.Dense(32, size)]
    SentenceTransformer(modules=stages).save(name, create_model_card=False)
    return name


def vectors(name):
    return SentenceTransformer(name).encode(TEXTS)


def test_merged_embedders_keep_the_modules_of_the_first():
    run = entrenar.merge([save_embedder("first"), save_embedder("second", "mean")], TEXTS, "merged")

    np.testing.assert_allclose(vectors("merged"), vectors("first"), atol=1e-5)  # their encoders are the same
    assert any("1_Pooling/config.json" in note for note in run.report["notes"])
    with pytest.raises(entrenar.EntrenarError, match="vectors of 16 numbers"):
        entrenar.merge(["first", save_embedder("narrow", size=8)], out="never")


def test_an_embedders_adapter_merges_as_training_merged_it():
    entrenar.distill(save_embedder("teacher"), TEXTS, "lora", student=save_embedder("base"), finetune="lora", steps=2)

    run = entrenar.merge([Path("lora/adapter")], TEXTS, "merged")

    np.testing.assert_allclose(vectors("merged"), vectors("lora"), atol=1e-5)
    assert run.report["after"]["cosine"] == pytest.approx(1)
