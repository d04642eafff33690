"""Embedders and rerankers as GGUF, in the real llama.cpp against sentence-transformers."""

import os
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from llama_cpp import AWKWARD_TEXT, their_ids
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from test_llama_cpp import llama_cpp_is_installed, with_normalizer  # noqa: F401
from tokenizers import processors
from transformers import AutoTokenizer

import entrenar
from entrenar.artifact import Artifact
from entrenar.console import collect_warnings
from entrenar.formats.gguf_file import GGUF, write_gguf
from entrenar.formats.gguf_runtime import _serving, in_llama_cpp
from entrenar.models.loading import load_config
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer, tiny_wordpiece, trained_tokenizer

PROSE = " ".join(re.sub(r"[*=-]{2,}", "", sample_text(9000)).split())  # Unigram cuts such runs in ways that tie
TEXTS = [PROSE[start : start + 60] for start in range(0, 6000, 60)]
WIDE = {"hidden_size": 64, "max_position_embeddings": 640, "num_hidden_layers": 3}
MODERN = {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2, "head_dim": 16}
GEMMA = {"use_bidirectional_attention": True, "query_pre_attn_scalar": 8, "num_hidden_layers": 4}
ONE_SEGMENT, PLAIN = {"type_vocab_size": 1}, {"bias": False, "activation_function": torch.nn.Identity()}


def framed(tokenizer, single, pair=None):
    special = [(token, tokenizer.convert_tokens_to_ids(token)) for token in tokenizer.all_special_tokens]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, pair, special)
    tokenizer.chat_template, tokenizer.pad_token = None, tokenizer.pad_token or tokenizer.unk_token
    return tokenizer


def roberta(tokenizer):
    return framed(tokenizer, "<s> $A </s>", "<s> $A </s> </s> $B </s>")


def without_segments():
    tokenizer = tiny_wordpiece()
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    return tokenizer


def modern():
    return framed(tiny_tokenizer(), "<s> $A </s>", "<s> $A </s> $B </s>")


EMBEDDERS = {  # the family's settings, its tokenizer, and the modules after it
    "bert": ({}, tiny_wordpiece, lambda: [Pooling(64), Normalize()]),
    "xlm-roberta": (ONE_SEGMENT, lambda: roberta(trained_tokenizer("Unigram")), lambda: [Pooling(64, "cls")]),
    "roberta": (ONE_SEGMENT, lambda: roberta(tiny_tokenizer()), lambda: [Pooling(64)]),
    "modernbert": (MODERN, modern, lambda: [Pooling(64, "cls")]),
    "qwen3": ({}, lambda: framed(tiny_tokenizer(), "$A <pad>"), lambda: [Pooling(64, "lasttoken"), Normalize()]),
    "gemma3_text": (
        GEMMA,
        lambda: framed(with_normalizer(prefix=False), "<s> $A </s>"),
        lambda: [Pooling(64), Dense(64, 96, **PLAIN), Dense(96, 64, **PLAIN), Normalize()],
    ),
}
RERANKERS = {
    "bert": ({}, without_segments),
    "xlm-roberta": EMBEDDERS["xlm-roberta"][:2],
    "modernbert": (MODERN | {"classifier_pooling": "mean"}, modern),
    "qwen3": ({}, lambda: framed(tiny_tokenizer(), "$A", "$A $B")),
}


def saved(folder, family, task, settings, tokenizer):
    "A tiny model whose every weight, bias and norm shows in its output."
    model = tiny_model(family, task, vocab_size=len(tokenizer), **WIDE | settings)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += (0.15 if parameter.ndim > 1 else 0.1) * torch.randn(parameter.shape, generator=generator)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def embedder(folder, family):
    settings, tokenizer, after = EMBEDDERS[family]
    torch.manual_seed(0)
    encoder = Transformer(saved(folder, family, "embedding", settings, tokenizer()))
    SentenceTransformer(modules=[encoder, *after()], device="cpu").save(str(folder), create_model_card=False)
    return str(folder)


def reranker(folder, family):
    settings, tokenizer = RERANKERS[family]
    return saved(folder, family, "reranking", settings | {"num_labels": 1}, tokenizer())


def texts_of(tokenizer, *lengths):
    "The starts of the prose that have these many tokens, before any special ones."
    ends = tokenizer(PROSE, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    return [PROSE[: ends[length - 1][1]].strip() for length in lengths]


def serving(file, *arguments):
    return _serving(["-m", file, "-b", 640, "-ub", 640, "-c", 640, "-np", 1, "-t", 1, "--no-warmup", *arguments])


def their_scores(server, passages):
    results = server.ask("/rerank", {"query": "why", "documents": passages})["results"]
    return torch.tensor([result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])])


def exported(folder, kind, data):
    "The file, and the weights that it was meant to hold."
    options = {} if kind == "f16" else {"data": data, "samples": 4}
    return entrenar.export(folder, out=Path(folder) / "model.gguf", type=kind, evaluate=False, **options)


def cases(families, usual):
    "The quick tests run every family in f16, and one of them calibrated."
    kinds = [(family, kind) for family in families for kind in ("f16", "q4_k_m")]
    return [pytest.param(*case, marks=[pytest.mark.sweep] * (case[1] != "f16" and case[0] != usual)) for case in kinds]


@pytest.mark.parametrize(("family", "kind"), cases(EMBEDDERS, "bert"))
def test_llama_cpp_gives_the_same_ids_and_vectors(family, kind, tmp_path):
    run, stock = exported(folder := embedder(tmp_path, family), kind, TEXTS), SentenceTransformer(folder)
    assert (run.report["export"]["method"] == "gptq") == (kind != "f16")
    texts = texts_of(stock.tokenizer, 10, 598)
    original = stock.encode(texts)
    if kind != "f16":
        stock[0].auto_model.load_state_dict(run.model.state_dict())
    with serving(run.file, "--embeddings") as server:
        for text in texts:
            theirs = server.ask("/tokenize", {"content": text, "add_special": True})["tokens"]
            assert theirs == stock.tokenizer(text).input_ids
        norm = 2 if isinstance(stock[-1], Normalize) else -1
        vectors = [server.ask("/embedding", {"content": text, "embd_normalize": norm})[0] for text in texts]
    for reference, limit in [(stock.encode(texts), 0.005 if kind == "f16" else 0.05), (original, 0.4)]:
        errors = np.linalg.norm([reply["embedding"][0] for reply in vectors] - reference, axis=1)
        assert (errors < limit * np.linalg.norm(reference, axis=1)).all(), errors / np.linalg.norm(reference, axis=1)
    assert GGUF().size(Artifact.of(folder), kind) - run.file.stat().st_size in (0, 32) or kind != "f16"


@pytest.mark.parametrize(("family", "kind"), cases(RERANKERS, "xlm-roberta"))
def test_llama_cpp_gives_the_same_scores(family, kind, tmp_path):
    pairs = [{"query": text[:15], "passage": text} for text in TEXTS]
    run, stock = exported(folder := reranker(tmp_path, family), kind, pairs), CrossEncoder(folder)
    if kind != "f16":
        stock.model.load_state_dict(run.model.state_dict())
    passages = texts_of(stock.tokenizer, 5, 40, 593)
    meant = torch.tensor(stock.predict([("why", text) for text in passages], activation_fn=torch.nn.Identity()))
    with serving(run.file, "--reranking") as server:
        scores = their_scores(server, passages)
    scores, limit = scores.logit() if family == "qwen3" else scores, 0.01 if kind == "f16" else 0.08
    torch.testing.assert_close(scores, meant, atol=limit, rtol=0)
    assert meant.std() > 0.02
    with in_llama_cpp(run.file, load_config(folder), 620, torch.device("cpu")) as model:  # as a report runs it
        inputs = stock.tokenizer(["why"] * 3, passages, padding=True, return_tensors="pt")
        torch.testing.assert_close(model(**inputs).logits[:, 0], scores, atol=limit, rtol=0)


def test_a_causal_reranker_scores_as_cross_encoder_does(tmp_path):
    (
        tokenizer := tiny_tokenizer()
    ).chat_template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}"
    stages = [
        Transformer(saved(tmp_path, "qwen3", "causal", {}, tokenizer), transformer_task="text-generation"),
        LogitScore(70, 80),
    ]
    stock = CrossEncoder(modules=stages, prompts={"query": "Is it so?"}, default_prompt_name="query", device="cpu")
    stock.save(str(tmp_path), create_model_card=False)
    run, passages = exported(tmp_path, "f16", None), texts_of(tokenizer, 5, 40, 590)
    assert GGUF().size(Artifact.of(tmp_path), "f16") - run.file.stat().st_size in (0, 32)
    with serving(run.file, "--reranking") as server:
        scores = their_scores(server, passages).logit()
    meant = torch.tensor(stock.predict([("why", text) for text in passages], activation_fn=torch.nn.Identity()))
    torch.testing.assert_close(scores, meant, atol=0.02, rtol=0)
    with in_llama_cpp(run.file, load_config(tmp_path), 64, torch.device("cpu")) as model:  # it is still a causal model
        ids = torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(model(ids).logits, stock[0].auto_model(ids).logits, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.sweep),
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.sweep),
        pytest.param("answerdotai/ModernBERT-base", marks=pytest.mark.sweep),
    ],
)
def test_a_published_tokenizer_gives_the_same_ids(name, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = tiny_model("bert", "embedding", vocab_size=len(tokenizer), num_hidden_layers=1, architectures=["BertModel"])
    with collect_warnings(echo=False) as notes:
        write_gguf(model, tokenizer, file := tmp_path / "model.gguf")
    assert (their_ids(file, "한국어") != tokenizer("한국어").input_ids) == ("Korean" in str(notes))
    text = sample_text(3000) + AWKWARD_TEXT
    assert their_ids(file, text) == tokenizer(text).input_ids


def test_a_goal_is_met_and_measured_in_llama_cpp_and_its_folder_is_evaluated(tmp_path):
    folder, out = embedder(tmp_path / "original", "bert"), tmp_path / "small"
    report = entrenar.compress(folder, TEXTS, out, size="240kB", format="gguf", steps=0).report
    assert 230_000 < report["after"]["bytes"] == (out / "model.gguf").stat().st_size <= 240_000
    assert report["protocol"]["runtime"]["name"] == "llama.cpp" and 0.98 < report["after"]["cosine"] < 1
    assert "llama-embedding --model" in (out / "README.md").read_text()
    with patch.dict(os.environ, PATH=""):
        simulated = entrenar.evaluate(out, TEXTS[:30], against=folder).report
    assert "simulated" in simulated["protocol"]
    assert simulated["after"]["cosine"] == pytest.approx(report["after"]["cosine"], abs=0.005)
    with pytest.raises(entrenar.EntrenarError, match="is not a reranking model"):
        entrenar.evaluate(
            (out / "model.gguf").rename(tmp_path / "a.gguf"), against=reranker(tmp_path / "other", "bert")
        )
