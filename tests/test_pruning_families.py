"""Encoders and encoder-decoders of many families are pruned, and stock transformers loads the same function."""

from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

import entrenar
from entrenar.errors import DataError, ModelError
from entrenar.models.anatomy import block_parameters, find_blocks
from entrenar.options.pruning import BudgetOptions
from entrenar.pruning.structured import prune_structured
from entrenar.testing import tiny_model, tiny_tokenizer, tiny_wordpiece

IDS = torch.randint(4, 260, (16, 12), generator=torch.Generator().manual_seed(0)).index_fill(1, torch.tensor(11), 2)
MASK = torch.ones_like(IDS).index_put((torch.tensor(0), torch.arange(4)), torch.tensor(0)).flip(1)
T5 = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 3, "num_heads": 4, "decoder_start_token_id": 0}
BART = {"d_model": 32, "max_position_embeddings": 64, "decoder_start_token_id": 2} | {
    f"{stack}_{key}": size
    for stack in ("encoder", "decoder")
    for key, size in {"layers": 3, "ffn_dim": 64, "attention_heads": 4}.items()
}
BERT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
ENCODERS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "mpnet"], BERT),
    "distilbert": {"dim": 32, "hidden_dim": 64, "n_layers": 4, "n_heads": 4},
    "electra": BERT | {"embedding_size": 16},
    "deberta-v2": BERT
    | {"pooler_hidden_size": 32, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    "modernbert": BERT | {"cls_token_id": 1, "sep_token_id": 2},
}
TWO_STACKS = dict.fromkeys(["t5", "mt5", "umt5"], T5) | dict.fromkeys(["bart", "mbart", "marian", "pegasus"], BART)
QUICK = ["modernbert", "marian"]


def cases(families):
    return [pytest.param(family, marks=[pytest.mark.sweep] * (family not in QUICK)) for family in families]


def built(family, task, sizes):
    with patch.dict("entrenar.testing._SIZES", {family: sizes}):
        return tiny_model(family, task)


def prune_and_reload(model, batch, shrink, folder):
    total, depth = block_parameters(model), len(find_blocks(model))
    prune_structured(model, [batch], BudgetOptions(keep=0.85, shrink=shrink))
    assert block_parameters(model) <= 0.85 * total and (len(find_blocks(model)) < depth) == (shrink == "blocks")
    model.save_pretrained(folder)
    reloaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(reloaded(**batch).logits, model(**batch).logits)
    return reloaded


@pytest.mark.parametrize("shrink", ["blocks", "neurons"])
@pytest.mark.parametrize("family", cases(ENCODERS))
def test_an_encoder(family, shrink, tmp_path):
    model = built(family, "classification", ENCODERS[family])
    prune_and_reload(model, {"input_ids": IDS, "attention_mask": MASK}, shrink, tmp_path)


@pytest.mark.parametrize("shrink", ["blocks", "neurons", "heads"])
@pytest.mark.parametrize("family", cases(TWO_STACKS))
def test_an_encoder_decoder(family, shrink, tmp_path):
    model, batch = built(family, "seq2seq", TWO_STACKS[family]), {"input_ids": IDS, "labels": IDS[:, 4:].clone()}
    if shrink == "heads" and TWO_STACKS[family] is BART:
        with pytest.raises(ModelError, match="cannot express fewer attention heads"):
            prune_and_reload(model, batch, shrink, tmp_path)
        return
    reloaded = prune_and_reload(model, batch | {"attention_mask": MASK}, shrink, tmp_path)
    assert torch.equal(*(reloaded.generate(IDS[:2], max_new_tokens=3, use_cache=use) for use in (True, False)))


def test_bart_as_a_classifier(tmp_path):
    prune_and_reload(built("bart", "classification", BART), {"input_ids": IDS}, "blocks", tmp_path)


def test_compress_needs_no_targets_and_its_packed_result_generates():
    inputs, sizes = [f"What is {n}?" for n in range(20)], {"seq_len": 12, "steps": 1, "bits": 8, "keep": 0.7}
    with patch("entrenar.report.page.figures_html", return_value=""):
        run = entrenar.compress(built("bart", "seq2seq", BART), inputs, tokenizer=tiny_tokenizer(), **sizes)
    before, after = run.report["before"], run.report["after"]
    assert before["exact_match"] == 1 and after["block_parameters"] <= 0.7 * before["block_parameters"]
    with redirect_stderr(StringIO()):
        model = AutoModelForSeq2SeqLM.from_pretrained(run.folder)
        assert model.generate(IDS[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 4)


@pytest.mark.sweep
def test_a_trimmed_model_is_compared_with_the_original_in_its_own_tokens():
    model, tokenizer = built("t5", "seq2seq", T5 | {"initializer_factor": 3.0}), tiny_wordpiece()
    model.resize_token_embeddings(len(tokenizer))
    pairs = [{"prompt": f"what is {n} ?", "completion": "it is"} for n in range(20)]
    trim = partial(entrenar.prune, model, tokenizer=tokenizer, method="vocabulary", seq_len=12)
    with patch("entrenar.report.page.figures_html", return_value=""):
        report = trim(pairs).report
    stock = model.generate(tokenizer(report["protocol"]["prompt"], return_tensors="pt").input_ids, max_new_tokens=32)
    assert report["before"]["sample"].strip() == tokenizer.decode(stock[0, 1:], skip_special_tokens=True).strip() != ""
    with pytest.raises(DataError, match="Give completions"):
        trim([pair["prompt"] for pair in pairs])
