"""Wrappers as two GGUF files, shown a picture in the real llama.cpp, against transformers."""

import base64
import io
import wave

import numpy as np
import pytest
import torch
from PIL import Image
from test_llama_cpp import llama_cpp_is_installed  # noqa: F401
from transformers import AutoTokenizer, Gemma4AudioFeatureExtractor
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import entrenar
from entrenar import Pipeline
from entrenar.formats.gguf_file import GGUF
from entrenar.formats.gguf_runtime import _serving
from entrenar.manifest import result_files
from entrenar.models.loading import load_model
from entrenar.steps import Export
from entrenar.testing import sample_text, save_tiny

TOWER = {"hidden_size": 32, "intermediate_size": 64}
SEEN, AROUND = "<image>", "<fake_token_around_image>"
QWEN = ((16, 16), f"<|vision_start|>{SEEN * 4}<|vision_end|>", {})
IDEFICS = ((16, 16), f"{AROUND}<row_1_col_1>{SEEN * 4}\n\n{AROUND}<global-img>{SEEN * 4}{AROUND}", {})
FAMILIES = {  # a size that neither side changes, what llama.cpp puts in the picture's place, and the tower's settings
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS,
    "gemma3": ((16, 16), f"<start_of_image>{SEEN * 4}<end_of_image>", {}),
    "qwen3_vl": QWEN,
    "qwen3_vl_moe": QWEN,
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "mistral3": ((16, 16), f"{SEEN * 2}<boi>{SEEN * 2}[IMG_END]", {"head_dim": 16, "hidden_act": "silu"}),
    "gemma4": (
        (56, 80),
        f"<|image>{SEEN * 70}<image|>",
        {"head_dim": 16, "use_clipped_linears": True, "standardize": True},
    ),
}
# In Gemma 4's full blocks llama.cpp lets a picture's tokens look ahead, and transformers does not. So only the last is full.
BLOCKS = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 128}
TEXT = {"gemma4": BLOCKS | {"use_bidirectional_attention": "vision"}}

RESTLESS = ("gemma4", "qwen3_5", "qwen3_5_moe")  # with large weights, rounding to f16 alone moves their outputs


def saved(folder, family):
    "A tiny wrapper whose every weight, bias, norm and bound shows in its output."
    text = {"max_position_embeddings": 1024} | TEXT.get(family, {})
    save_tiny(folder, family, vision_config=TOWER | FAMILIES[family][2], text_config=text)
    model, generator = load_model(folder), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):
            tensor.fill_(2.0 if name.endswith("max") else -2.0)
        else:
            tensor += (0.05 if "language_model" in name and family in RESTLESS else 0.15) * torch.randn(
                tensor.shape, generator=generator
            )
    if family == "gemma4":  # build 9222 normalises after this matrix and not before it, which a rotation hides
        torch.nn.init.orthogonal_(model.model.embed_vision.embedding_projection.weight, generator=generator)
    model.save_pretrained(folder)
    (tokenizer := AutoTokenizer.from_pretrained(folder)).add_tokens(["\n\n"])
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def serving(file):
    files = ["-m", file, "--mmproj", file.with_name(f"mmproj-{file.name}"), "--no-jinja", "--chat-template", "chatml"]
    files += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    return _serving([*files, "-c", 1024, "-np", 1, "-t", 1, "--no-warmup", "--image-min-tokens", 1, "-cram", 0])


def their_log_probabilities(server, media, after):
    prompt = {"prompt_string": f"See{server.ask('/props')['media_marker']}{after}"}
    prompt["multimodal_data"] = [base64.b64encode(media).decode()]
    body = {"prompt": prompt, "n_predict": 1, "n_probs": 272, "cache_prompt": False, "grammar": 'root ::= "a"'}
    (first,) = server.ask("/completion", body)["completion_probabilities"]
    return torch.tensor([token["logprob"] for token in sorted(first["top_logprobs"], key=lambda token: token["id"])])


@torch.no_grad()
def log_probabilities(model, tokenizer, text, **inputs):
    ids = tokenizer(f"See{text}", return_tensors="pt").input_ids
    types = {"token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids": (ids == 260).long()}
    return model(input_ids=ids, **types, **inputs).logits[0, -1].log_softmax(0)


def picture(size, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    (image := Image.fromarray(pixels)).save(file := io.BytesIO(), "PNG")
    return image, file.getvalue()


def pixels_of(folder, image, family):
    inputs = AutoImageProcessor.from_pretrained(folder)(images=[image], return_tensors="pt")
    inputs = {name: value for name, value in inputs.items() if name.startswith(("pixel_values", "image_"))}
    if FAMILIES[family] is IDEFICS:  # llama.cpp shows even a small picture as a square and as a whole
        inputs["pixel_values"] = inputs["pixel_values"].repeat(1, 2, 1, 1, 1)
    return inputs


QUICK = {(family, "f16") for family in ("gemma3", "qwen3_vl", "mistral3", "gemma4")} | {("idefics3", "q4_0")}
CASES = [(family, kind) for family in FAMILIES for kind in ("f16", "q4_0")]


@pytest.mark.parametrize(
    ("family", "kind"), [pytest.param(*c, marks=[pytest.mark.sweep] * (c not in QUICK)) for c in CASES]
)
def test_llama_cpp_sees_what_transformers_sees(family, kind, tmp_path):
    (model, tokenizer), (size, place, _) = saved(folder := tmp_path / "original", family), FAMILIES[family]
    options = {} if kind == "f16" else {"data": [sample_text(2000)], "samples": 4, "seq_len": 64}
    run = entrenar.export(folder, out=tmp_path / "tiny.gguf", type=kind, evaluate=False, **options)
    model, (image, png), (other, _) = model if kind == "f16" else run.model, picture(size, 0), picture(size, 1)
    with serving(run.file) as server:
        for after in ("?", " ".join(sample_text(900).split())[:600]):
            meant = log_probabilities(model, tokenizer, place + after, **pixels_of(folder, image, family))
            error = (their_log_probabilities(server, png, after) - meant).abs().mean()
            assert error < (0.005 if kind == "f16" else 0.04)
            if after == "?" and (family, kind) != (
                "qwen3_5",
                "q4_0",
            ):  # whose 8-bit activations hide a picture's effect
                blind = log_probabilities(model, tokenizer, place + after, **pixels_of(folder, other, family))
                assert (blind - meant).abs().mean() > (20 if kind == "f16" else 3) * error


def test_llama_cpp_hears_what_transformers_hears(tmp_path):
    model, tokenizer = saved(tmp_path / "original", "gemma4")
    file = entrenar.export(tmp_path / "original", out=tmp_path / "tiny.gguf", type="f16", evaluate=False).file

    def heard(seed):
        rng, time = np.random.default_rng(seed), np.arange(16_000) / 16_000
        samples = (6000 * np.sin(rng.uniform(1000, 20_000) * time**2) + rng.normal(0, 300, len(time))).astype(np.int16)
        with wave.open(sound := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, 16_000, 0, "NONE", ""))
            writer.writeframes(samples.tobytes())
        features = Gemma4AudioFeatureExtractor()([samples / 32768], return_tensors="pt")
        return sound.getvalue(), log_probabilities(model, tokenizer, f"<|audio>{'<audio>' * 25}<audio|>?", **features)

    (sound, meant), (_, other) = heard(0), heard(1)
    with serving(file) as server:
        error = (their_log_probabilities(server, sound, "?") - meant).abs().mean()
    assert error < 0.005 and (other - meant).abs().mean() > 20 * error


def test_both_files_are_counted_listed_and_guarded(tmp_path):
    folder, out, text = save_tiny(tmp_path / "original", "idefics3"), tmp_path / "small", [sample_text(2000)]
    report = entrenar.compress(
        folder, text, out, size="80kB", keep=1, format="gguf", steps=0, seq_len=64, evaluate=False
    ).report
    files = ["mmproj-model.gguf", "model.gguf"]
    assert 76_000 < report["after"]["bytes"] == sum((out / name).stat().st_size for name in files) <= 80_000
    assert report["after"]["parameters"] == report["before"]["parameters"]
    assert set(files) <= set(result_files(out)) and "--mmproj" in (out / "README.md").read_text()
    assert GGUF().stored_size(GGUF().open(out, None)) == report["after"]["bytes"]

    (theirs := tmp_path / "mmproj-new.gguf").write_text("someone's")
    with pytest.raises(entrenar.EntrenarError, match=r"mmproj-new\.gguf exists"):
        entrenar.export(folder, out=tmp_path / "new.gguf")
    assert theirs.read_text() == "someone's" and not (tmp_path / "new.gguf").exists()
    Pipeline([Export()]).run(save_tiny(tmp_path / "plain"), out=out, overwrite=True)
    assert not list(out.glob("*.gguf"))
