"""Low-bit GGUF files, beside those of llama-quantize and in the real llama.cpp."""

import re
import sys
from pathlib import Path

import pytest
from test_llama_cpp import (
    favourite_text,
    llama_cpp_is_installed,  # noqa: F401 (a fixture)
    opinionated,
)

from entrenar.formats.gguf_file import read_gguf, write_gguf
from entrenar.formats.gguf_types import FILE_TYPES, file_shapes, usual_types
from entrenar.formats.gguf_writer import data_size
from entrenar.quantization.codebooks import GGUF_TYPES
from entrenar.testing import tiny_model, tiny_tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from llama_cpp import run, stock_perplexity, their_perplexity

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
MODELS = {
    "wide": ("llama", WIDE | {"num_hidden_layers": 3}),
    "narrow and deep": ("llama", {"intermediate_size": 256, "num_hidden_layers": 17, "tie_word_embeddings": True}),
    "fused": ("gpt2", {"n_embd": 256, "n_inner": 256, "n_layer": 3}),
    "mixture": ("mixtral", WIDE | {"num_hidden_layers": 1, "num_local_experts": 8, "sliding_window": None}),
}


def types_planned(file, file_type):
    "By a dry run, since the IQ types would need an importance matrix."
    printed = run("llama-quantize", "--dry-run", file, file_type, 1).stderr
    rows = re.findall(r"\] (\S+) +- \[.*?type = +(\w+),(?:.*?MiB \((\w+)\))?", printed.replace("\nwarning", " warning"))
    return {name: (new or old).lower() for name, old, new in rows}


@pytest.mark.parametrize("case", MODELS)
def test_no_type_is_larger_than_llama_quantizes(case, tmp_path):
    family, overrides = MODELS[case]
    write_gguf(model := tiny_model(family, **overrides), tiny_tokenizer(), tmp_path / "f16.gguf", "f16")
    shapes = file_shapes(model)
    for file_type in sorted({*FILE_TYPES} - {"f16", "q8_0", "q4_0"}):
        theirs = types_planned(tmp_path / "f16.gguf", file_type)
        ours, theirs = (data_size(shapes, types) for types in (usual_types(model, file_type), theirs))
        assert 0.88 * theirs < ours <= theirs, file_type


def test_llama_cpp_and_our_reader_decode_every_block_type_alike(tmp_path):
    model, tokenizer = opinionated("llama", **WIDE, num_hidden_layers=3), tiny_tokenizer()
    types = usual_types(model, "q8_0")
    matrices = [name for name, kind in types.items() if kind == "q8_0"]
    types |= dict(zip(matrices, [*GGUF_TYPES, "bf16"], strict=False))
    assert {*types.values()} == {"f32", "bf16", *GGUF_TYPES}
    write_gguf(model, tokenizer, path := tmp_path / "model.gguf", types=types)
    text = favourite_text(read := read_gguf(path, model.config), tokenizer)
    assert their_perplexity(path, text, 64, 4) == pytest.approx(
        stock_perplexity(read, tokenizer, text, 64, 4), rel=0.05
    )
