"""GGUF files, run by the real llama.cpp. Skipped if it is not on PATH, unless ENTRENAR_REQUIRE_LLAMA_CPP=1."""

import json
import os
import re
import shutil
import string
import sys
from pathlib import Path
from unittest.mock import patch

import gguf
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from entrenar import Pipeline, export
from entrenar.artifact import Artifact
from entrenar.console import collect_warnings
from entrenar.errors import ModelError
from entrenar.formats.gguf_families import llama
from entrenar.formats.gguf_file import GGUF, read_gguf, write_gguf
from entrenar.formats.gguf_tokenizer import SPLITTING_RULES, file_tokenizer, pre_tokenizer
from entrenar.steps import Distill, Export, TakeBlocks
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from llama_cpp import AWKWARD_TEXT, PROGRAMS, run_until, stock_perplexity, their_ids, their_perplexity


@pytest.fixture(autouse=True)
def llama_cpp_is_installed():
    if missing := [program for program in (*PROGRAMS, "llama-completion") if not shutil.which(program)]:
        give_up = pytest.fail if os.environ.get("ENTRENAR_REQUIRE_LLAMA_CPP") == "1" else pytest.skip
        give_up(f"{missing[0]} is not on PATH. conda-forge's llama.cpp package has it.")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def opinionated(family, **overrides):
    "A tiny model whose large weights, biases and norms all show in its perplexity."
    model = tiny_model(family, initializer_range=0.3, **overrides)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    if "gemma" in family:  # or its tied head repeats one letter, whatever attention does
        model.model.norm.weight.data[::2] -= 2
    return model


def favourite_text(model, tokenizer):
    "Four windows of the letters that the model finds likeliest. Any other model is far more surprised by them."
    letters = tokenizer(string.ascii_letters, return_tensors="pt").input_ids[0]
    rows = letters.repeat(3)[:128].view(4, 32)
    with torch.no_grad():
        for _ in range(32):
            rows = torch.cat([rows, letters[model(rows).logits[:, -1:, letters].argmax(-1)]], dim=1)
    return "".join(tokenizer.batch_decode(rows))


def perplexities(model, file, file_type="f16"):
    "In llama.cpp, and of the file's own weights in transformers."
    tokenizer = tiny_tokenizer()
    text = favourite_text(model, tokenizer)
    write_gguf(model, tokenizer, file, file_type)
    reference = model if file_type == "f16" else read_gguf(file, model.config)
    return their_perplexity(file, text, 64, 4), stock_perplexity(reference, tokenizer, text, 64, 4)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
YARN = rope("yarn", original_max_position_embeddings=32)
FEWER_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
GEMMA = {"query_pre_attn_scalar": 8, "sliding_window": 8}
CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0}
SLIDING, FULL = "sliding_attention", "full_attention"
TWO_ROPES = {SLIDING: {"rope_type": "default", "rope_theta": 50.0}, FULL: rope("linear")["rope_parameters"]}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 0.6}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}


def longrope(original, share):
    "With windows of 64 tokens, both sides take the long factors if `original` is 32, and the short ones if it is 256."
    factors = {"long_factor": [1.5, 3.0, 5.0, 8.0], "short_factor": [1.2, 1.4, 2.0, 2.5]}
    stated = {key: values[: int(4 * share)] for key, values in factors.items()}
    lengths = {"original_max_position_embeddings": original, "max_position_embeddings": 1024}
    return rope("longrope", partial_rotary_factor=share, **stated) | lengths


MODELS = {
    "llama": ("llama", {}),
    "llama, tied, with spare rows": ("llama", {"tie_word_embeddings": True, "vocab_size": 288}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, pruned": ("llama", {**FEWER_HEADS, "intermediate_size": 40, "num_hidden_layers": 3}),
    "llama, linear rope": ("llama", rope("linear")),
    "llama, llama3 rope": ("llama", LLAMA3),
    "llama, yarn": ("llama", YARN),
    "mistral": ("mistral", {"sliding_window": 64}),
    "qwen2": ("qwen2", {}),
    "qwen2, pruned": ("qwen2", FEWER_HEADS),
    "qwen2, yarn": ("qwen2", YARN),
    "qwen3, pruned": ("qwen3", FEWER_HEADS),
    "gpt2": ("gpt2", {}),
    "gpt2, pruned and untied": ("gpt2", {"n_inner": 40, "n_layer": 3, "tie_word_embeddings": False}),
    "gemma2": ("gemma2", GEMMA | CAPS),
    "gemma2, uneven": ("gemma2", GEMMA | FEWER_HEADS | {"sliding_window": 64, "layer_types": [FULL] + [SLIDING] * 3}),
    "gemma2, all full": ("gemma2", GEMMA | {"layer_types": [FULL] * 4}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_parameters": TWO_ROPES, "layer_types": [SLIDING, SLIDING, FULL, SLIDING]}),
    "gemma3, all sliding": ("gemma3_text", GEMMA | CAPS | {"sliding_window": 64, "layer_types": [SLIDING] * 4}),
    "gemma3, all full": ("gemma3_text", GEMMA | FEWER_HEADS | {"layer_types": [FULL] * 4}),
    "phi3": ("phi3", {"sliding_window": 64}),
    "phi3, long factors": ("phi3", longrope(32, 1.0)),
    "phi3, short factors on part of a head": ("phi3", longrope(256, 0.75)),
    "granite": ("granite", GRANITE | FEWER_HEADS | {"attention_bias": True, "mlp_bias": True} | LLAMA3),
    "granite mixture": ("granitemoe", GRANITE | EXPERTS),
    "mixtral": ("mixtral", {"sliding_window": None}),
    "qwen3 mixture": ("qwen3_moe", QWEN_EXPERTS | FEWER_HEADS | YARN),
}


@pytest.mark.parametrize("case", MODELS)
def test_llama_cpp_computes_the_same_model(case, file):
    family, overrides = MODELS[case]
    theirs, stock = perplexities(opinionated(family, **overrides), file)
    assert theirs == pytest.approx(stock, rel=0.005)


@pytest.mark.parametrize("case", ["gemma2", "gemma3", "phi3, long factors", "granite mixture", "qwen3 mixture"])
def test_an_export_is_read_back_and_has_the_predicted_size(case, file):
    family, overrides = MODELS[case]
    artifact = Artifact.of(model := opinionated(family, **overrides), tiny_tokenizer())
    run = export(artifact, out=file, type="q8_0")
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), atol=0.01, rtol=0)
    stored = gguf.GGUFReader(file).tensors
    assert GGUF().size(artifact, "q8_0") - file.stat().st_size in (0, 32)
    assert all(tensor.tensor_type.name == "F32" for tensor in stored if "ffn_gate_inp" in tensor.name)


def test_the_comparison_notices_rows_in_the_wrong_order(file, monkeypatch):
    monkeypatch.setattr(llama, "interleave", lambda rows, head_dim: rows)
    theirs, stock = perplexities(opinionated("llama"), file)
    assert theirs > 2 * stock


@pytest.mark.parametrize("file_type", ["q8_0", "q4_0"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_llama_cpp_and_our_reader_decode_quantized_blocks_alike(family, file_type, file):
    theirs, stock = perplexities(opinionated(family), file, file_type)
    assert theirs == pytest.approx(stock, rel=0.02)


def test_a_distilled_file_is_measured_against_its_original():
    steps = [TakeBlocks(student_layers=2), Distill(steps=1), Export(format="gguf")]
    model, text = tiny_model("mistral", initializer_range=0.1, sliding_window=64), [sample_text(2000)]
    report = Pipeline(steps).run(model, text, tokenizer=tiny_tokenizer(), seq_len=64).report
    assert report["protocol"]["runtime"]["name"] == "llama.cpp" and report["after"]["kl"] > 0.01
    assert report["after"]["kl"] == pytest.approx(report["before_training"]["kl"], rel=0.5)
    assert "too_noisy" in report["protocol"] or report["before"]["tokens_per_second"] > 0


def exported(tokenizer, file, rows=None, **config):
    "The notes of exporting a tiny model with this tokenizer."
    model = tiny_model(vocab_size=rows or len(tokenizer), num_hidden_layers=1, **config)
    with patch.dict(os.environ, PATH=""):  # the report need not measure it
        return export(model, out=file, tokenizer=tokenizer, overwrite=True).report["notes"]


def their_text(file, text):
    "What llama.cpp prints for the tokens that it gives `text`."
    (prompt := file.with_suffix(".txt")).write_bytes(text.encode())
    listed = run_until(
        r"(?s).+", "llama-tokenize", "-m", file, "-f", prompt, "--no-escape", "--no-bos", "--log-disable", tries=1
    )
    return "".join(re.findall(r"(?s) *\d+ -> '(.*?)'\n(?= *\d+ -> |$)", listed.string))


def assert_same_ids(tokenizer, file, text):
    exported(tokenizer, file)
    assert their_ids(file, text) == tokenizer(text).input_ids
    imitation = file_tokenizer(tokenizer, len(tokenizer)).vocabulary
    assert imitation.encode(text) == tokenizer(text, add_special_tokens=False).input_ids


def published(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


UPPER, LOWER, SUFFIX = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
LEAD, REST = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PUBLISHED = {  # as Mistral Nemo and Phi-4-mini spell them
    "tekken": published(rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{REST}"),
    "gpt-4o": published(rf"{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}|\p{{N}}{{1,3}}|{REST}"),
}


@pytest.mark.parametrize("rule", SPLITTING_RULES)
def test_each_splitting_rule_gives_the_same_ids(rule, file):
    # Learnt without any cuts, the merges straddle them, so the wrong rule gives other ids.
    core, text = Tokenizer(models.BPE(ignore_merges=rule in ("llama-bpe", "tekken"))), f"{AWKWARD_TEXT} myName a/b"
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    if rule == "deepseek-llm":  # llama.cpp leaves its digits together, relying on there being no merges of digits
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), core.pre_tokenizer]
        )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], max_token_length=6
    )
    core.train_from_iterator([text] * 20 + [sample_text()], trainer)
    core.pre_tokenizer, core.decoder = PUBLISHED.get(rule) or pre_tokenizer(rule), decoders.ByteLevel()
    if rule == "llama-bpe":
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(["<think>"])
    assert_same_ids(tokenizer, file, f"{text}</s><think>{sample_text(1000)}")
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == rule


def sentencepiece():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.train_from_iterator(sample_text().split("\n"), trainers.BpeTrainer(vocab_size=400))
    learnt = json.loads(core.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    # As in a converted SentencePiece model, a piece is made by every pair that spells it.
    merges = [
        (p[:cut], p[cut:]) for p in learnt["vocab"] for cut in range(len(p)) if {p[:cut], p[cut:]} <= vocab.keys()
    ]
    return LlamaTokenizer(vocab, merges, add_bos_token=True)


def test_a_sentencepiece_vocabulary_gives_the_same_ids(file):
    assert_same_ids(sentencepiece(), file, AWKWARD_TEXT + sample_text(2000))


def changed(tokenizer, normalizer=None, frame=None, added=None, **markers):
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizer or backend.normalizer
    if frame:
        backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", 1), ("<mask>", 3)])
    if added:
        tokenizer.add_tokens([AddedToken("<sep>", **{added: True})])
    for name, token in markers.items():
        setattr(tokenizer, name, token)
    return tokenizer


@pytest.mark.parametrize("frame", [None, "<s> $A", "<mask> $A"])
def test_a_tokenizer_that_declares_no_first_token_gives_the_same_ids(frame, file):
    with collect_warnings(echo=False) as notes:
        assert_same_ids(changed(tiny_tokenizer(), frame=frame, bos_token=None), file, AWKWARD_TEXT)
    assert not notes


@pytest.mark.parametrize(
    ("make", "change", "text"),
    [
        (tiny_tokenizer, {"normalizer": normalizers.NFC()}, "e\u0301"),
        (tiny_tokenizer, {"added": "lstrip"}, "a <sep> b"),
        (tiny_tokenizer, {"added": "rstrip"}, "a <sep> b"),
        (tiny_tokenizer, {"added": "single_word"}, "a<sep>b"),
        (sentencepiece, {}, " a"),
        (sentencepiece, {"normalizer": normalizers.NFKC()}, "e\u0301"),
    ],
)
def test_a_warning_shows_an_unusual_text_on_which_llama_cpp_really_differs(make, change, text, file):
    (note,) = exported(tokenizer := changed(make(), **change), file)
    assert f"{text!a} is {their_ids(file, text)} there and {tokenizer(text).input_ids} here" in note.replace(
        "[", "[1, " if make is sentencepiece else "["
    )


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (tiny_tokenizer, {"frame": "<s> <mask> $A"}),
        (sentencepiece, {"normalizer": normalizers.Lowercase()}),
        (
            tiny_tokenizer,
            {"added": "rstrip", "chat_template": "{% for m in messages %}<sep>\n{{ m.content }}{% endfor %}"},
        ),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_misread_is_refused(make, change, file):
    with pytest.raises(ModelError, match="keep it in safetensors"):
        exported(changed(make(), **change), file)
    assert not file.exists()


def with_normalizer(prefix):
    "As Llama 2 and Phi-3 (`prefix`) or Gemma (none) publish theirs."
    core = Tokenizer.from_str(sentencepiece().backend_tokenizer.to_str())
    core.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * prefix, normalizers.Replace(" ", "▁")])
    core.pre_tokenizer = None
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("normalized", [False, True])
def test_added_runs_of_spaces_are_printed_as_spaces(normalized, file):
    spec, text = json.loads(with_normalizer(prefix=False).backend_tokenizer.to_str()), "def f():\n    return x"
    for half in ("▁", "▁▁"):  # as in Gemma, merges make them too
        spec["model"]["vocab"][2 * half] = len(spec["model"]["vocab"])
        spec["model"]["merges"].insert(len(half) - 1, [half, half])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)), bos_token="<s>")
    tokenizer.add_tokens([AddedToken("▁" * count, normalized=normalized) for count in (2, 4)])
    assert "▁▁▁▁" in tokenizer.tokenize(text)
    assert_same_ids(tokenizer, file, text)
    assert their_text(file, text) == text


def test_added_tokens_past_the_embedding_are_left_out(file):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<image_soft_token>"})
    exported(tokenizer, file, rows=260)
    assert their_ids(file, AWKWARD_TEXT) == tokenizer(AWKWARD_TEXT).input_ids
    tokenizer.chat_template = "<image_soft_token>" + tokenizer.chat_template
    with pytest.raises(ModelError, match="no embedding"):
        exported(tokenizer, file, rows=260)


TURN = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "Hi"}]


@pytest.mark.parametrize("strips", [True, False])
def test_turn_markers_swallow_white_space_if_the_tokenizer_says_so(strips, tmp_path):
    tokenizer, file = with_normalizer(prefix=True), tmp_path / ("chat.gguf" if strips else "Phi-3.gguf")
    markers = [AddedToken(f"<|{role}|>", rstrip=strips, special=True) for role in ("user", "assistant", "end")]
    tokenizer.add_tokens([*markers, AddedToken("<|endoftext|>", special=True)])
    tokenizer.chat_template = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    assert_same_ids(tokenizer, file, tokenizer.apply_chat_template(TURN, tokenize=False))


def test_a_chat_gets_no_space_after_its_markers_that_the_tokenizer_does_not_give(file):
    tokenizer = sentencepiece()  # like Mistral's, it marks only the start of the whole text
    tokenizer.add_tokens(["[INST]", "[/INST]"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}[INST] {{ m.content }}[/INST]{% endfor %}"
    assert_same_ids(tokenizer, file, tokenizer.apply_chat_template(TURN, tokenize=False))


def stops_at(file, tokenizer, index):
    forced = ["--logit-bias", f"{index}+100", "--special", "-n", 3, "--temp", 0, "-t", 1, "--no-warmup", "-no-cnv"]
    token = tokenizer.convert_ids_to_tokens(index)
    finished = rf"\[end of text\]|({re.escape(token)}){{3}}"
    written = run_until(finished, "llama-completion", "-m", file, "-p", "a", *forced, tries=200).string
    return {1: True, 3: False}[written.count(token)]


def test_llama_cpp_stops_at_each_stop_token_or_the_model_is_refused(file):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|im_end|>", *(f"<stop{n}>" for n in range(6))], special_tokens=True)
    model = tiny_model(vocab_size=len(tokenizer), num_hidden_layers=1)
    model.generation_config.eos_token_id = [260, 261, 262, 263, 264, 265, 266]
    with pytest.raises(ModelError, match="would not stop at '<stop5>'"):
        export(model, out=file, tokenizer=tokenizer)
    model.generation_config.eos_token_id.remove(261)
    write_gguf(model, tokenizer, file)
    assert [index for index in (2, *range(260, 267)) if not stops_at(file, tokenizer, index)] == [261]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("stops", "others"),
    [
        (["<|return|>", "<|endoftext|>", "<|call|>"], ["<|end|>", "<|channel|>"]),  # gpt-oss
        (["<eos>", "<turn|>", "<|tool_response>", "<extra>"], ["<|channel>", "<|turn>"]),  # Gemma 4, and one more
        (["<|endoftext|>", "<|user|>", "<|observation|>"], ["<|assistant|>"]),  # GLM
    ],
)
def test_a_family_stops_at_its_own_markers_and_no_others(stops, others, file):
    tokenizer = with_normalizer(prefix=False) if "<eos>" in stops else tiny_tokenizer()
    tokenizer.add_tokens([*stops, *others], special_tokens=True)
    tokenizer.eos_token, ids = stops[0], tokenizer.convert_tokens_to_ids([*stops, *others])
    write_gguf(tiny_model(vocab_size=len(tokenizer), eos_token_id=ids[: len(stops)]), tokenizer, file)
    assert [index for index in ids if stops_at(file, tokenizer, index)] == ids[: len(stops)]
    assert their_ids(file, text := " a\n".join([*stops, *others])) == tokenizer(text).input_ids


@pytest.mark.parametrize("base", ["someone/Phi-3-tiny-instruct", "/home/private-marker/base"])
def test_a_file_says_what_it_is_in_public_names(base, tmp_path):
    model, folder = tiny_model(), tmp_path / "private-marker"
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=20, top_p=0.75)
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(folder)
    (folder / "README.md").write_text(f"---\nlicense: mit\nlanguage: [en]\nbase_model: {base}\n---\n")
    file = export(folder, out=tmp_path / "private-marker.gguf").file
    fields = {key.removeprefix("general."): field.contents() for key, field in gguf.GGUFReader(file).fields.items()}
    assert b"private" not in file.read_bytes().lower()
    assert [fields[f"sampling.{key}"] for key in ("temp", "top_k", "top_p")] == [0.5, 20, 0.75]
    assert (fields["license"], fields["languages"], fields["size_label"]) == ("mit", ["en"], "54K")
    expected = ("Phi 3 Tiny Instruct", f"https://huggingface.co/{base}") if base[0] != "/" else ("Llama 54K", None)
    assert (fields["name"], fields.get("base_model.0.repo_url")) == expected
    assert their_ids(file, "a</s> b") == tiny_tokenizer()("a</s> b").input_ids


def test_a_real_chat_model(file):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", sample_text()
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    with collect_warnings(echo=False) as notes:
        write_gguf(model, tokenizer, file, "q8_0")
    assert not notes and gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == "smollm"
    tokenizer.backend_tokenizer.pre_tokenizer = Tokenizer.from_pretrained(name).pre_tokenizer
    chat = tokenizer.apply_chat_template([{"role": "user", "content": AWKWARD_TEXT}], tokenize=False)
    assert their_ids(file, chat) == tokenizer(chat).input_ids
    stock = stock_perplexity(model, tokenizer, text, 128, 3)
    assert their_perplexity(file, text, 128, 3) == pytest.approx(stock, rel=0.02)
