"""A job for every verb, format and task, and the random models and data that they need. Nothing is downloaded.

inputs = Inputs(Path("inputs"), Size(width=256, blocks=4))
entrenar.cli.main(inputs.command(JOBS["quantize"], out=Path("small")))
"""

import json
import math
import random
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, trainers
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from entrenar.testing import sample_text, save_images, tiny_image_processor, tiny_model, tiny_tokenizer, tiny_wordpiece

# A name in braces is a model of MODELS, a file of RECORDS, or a number of the Size. The amount of work is always given,
# since its default may depend on the device.
TEXT = "--data {text} --seq-len {seq_len} --batch-size 4"
NO_DATA = "--write-tokens {tokens} --eval-data {text} --seq-len {seq_len}"
CALIBRATE, TRAIN = "--samples {samples}", "--steps {steps} --no-dropout"
SHRINK = f"--keep 0.6 --width-multiple 8 --calibration-samples {{samples}} --fit-tokens {{tokens}} {TRAIN}"
DISTILL = f"distill {{llama}} {TEXT} --student-layers {{half}} {TRAIN} --lr 1e-3"
JOBS = {
    "compress": f"compress {{llama}} {TEXT} {SHRINK}",
    "compress to a size": f"compress {{llama}} {TEXT} --size {{five_bits}} --format gguf {TRAIN}",
    "compress gpt2": f"compress {{gpt2}} {TEXT} {SHRINK}",
    "compress experts": f"compress {{mixtral}} {TEXT} {SHRINK}",
    "distill": DISTILL,
    "distill jsd": f"{DISTILL} --divergence jsd --gradient-checkpointing --accumulate 2",
    "distill fp32": f"{DISTILL} --divergence reverse_kl --mixed-precision no",
    "distill lora": f"{DISTILL} --finetune lora",
    "distill qlora": f"{DISTILL} --finetune qlora --teacher-precision int8",
    "distill prefix": f"{DISTILL} --finetune prefix",
    "distill cache": f"{DISTILL} --cache {{scratch}} --hidden-weight 0",
    "distill top-k": f"{DISTILL} --cache {{scratch}} --cache-kind topk --hidden-weight 0",
    "distill on-policy": f"{DISTILL} --on-policy 0.5 --max-new-tokens 8",
    "prune wanda": f"prune {{llama}} {TEXT} {CALIBRATE} --method wanda --sparsity 0.5",
    "prune sparsegpt": f"prune {{llama}} {TEXT} {CALIBRATE} --method sparsegpt --pattern 2:4",
    "prune admm": f"prune {{llama}} {TEXT} {CALIBRATE} --method admm --sparsity 0.5",
    "prune depth": f"prune {{llama}} {TEXT} {CALIBRATE} --method depth --sparsity 0.25",
    "prune width": f"prune {{llama}} {TEXT} {CALIBRATE} --method width --sparsity 0.25",
    "prune hidden": f"prune {{llama}} {TEXT} {CALIBRATE} --method hidden --sparsity 0.25",
    "prune experts": f"prune {{mixtral}} {TEXT} {CALIBRATE} --method experts --sparsity 0.25",
    "prune t5": f"prune {{t5}} --data {{completions}} {CALIBRATE} --sparsity 0.5",
    "prune bert": f"prune {{classification}} --data {{labelled}} {CALIBRATE} --sparsity 0.5",
    "prune mixtral": f"prune {{mixtral}} {TEXT} {CALIBRATE} --sparsity 0.5 --exclude experts",
    "quantize": f"quantize {{llama}} {TEXT} {CALIBRATE} --group-size 32",
    "quantize rtn": f"quantize {{llama}} {TEXT} --method rtn --group-size 32",
    "quantize and train": f"quantize {{llama}} {TEXT} {CALIBRATE} --group-size 32 --steps {{steps}}",
    "quantize with no data": f"quantize {{chat}} {NO_DATA} {CALIBRATE} --group-size 32",
    "quantize two-sided": f"quantize {{llama}} {TEXT} {CALIBRATE} --group-size 32 --two-sided",
    "quantize fp8": f"quantize {{llama}} {TEXT} {CALIBRATE} --scheme fp8 --kv-cache fp8",
    "quantize w8a8": f"quantize {{llama}} {TEXT} {CALIBRATE} --scheme w8a8",
    "quantize nvfp4": f"quantize {{llama}} {TEXT} {CALIBRATE} --scheme nvfp4",
    "export iq2_m": f"export {{llama}} {TEXT} {CALIBRATE} --type iq2_m",
    "export q8_0": f"export {{llama}} {TEXT} --type q8_0",
    "export q4_k_m": f"export {{llama}} {TEXT} {CALIBRATE} --type q4_k_m",
    "export iq4_nl and train": f"export {{llama}} {TEXT} {CALIBRATE} --type iq4_nl --steps {{steps}}",
    "export experts": f"export {{mixtral}} {TEXT} {CALIBRATE} --type q4_0",
    "export onnx": "export {embedding} --data {sentences} --format onnx",
    "merge": "merge {llama} {other} --data {text} --seq-len {seq_len} --method slerp",
    "evaluate": f"evaluate {{other}} --against {{llama}} {TEXT}",
    "masked": f"compress {{masked}} {TEXT} {SHRINK}",
    "seq2seq": f"compress {{t5}} --data {{completions}} --batch-size 4 {SHRINK}",
    "classification": f"compress {{classification}} --data {{labelled}} --batch-size 4 {SHRINK}",
    "bart classifier": f"compress {{bart}} --data {{labelled}} --batch-size 4 {SHRINK}",
    "multi-label": f"compress {{multilabel}} --data {{sentences}} --batch-size 4 {SHRINK}",
    "regression": f"compress {{regression}} --data {{sentences}} --batch-size 4 {SHRINK}",
    "reranking": f"compress {{reranking}} --data {{pairs}} --batch-size 4 {SHRINK}",
    "embedding": f"compress {{embedding}} --data {{sentences}} --batch-size 4 {SHRINK}",
    "static embedding": "compress {embedding} --data {sentences} --static",
    "tagging": f"compress {{tagging}} --data {{sentences}} --batch-size 4 {SHRINK}",
    "question answering": f"compress {{answering}} --data {{questions}} --batch-size 4 {SHRINK}",
    "images": f"compress {{vit}} --data {{images}} --batch-size 4 {SHRINK}",
}

# The family, the task and what else differs.
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama": ("llama", "causal", {}),
    "other": ("llama", "causal", {"seed": 1}),
    "chat": ("llama", "causal", {}),
    "gpt2": ("gpt2", "causal", {}),
    "mixtral": ("mixtral", "causal", {}),
    "t5": ("t5", "seq2seq", {}),
    "bart": ("bart", "classification", {"num_labels": 3}),
    "masked": ("bert", "masked", {}),
    "classification": ("bert", "classification", {"num_labels": 3}),
    "multilabel": ("bert", "classification", {"num_labels": 3, "problem_type": "multi_label_classification"}),
    "regression": ("bert", "classification", {"num_labels": 1, "problem_type": "regression"}),
    "reranking": ("bert", "reranking", {"num_labels": 1}),
    "embedding": ("bert", "embedding", {}),
    "tagging": ("bert", "tagging", {"id2label": dict(enumerate(["O", "B-NAME", "I-NAME"]))}),
    "answering": ("bert", "question-answering", {}),
    "vit": ("vit", "image-classification", {}),
}

# Each makes a record, from a function that gives about so many tokens of text, and the record's number.
RECORDS: dict[str, Callable[[Callable[[float], str], int], dict[str, Any]]] = {
    "text": lambda words, number: {"text": words(1)},
    "sentences": lambda words, number: {"text": words(0.2)},
    "labelled": lambda words, number: {"text": words(0.2), "label": number % 3},
    "completions": lambda words, number: {"prompt": words(0.2), "completion": words(0.1)},
    "pairs": lambda words, number: {"query": words(0.05), "passage": words(0.15)},
    "questions": lambda words, number: {"question": words(0.05), "context": words(0.15)},
}


@dataclass(frozen=True)
class Size:
    "How large the models are, and how much data and work they get."

    width: int = 32
    blocks: int = 2
    vocabulary: int = 260  # of decoders and T5. Encoders have a token for each letter
    records: int = 96
    seq_len: int = 32
    samples: int = 8  # windows to calibrate on
    steps: int = 2
    dtype: torch.dtype = torch.float32
    config: dict[str, Any] = field(default_factory=dict, hash=False)  # more values for the config of each model


def shape(family: str, size: Size) -> dict[str, Any]:
    "Config values. Weights are drawn so that a layer keeps its input's scale, or every output would be near uniform."
    width, blocks, heads, spread = size.width, size.blocks, max(4, size.width // 64), size.width**-0.5
    positions = max(256, size.seq_len)
    if family == "t5":
        return {"d_model": width, "d_ff": 3 * width, "d_kv": width // heads, "num_heads": heads, "num_layers": blocks}
    if family == "bart":
        stack = {"layers": blocks, "ffn_dim": 3 * width, "attention_heads": heads}
        stacks = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in stack.items()}
        return {"d_model": width, "init_std": spread, "max_position_embeddings": positions, **stacks}
    if family == "gpt2":
        return {
            "n_embd": width,
            "n_layer": blocks,
            "n_head": heads,
            "n_positions": positions,
            "initializer_range": spread,
        }
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": blocks}
    sizes |= {"num_attention_heads": heads, "initializer_range": spread}
    if family in ("llama", "mixtral"):
        sizes |= {"num_key_value_heads": heads // 2, "head_dim": width // heads}
    return sizes if family == "vit" else sizes | {"max_position_embeddings": positions}


@cache
def byte_pair_tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    "A chat tokenizer of exactly this many tokens: the bytes, merges learnt from the sample text, then made-up words."
    tiny = tiny_tokenizer()
    if vocabulary == len(tiny):
        return tiny
    core, special = Tokenizer.from_str(tiny.backend_tokenizer.to_str()), tiny.convert_ids_to_tokens(range(4))
    settings = {"special_tokens": special, "initial_alphabet": core.pre_tokenizer.alphabet(), "show_progress": False}
    core.train_from_iterator([sample_text(200_000)], trainers.BpeTrainer(vocab_size=vocabulary, **settings))
    learnt = json.loads(core.to_str())["model"]
    tokens, merges = learnt["vocab"], [tuple(pair) for pair in learnt["merges"]]
    words = [token for token in tokens if re.fullmatch("Ġ?[a-z]+", token)]
    for start, end in product(words, [word for word in words if not word.startswith("Ġ")]):
        if len(tokens) == vocabulary:
            break
        if start + end not in tokens:
            tokens[start + end] = len(tokens)
            merges.append((start, end))
    core.model = models.BPE(tokens, merges)
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.chat_template, **tiny.special_tokens_map)


@torch.no_grad()
def make_talk(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, answer_length: int) -> None:
    "Keep a random Llama to words, and have it end its answers after about this many tokens."
    tokens, end = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.eos_token_id
    is_word = torch.tensor([bool(re.fullmatch("Ġ|Ġ?[A-Za-z]+", token)) for token in tokens], device=model.device)
    # Feature 0 serves as the head's bias: the embedding sets it, and no block changes it.
    for block in model.model.layers:
        block.self_attn.o_proj.weight[0] = block.mlp.down_proj.weight[0] = 0
    model.model.embed_tokens.weight[:, 0] = 0.25
    model.lm_head.weight[:, 0] = torch.where(is_word, 0.25, 0.125)
    words = is_word.nonzero()[:64].T
    model.model.norm.weight[0] *= 128 / model.model(words).last_hidden_state[0, :, 0].mean()
    logits = model(words).logits[0].float()
    model.lm_head.weight[end, 0] += ((logits.logsumexp(-1) - logits[:, end]).mean() - math.log(answer_length)) / 128


def random_model(name: str, size: Size) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    "A model of MODELS with its tokenizer, on torch's default device."
    family, task, settings = MODELS[name]
    settings = settings | shape(family, size) | size.config | {"dtype": size.dtype}
    if family == "vit":
        return tiny_model(family, task, **settings), tiny_image_processor()
    if family in ("bert", "bart"):
        return tiny_model(family, task, **settings), tiny_wordpiece()
    model, tokenizer = (
        tiny_model(family, task, vocab_size=size.vocabulary, **settings),
        byte_pair_tokenizer(size.vocabulary),
    )
    if name == "chat":
        make_talk(model, tokenizer, size.seq_len // 4)
    return model, tokenizer


def write_records(name: str, size: Size, file: Path) -> None:
    "Runs of words from the sample text, so that the data has structure and no two records are alike."
    every, rng = re.findall("[A-Za-z]+", sample_text(200_000)), random.Random(0)
    letters = size.seq_len * (4 if name == "text" and size.vocabulary > 1000 else 1 if name == "text" else 3)

    def words(share: float) -> str:
        chosen: list[str] = []
        while len(chosen) < max(2, share * letters / 5):
            start = rng.randrange(len(every))
            chosen += every[start : start + rng.randint(1, 4)]
        return " ".join(chosen)

    lines = (json.dumps(RECORDS[name](words, number)) + "\n" for number in range(size.records))
    file.write_text("".join(lines), encoding="utf-8")


@dataclass(frozen=True)
class Inputs:
    "The models and data of one size. Each is made in `folder` when a command first names it."

    folder: Path
    size: Size

    def path(self, name: str) -> Path:
        "A model of MODELS, a file of RECORDS, or `images`."
        path = self.folder / (f"{name}.jsonl" if name in RECORDS else name)
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            if name in RECORDS:
                write_records(name, self.size, path)
            elif name == "images":
                save_images(path, self.size.records)
            else:
                disable_progress_bar()
                for part in random_model(name, self.size):
                    part.save_pretrained(path)
        return path

    def command(self, job: str, out: Path) -> list[str]:
        "The arguments of `entrenar` for a job, which writes to `out` and, if it keeps a cache, beside it."
        size = self.size
        numbers = vars(size) | {"half": size.blocks // 2, "tokens": size.samples * size.seq_len}

        def value(match: re.Match[str]) -> str:
            if match[1] == "five_bits":  # the bytes of the Llama at that many a weight, with its tokenizer and header
                weights = (self.path("llama") / "model.safetensors").stat().st_size // size.dtype.itemsize
                return str(5 * weights // 8 + 40 * size.vocabulary + 10_000)
            return str(f"{out}.cache" if match[1] == "scratch" else numbers.get(match[1]) or self.path(match[1]))

        words = [re.sub(r"\{(\w+)\}", value, word) for word in shlex.split(job)]
        return words if words[0] == "evaluate" else [*words, "--out", str(out)]
