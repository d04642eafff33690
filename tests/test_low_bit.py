"""Low-bit GGUF files, beside those of llama-quantize and in the real llama.cpp."""

import sys
from pathlib import Path

import gguf
import pytest
from test_llama_cpp import (
    favourite_text,
    llama_cpp_is_installed,  # noqa: F401 (a fixture)
    opinionated,
)

from entrenar.formats.gguf_file import read_gguf, write_gguf
from entrenar.formats.gguf_types import FILE_TYPES, file_shapes, padded, tensor_size, usual_types
from entrenar.quantization.blocks import BLOCK_TYPES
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


@pytest.mark.parametrize("case", MODELS)
def test_no_type_is_larger_than_llama_quantizes(case, tmp_path):
    family, overrides = MODELS[case]
    write_gguf(model := tiny_model(family, **overrides), tiny_tokenizer(), tmp_path / "f16.gguf", "f16")
    header, shapes = gguf.GGUFReader(tmp_path / "f16.gguf").data_offset, file_shapes(model)
    for file_type in sorted({*FILE_TYPES} - {"f16", "q8_0", "q4_0"}):
        run("llama-quantize", tmp_path / "f16.gguf", theirs := tmp_path / "theirs.gguf", file_type, 1)
        ours = header + sum(
            padded(tensor_size(shapes[name], kind)) for name, kind in usual_types(model, file_type).items()
        )
        assert 0.9 * theirs.stat().st_size < ours <= theirs.stat().st_size, file_type


def test_llama_cpp_and_our_reader_decode_every_block_type_alike(tmp_path):
    model, tokenizer = opinionated("llama", **WIDE, num_hidden_layers=2), tiny_tokenizer()
    types = usual_types(model, "q8_0")
    matrices = [name for name, kind in types.items() if kind == "q8_0"]
    types |= dict(zip(matrices, BLOCK_TYPES, strict=False))
    assert {*types.values()} == {"f32", *BLOCK_TYPES}
    write_gguf(model, tokenizer, path := tmp_path / "model.gguf", types=types)
    text = favourite_text(read := read_gguf(path, model.config), tokenizer)
    assert their_perplexity(path, text, 64, 4) == pytest.approx(
        stock_perplexity(read, tokenizer, text, 64, 4), rel=0.05
    )
