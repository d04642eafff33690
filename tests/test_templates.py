"""`export --template`, with files of our own layouts and with files that are written here as llama.cpp's converter would."""

import os
import re
import shutil
from functools import partial
from pathlib import Path

import gguf
import pytest
import torch
from mock_hub import uploaded
from transformers import AutoModelForCausalLM

from entrenar import Pipeline, compress, export
from entrenar.errors import EntrenarError
from entrenar.formats.gguf_bytes import read_header
from entrenar.formats.gguf_file import write_gguf
from entrenar.formats.gguf_layout import FAMILIES
from entrenar.formats.gguf_runtime import in_llama_cpp
from entrenar.formats.gguf_tokenizer import file_tokenizer
from entrenar.formats.gguf_writer import add_metadata
from entrenar.steps import Distill, Export, ExportGGUF, Quantize
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

TEXT, QUICK = [sample_text(3000)], {"seq_len": 32, "samples": 8, "max_windows": 2}
sweep = partial(pytest.param, marks=pytest.mark.sweep)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def llama_cpp():
    if not shutil.which("llama-server"):
        give_up = pytest.fail if os.environ.get("ENTRENAR_REQUIRE_LLAMA_CPP") == "1" else pytest.skip
        give_up("llama-server is not on PATH. conda-forge's llama.cpp package has it.")


@pytest.fixture
def no_llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", "")


def saved(family="llama", folder="model", dtype=torch.float32, **overrides):
    "A tiny model, in which every norm and bias matters."
    model = tiny_model(family, **{"num_hidden_layers": 2, "initializer_range": 0.1, **overrides})
    generator = torch.Generator().manual_seed(0)
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.2 * torch.randn(vector.shape, generator=generator)
    return save(model.to(dtype), folder)


def save(model, folder="model"):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def converted(architecture, settings, tensors, kind="F16", file="f16.gguf", edit=lambda writer: None, **how):
    "A converter's file: vectors and routers in f32, tensors in alphabetical order, under the gguf package's names."
    writer = gguf.GGUFWriter(file, architecture, **how)
    names = gguf.get_tensor_name_map(next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == architecture), 9)
    add_metadata(writer, {f"{architecture}.{key}": value for key, value in settings.items()})
    add_metadata(writer, file_tokenizer(tiny_tokenizer(), 260).metadata)
    edit(writer)
    for key, tensor in sorted(tensors.items()):
        name = names.get_name(key, try_suffixes=(".weight", ".bias")) or key
        is_small = tensor.ndim == 1 or re.search("gate_inp|conv1d|ssm_a", name)
        code = gguf.GGMLQuantizationType["F32" if is_small else kind]
        writer.add_tensor(name, gguf.quantize(tensor.detach().float().contiguous().numpy(), code), raw_dtype=code)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return file


SIZES = {"block_count": 2, "context_length": 128, "embedding_length": 32, "feed_forward_length": 64}
HEADS = SIZES | {"attention.head_count": 4, "attention.head_count_kv": 2, "rope.freq_base": 1e4}
RMS, LAYER_NORM = {"attention.layer_norm_rms_epsilon": 1e-5}, {"attention.layer_norm_epsilon": 1e-5}


def gpt_neox():
    "Each head's query, key and value lie together in the model, and apart in the file."
    tensors = (model := saved("gpt_neox")).state_dict()
    for key in (key for key in tensors if "query_key_value" in key):
        tensors[key] = tensors[key].unflatten(0, (4, 3, 8)).transpose(0, 1).flatten(0, 2)
    settings = {"attention.head_count": 4, "rope.dimension_count": 2, "use_parallel_residual": True}
    return model, ("gptneox", SIZES | LAYER_NORM | settings, tensors)


def olmoe():
    "Its experts are stacked, and its weights and its template are bf16."
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4, "rms_norm_eps": 1e-5}
    tensors = (model := saved("olmoe", dtype=torch.bfloat16, **sizes)).state_dict()
    for block in range(2):
        stem = f"model.layers.{block}.mlp.experts"
        stacks = (*tensors.pop(f"{stem}.gate_up_proj").chunk(2, 1), tensors.pop(f"{stem}.down_proj"))
        tensors |= {
            f"blk.{block}.ffn_{role}_exps.weight": t for role, t in zip(("gate", "up", "down"), stacks, strict=True)
        }
    settings = HEADS | RMS | {"expert_count": 4, "expert_used_count": 2, "attention.head_count_kv": 4}
    return model, ("olmoe", settings, tensors, "BF16")


def starcoder2():
    "Its tied embedding is written twice, in an f32 template."
    return (model := saved("starcoder2")), ("starcoder2", HEADS | LAYER_NORM, model.state_dict(), "F32")


def stacked():
    "A Llama in Phi-3's graph, which wants one matrix for the query, key and value, and one for the gate and up."
    tensors = (model := saved(rms_norm_eps=1e-5)).state_dict()
    for stem in ("model.layers.0", "model.layers.1"):
        for whole, parts in {"self_attn.qkv": "q k v", "mlp.gate_up": "gate up"}.items():
            keys = [f"{stem}.{whole.partition('.')[0]}.{part}_proj.weight" for part in parts.split()]
            tensors[f"{stem}.{whole}_proj.weight"] = torch.cat([tensors.pop(key) for key in keys])
    return model, ("phi3", HEADS | RMS | {"attention.sliding_window": 0}, tensors)


def split():
    "The reverse: a Phi-3 in Llama's graph, which also wants the rows of each head in another order."
    tensors = (model := saved("phi3")).state_dict()
    for block in range(2):
        q, k, v = tensors.pop(f"model.layers.{block}.self_attn.qkv_proj.weight").split([32, 16, 16])
        gate, up = tensors.pop(f"model.layers.{block}.mlp.gate_up_proj.weight").chunk(2)
        q, k = (rows.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2) for rows in (q, k))
        parts = {"attn_q": q, "attn_k": k, "attn_v": v, "ffn_gate": gate, "ffn_up": up}
        tensors |= {f"blk.{block}.{role}.weight": part for role, part in parts.items()}
    return model, ("llama", HEADS | RMS, tensors)


def mamba():
    "It has no attention, and the file holds its decay rates in another form."
    tensors = (model := saved("mamba", state_size=16, time_step_rank=32, intermediate_size=64)).state_dict()
    tensors = {k: -t.exp() if "A_log" in k else t.squeeze() for k, t in tensors.items() if k != "lm_head.weight"}
    settings = {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 16, "ssm.time_step_rank": 32}
    return model, ("mamba", SIZES | RMS | settings | {"feed_forward_length": 0, "attention.head_count": 0}, tensors)


def log_probabilities(model, length=100):
    with torch.no_grad():
        return model(torch.tensor([tiny_tokenizer()(TEXT[0][-length:]).input_ids])).logits[0].log_softmax(-1)


def in_the_runtime(file, config):
    with in_llama_cpp(Path(file), config, 128, torch.device("cpu")) as running:
        return log_probabilities(running)


def divergence(theirs, ours):
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize("family", [olmoe, stacked, *map(sweep, [gpt_neox, starcoder2, split, mamba])])
def test_a_family_with_no_layout_is_calibrated_and_runs_in_llama_cpp(family, llama_cpp, monkeypatch):
    monkeypatch.setattr(FAMILIES, "members", {})
    model, arguments = family()
    template, stock = (
        converted(*arguments),
        log_probabilities(AutoModelForCausalLM.from_pretrained("model", dtype="float32")),
    )
    size = export("model", out="plain.gguf", template=template, type="q4_0", method="rtn").report["after"]["bytes"]
    run = export("model", TEXT, "small.gguf", template=template, size=str(size), steps=2, lr=1e-2, **QUICK)

    assert run.report["export"]["not_found"] == [] and run.report["protocol"]["runtime"]["name"] == "llama.cpp"
    assert 0.97 * size < run.file.stat().st_size <= size
    theirs, plain = (in_the_runtime(file, model.config) for file in ("small.gguf", "plain.gguf"))
    assert divergence(stock, theirs) < divergence(stock, plain)
    assert divergence(log_probabilities(run.model), theirs) < 0.25 * divergence(stock, theirs)


OURS = {
    "llama": ({"tie_word_embeddings": True, "attention_bias": True}, {"size": "27kB"}),
    "gpt2": ({}, {"type": "q4_k_m"}),
    "mixtral": ({"sliding_window": None}, {"size": "60kB"}),
    "gemma2": ({"query_pre_attn_scalar": 8, "intermediate_size": 40}, {"type": "q5_0", "method": "rtn"}),
    "phi3": ({"hidden_size": 256, "head_dim": 64}, {"type": "q3_k_m"}),
    "qwen3": ({}, {"type": "f16"}),
}


@pytest.mark.parametrize("family", [*list(OURS)[:2], *map(sweep, list(OURS)[2:])])
def test_a_template_of_our_own_gives_the_direct_export(family, monkeypatch):
    overrides, how = OURS[family]
    write_gguf(saved(family, **overrides), tiny_tokenizer(), "f16.gguf", "f16", source="model")
    direct = export("model", TEXT, "direct.gguf", evaluate=False, **how, **QUICK)
    monkeypatch.setattr(FAMILIES, "members", {})
    with pytest.raises(EntrenarError, match="template="):
        export("model", out="refused.gguf")
    again = export("model", TEXT, "again.gguf", template="f16.gguf", evaluate=False, **how, **QUICK)
    assert again.file.read_bytes() == direct.file.read_bytes()


def test_repeated_blocks_experts_and_rows_are_each_taken_from_their_own_place(monkeypatch):
    model = tiny_model("mixtral", num_hidden_layers=2, sliding_window=None, initializer_range=0.1).requires_grad_(False)
    first, second = model.model.layers
    first.mlp.experts.gate_up_proj[1:] = first.mlp.experts.gate_up_proj[0]
    first.mlp.experts.down_proj[0], first.self_attn.v_proj.weight[3], first.self_attn.o_proj.weight[3] = 0, 0, 0
    second.load_state_dict(first.state_dict())
    model.model.embed_tokens.weight[200:] = model.model.embed_tokens.weight[199]
    model.lm_head.weight.copy_(model.model.embed_tokens.weight)
    write_gguf(save(model), tiny_tokenizer(), "f16.gguf", "f16", source="model")
    run = partial(export, "model", TEXT, type="q4_0", evaluate=False, **QUICK)
    assert run("again.gguf", template="f16.gguf").file.read_bytes() == run("direct.gguf").file.read_bytes()


def test_a_matrix_that_is_not_found_is_rounded_plainly_and_named(no_llama_cpp):
    _, (*head, tensors) = gpt_neox()
    tensors["gpt_neox.layers.1.attention.dense.weight"] = 2 * tensors["gpt_neox.layers.1.attention.dense.weight"]
    tensors["lm_head.weight"] = torch.nn.functional.normalize(tensors["lm_head.weight"])
    run = partial(export, "model", TEXT, template=converted(*head, tensors), **QUICK)
    with pytest.raises(EntrenarError, match=r"blk.1.attn_output.weight.*evaluate=False"):
        run("never.gguf", type="q4_0")
    result = run("small.gguf", type="q4_0", steps=2, lr=1e-2, evaluate=False)

    assert result.report["export"]["not_found"] == ["blk.1.attn_output.weight", "output.weight"]
    assert "blk.1.attn_output.weight" in result.report["notes"][-1] and not Path("never.gguf").exists()
    before, after = ({t.name: t for t in gguf.GGUFReader(file).tensors} for file in ("f16.gguf", "small.gguf"))
    plain = gguf.quantize(before["blk.1.attn_output.weight"].data.astype("float32"), gguf.GGMLQuantizationType.Q4_0)
    assert (after["blk.1.attn_output.weight"].data == plain).all()
    assert all((after[name].data == tensor.data).all() for name, tensor in before.items() if len(tensor.shape) == 1)
    with pytest.raises(EntrenarError, match="cannot be read back"):
        _ = result.model
    with pytest.raises(EntrenarError, match=r"smallest file of this model is ([\d.]+MB). Ask for that much\.") as error:
        run("never.gguf", size="1kB", evaluate=False)
    least = re.search(r"([\d.]+)MB", str(error.value))
    assert run("least.gguf", size=least[0], method="rtn", evaluate=False).file.stat().st_size <= 1e6 * float(least[1])


def test_scale_training_changes_only_what_the_file_holds(no_llama_cpp):
    template, data = converted(*gpt_neox()[1]), {"eval_data": [sample_text(3500)[3000:]], "seq_len": 32}
    steps = ExportGGUF(template=template, type="q4_0", steps=8, lr=3e-3, calibration_samples=2)
    report = Pipeline(steps).run("model", TEXT, "run", keep_intermediate=True, **data).report
    (folder,) = Path("run/checkpoints").glob("tuning*")
    tuned, original = (
        AutoModelForCausalLM.from_pretrained(place).state_dict() for place in (folder / "model", "model")
    )
    assert report["export"]["best_step"] > 0
    assert all(torch.equal(tensor, original[name]) == (tensor.ndim == 1) for name, tensor in tuned.items())


def test_the_metadata_keeps_its_values_and_types():
    def unusual(writer):
        writer.add_custom_alignment(64), writer.add_file_type(1), writer.add_uint64("a.long", 2**40)
        writer.add_key_value("a.shorts", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT16)
        writer.add_array("a.texts", [b"\xff\xfe", b""]), writer.add_array("a.flags", [True, False])
        writer.add_string("a.bytes", b"\x80"), writer.add_float64("a.double", 0.1), writer.add_uint16("split.count", 1)

    export("model", out="small.gguf", template=converted(*gpt_neox()[1], edit=unusual))
    before, after = (
        {key: [part.tobytes() for part in field.parts] for key, field in gguf.GGUFReader(file).fields.items()}
        for file in ("f16.gguf", "small.gguf")
    )
    changed = {key for key in {*before, *after} if before.get(key) != after.get(key)} - {"GGUF.kv_count"}
    assert changed == {"general.alignment", "general.file_type", "general.quantization_version", "split.count"}
    assert read_header(Path("small.gguf")).metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0


def test_a_file_that_is_no_template_of_the_model_is_refused_by_its_cause():
    model, (architecture, settings, tensors) = gpt_neox()
    again = partial(converted, architecture, settings, file="bad.gguf")
    whole, key = Path(again(tensors)).read_bytes(), "gpt_neox.layers.0.attention.query_key_value.weight"

    def holding(content):
        Path("bad.gguf").write_bytes(content)
        return "bad.gguf"

    def part(number):
        again(tensors, split_max_tensors=20)
        return f"bad-0000{number}-of-00002.gguf"

    deeper = tensors | {name.replace(".1.", ".2."): t.flip(-1) for name, t in tensors.items() if ".1." in name}
    cases = [
        (lambda: "nothing.gguf", "which is not a file"),
        (lambda: "model", "which is not a file"),
        (lambda: "model/model.safetensors", "does not start as"),
        (lambda: holding(b""), "as GGUF"),
        (lambda: holding(whole[:300]), "as GGUF"),
        (lambda: holding(whole[:-100]), "it ends before"),
        (lambda: holding(whole[:-3000] + bytes(range(200)) * 15), "rows of its output.weight are not the model's"),
        (lambda: holding(whole[:-3000] + bytes(3000)), "rows of zeros in output.weight"),
        (lambda: holding(whole.replace(b"blk.1.", b"blk.?.")), "is damaged"),
        (lambda: again(tensors, endianess=gguf.GGUFEndian.BIG), "little-endian"),
        (lambda: again(tensors, "Q8_0"), "as q8_0, and a template is not quantized"),
        (lambda: part(1), "llama-gguf-split --merge"),
        (lambda: part(2), "llama-gguf-split --merge"),
        (lambda: again({}), "lacks its weights"),
        (lambda: converted("clip", {}, tensors, file="bad.gguf"), "of the type mmproj"),
        (lambda: again(tensors, edit=lambda writer: writer.add_type("adapter")), "of the type adapter"),
        (lambda: again(tensors, edit=lambda writer: writer.add_token_list(["a", "b"])), "with the tokens of"),
        (lambda: again(tiny_model("gpt_neox", seed=1, num_hidden_layers=2).state_dict()), "it holds 0%"),
        (
            lambda: again(tensors | {key: tensors[key] + 1e-3 * torch.randn(96, 32)}),
            "its blk.0.attn_qkv.weight differs",
        ),
        (lambda: again({name: t for name, t in tensors.items() if ".1." not in name}), "it has no tensor for"),
        (lambda: converted(architecture, settings | {"block_count": 3}, deeper), "it has 3 blocks"),
    ]
    for template, cause in cases:
        with pytest.raises(EntrenarError, match=cause):
            export("model", TEXT, "never.gguf", template=template(), type="q4_0", **QUICK)
    assert not list(Path().glob("*never*"))


def test_a_template_is_never_written_over():
    content = Path(template := converted(*gpt_neox()[1])).read_bytes()
    Path("link.gguf").symlink_to(template), Path("run").mkdir(), shutil.copy(template, "run/model.gguf")
    for given in (template, "link.gguf"):
        with pytest.raises(EntrenarError, match="This run reads"):
            export("model", out=template, template=given, overwrite=True)
    with pytest.raises(EntrenarError, match="which this run reads"):
        compress("model", TEXT, "run", format="gguf", template="run/model.gguf", overwrite=True)
    assert Path(template).read_bytes() == Path("run/model.gguf").read_bytes() == content


def test_what_a_template_cannot_hold_is_refused():
    write_gguf(saved(), tiny_tokenizer(), template := "f16.gguf", "f16")
    for options, cause in [
        ({"format": "gguf", "keep": 0.7}, "nothing can be pruned or planned. Drop `keep`"),
        ({"format": "gguf", "speedup": 2}, "Drop `speedup`"),
        ({"format": "gguf", "dry_run": True}, "Drop `dry_run`"),
        ({"format": "gguf", "inplace": True}, "not both"),
        ({}, 'pass format="gguf"'),
    ]:
        with pytest.raises(EntrenarError, match=cause):
            compress("model", TEXT, template=template, **options)
    for steps, cause in [
        ([Distill(steps=1), ExportGGUF(template=template)], "as it was before training"),
        ([Quantize(format="gguf"), Export(format="gguf", template=template)], "the same template"),
        ([Quantize(format="gguf", template=template), Export(format="gguf")], "the same template"),
    ]:
        with pytest.raises(EntrenarError, match=cause):
            Pipeline(steps).run("model", TEXT, seq_len=32)


def test_compress_resumes_by_the_templates_content_and_uploads_no_path_of_it(no_llama_cpp, monkeypatch):
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")
    arguments = gpt_neox()[1]
    template = Path(converted(*arguments, file="zq4417.gguf")).absolute()
    options = {"size": "30kB", "seq_len": 32, "calibration_samples": 4, "max_windows": 2, "keep_intermediate": True}
    run = partial(compress, "model", TEXT, "run", format="gguf", resume=True, **options)

    files = uploaded(first := run(template=template))
    assert [step["name"] for step in first.report["steps"]] == ["quantizing", "exporting", "evaluating"]
    assert len(files["model.gguf"]) <= 30_000 and not [name for name, data in files.items() if b"zq4417" in data]
    with pytest.raises(EntrenarError, match="only its own runtime"):
        _ = first.model
    assert run(template=(moved := template.rename("moved.gguf"))).report["steps"][0]["reused"]
    converted(*arguments, file=moved, edit=lambda writer: writer.add_name("Another"))
    assert not run(template=moved).report["steps"][0]["reused"]
    assert read_header(Path("run/model.gguf")).metadata["general.name"] == "Another"
