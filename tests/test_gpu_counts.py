"""What makes a card slow, counted on a simulated one: bytes that cross, waits, calls, work by type, and memory."""

from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

import pytest
import torch
from compressed_tensors.compressors.pack_quantized import base as library
from simulated_gpu import simulated_gpu

import entrenar
from entrenar.files import Scratch
from entrenar.formats import gguf_bytes
from entrenar.models.anatomy import block_parameters, linear_layers
from entrenar.models.experts import expert_matrices
from entrenar.quantization.blocks import BLOCK_TYPES
from entrenar.quantization.grid import IntegerType
from entrenar.quantization.solvers import quantize_model
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

CARD, WIDTH, LENGTH = torch.device("cuda", 0), 64, 64


def rounding(kind):
    def work(model, batches, device):
        matrices = [*linear_layers(model, exclude=["experts"] * bool(expert_matrices(model))).values()]
        kinds = dict.fromkeys([*matrices, *expert_matrices(model).values()], kind)
        return quantize_model(model, kinds, batches, device=device)

    return work


METHODS = {
    "gptq": rounding(IntegerType(4, 32)),
    "gguf": rounding(BLOCK_TYPES["iq4_nl"]),
}


def made(family="llama", blocks=2, rows=128, **sizes):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": blocks} | sizes
    ids = torch.randint(4, 260, (rows, LENGTH), generator=torch.Generator().manual_seed(0))
    return tiny_model(family, initializer_range=0.05, **sizes).bfloat16(), ids.split(1)


@cache
def counted(method, **sizes):
    model, batches = made(**sizes)
    with simulated_gpu() as gpu:
        gpu.result, gpu.model = METHODS[method](model, batches, CARD), model
    return gpu


def kl(model, original):
    ids = torch.randint(4, 260, (16, LENGTH), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        ours, theirs = (side.float()(ids).logits.log_softmax(-1) for side in (model, original))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize("method", METHODS)
def test_a_further_block_crosses_once_each_way_and_takes_no_memory(method):
    two, three = counted(method), counted(method, blocks=3)
    block = 2 * (block_parameters(three.model) - block_parameters(two.model))
    positions = 10 * LENGTH * (2 * 2 * 8 + 8)  # they and their rotary table are sent with each pass
    assert block <= three.sent - two.sent <= block + positions
    assert block <= three.fetched - two.fetched <= 1.55 * block  # with its masks or its grids
    assert three.peak[CARD] - two.peak[CARD] < block / 10


@pytest.mark.parametrize("method", METHODS)
def test_more_text_costs_no_waits_and_no_memory_but_its_states(method):
    few, many = counted(method, rows=256), counted(method, rows=384)
    states = 2 * (384 - 256) * LENGTH * WIDTH * 2
    assert (many.waits, many.blocking_sends, many.fetched) == (few.waits, few.blocking_sends, few.fetched)
    assert many.sent - few.sent < 1.05 * states  # they cross once
    assert many.peak[CARD] - few.peak[CARD] <= states


@pytest.mark.parametrize("method", METHODS)
def test_the_matrix_work_is_on_tensor_cores(method):
    work = counted(method).work_by_type
    assert work["bf16"] + work["tf32"] > 0.95 * work.total() and work["bf16"] > 0.9 * work.total()


@pytest.mark.parametrize("method", METHODS)
def test_a_further_column_or_row_costs_no_wait_and_hardly_a_call(method):
    def of_a_block(**sizes):
        two, three = counted(method, rows=16, **sizes), counted(method, rows=16, blocks=3, **sizes)
        return three.calls - two.calls, three.stalls.total() - two.stalls.total()

    (calls, waits), (more_calls, more_waits) = of_a_block(), of_a_block(intermediate_size=6 * WIDTH)
    assert more_waits == waits and more_calls - calls < 0.5 * 4 * WIDTH


@pytest.mark.parametrize("method", METHODS)
def test_a_card_gives_the_quality_of_a_cpu(method):
    model, batches = made()
    METHODS[method](model, batches, None)
    assert kl(counted(method).model, made()[0]) == pytest.approx(kl(model, made()[0]), rel=0.1)


def test_a_graph_that_cannot_be_captured_gives_the_same_weights_slowly():
    model, batches = made(rows=16)
    with simulated_gpu() as gpu, patch("torch.cuda.graph", side_effect=RuntimeError("no graphs here")):
        METHODS["gptq"](model, batches, CARD)
    replayed = counted("gptq", rows=16)
    assert all(map(torch.equal, model.parameters(), replayed.model.parameters())) and gpu.calls > replayed.calls


def test_experts_go_through_their_columns_together():
    def sweeps(experts):
        model, batches = made("mixtral", blocks=1, rows=32, num_local_experts=experts)
        with simulated_gpu(), patch("torch.linalg.solve_triangular", wraps=torch.linalg.solve_triangular) as spans:
            METHODS["gptq"](model, batches, CARD)
        return spans.call_count

    assert sweeps(8) == sweeps(4) == 4


def test_padded_texts_are_joined_too():
    def calls(count):
        model, rows = made(blocks=1, rows=count)
        masks = [torch.arange(LENGTH)[None] < LENGTH - number % 20 for number in range(count)]
        with simulated_gpu() as gpu:
            batches = [{"input_ids": ids, "attention_mask": mask} for ids, mask in zip(rows, masks, strict=True)]
            METHODS["gptq"](model, batches, CARD)
        return gpu.calls, gpu.stalls.total()

    assert calls(60) == calls(20)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_type_is_searched_packed_and_unpacked_in_whole_matrices(name):
    def work(weight):
        data = gguf_bytes.pack_blocks(weight, kind.fit(weight))
        return data, gguf_bytes.unpack_blocks(data, kind), gguf_bytes.pack_plainly(weight, kind)

    kind, counts = BLOCK_TYPES[name], []
    weight = torch.randn(520, 256, generator=torch.Generator().manual_seed(0))  # two of a CPU's pieces
    for rows in (8, 8, 520):  # the first sends the type's tables
        with simulated_gpu() as gpu:
            results = work(weight[:rows].to(CARD, non_blocking=True))
            counts.append((gpu.calls, gpu.stalls.total()))
            assert all(result.is_cuda for result in results)
            results = [result.cpu() for result in results]
    assert counts[1] == counts[2] and counts[2][1] == 0
    assert all(map(torch.equal, results, work(weight)))


# The whole of a verb: the step, the export and the check of what was written.
VERBS = {
    "q4_k_m": lambda *given, **options: entrenar.export(*given[:2], given[2] / "m.gguf", type="q4_k_m", **options),
    "int4": lambda *given, **options: entrenar.quantize(*given, **options),
}
SPIES = {"q4_k_m": (gguf_bytes, "_packed", "_unpacked"), "int4": (library, "pack_to_int32", "unpack_from_int32")}


@cache
def whole(verb, blocks):
    model, _ = made(blocks=blocks, hidden_size=256, intermediate_size=256, head_dim=32)
    options = {"tokenizer": tiny_tokenizer(), "device": "cuda", "evaluate": False, "seq_len": 128, "samples": 32}
    (owner, *names), scratch, places = SPIES[verb], Scratch(), set()

    def spy(function):
        def spying(*args, **kwargs):
            places.add((function.__name__, next(arg for arg in args if torch.is_tensor(arg)).device.type))
            return function(*args, **kwargs)

        return spying

    with ExitStack() as spies, simulated_gpu() as gpu:
        for name in names:
            spies.enter_context(patch.object(owner, name, spy(getattr(owner, name))))
        gpu.report = VERBS[verb](model, [sample_text(6000)], scratch.path / "out", **options).report
    gpu.places, gpu.block = places, 2 * block_parameters(model) // blocks
    return gpu


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_does_its_work_on_the_card(verb):
    gpu = whole(verb, 1)
    assert {pair for pair in gpu.places if "meta" not in pair} == {(name, "cuda") for name in SPIES[verb][1:]}
    assert gpu.replays
    assert gpu.work_by_type["bf16"] + gpu.work_by_type["tf32"] > 0.95 * gpu.work_by_type.total()
    assert gpu.work["cpu"] < 0.02 * gpu.work["cuda"]


@pytest.mark.parametrize(("verb", "trips"), [pytest.param("q4_k_m", 5, marks=pytest.mark.sweep), ("int4", 2)])
def test_a_further_block_takes_no_memory_but_its_states(verb, trips):
    "A block is sent to be rounded and to be packed; for GGUF also twice to be measured, and to be checked."
    one, three = whole(verb, 1), whole(verb, 3)
    added = 2 * one.block
    assert trips * added <= three.sent - one.sent < (trips + 1) * added  # with its grids and its bytes
    assert added < three.fetched - one.fetched < 3 * added  # as weights, as bytes, and unpacked
    states = 2 * 32 * 128 * 256 * (verb == "q4_k_m")  # at each block's input, for the sensitivity's backward pass
    assert three.peak[CARD] - one.peak[CARD] < 2 * states + 0.7 * added  # its types may need other graphs


@pytest.mark.parametrize("options", [{"type": "iq3_xs", "two_sided": True}, {"type": "q4_0", "steps": 2}])
def test_codebooks_two_sides_and_tuning_give_a_card_the_quality_of_a_cpu(options, tmp_path):
    model, _ = made(blocks=1, hidden_size=256, intermediate_size=256, head_dim=32)
    options = options | {"tokenizer": tiny_tokenizer(), "evaluate": False, "seq_len": 64, "samples": 16}
    with simulated_gpu() as gpu:
        on_card = entrenar.export(model, [sample_text(3000)], tmp_path / "card.gguf", device="cuda", **options)
    on_cpu = entrenar.export(model, [sample_text(3000)], tmp_path / "cpu.gguf", device="cpu", **options)
    assert gpu.work["cpu"] < 0.02 * gpu.work["cuda"]
    assert kl(on_card.model, model) == pytest.approx(kl(on_cpu.model, model), rel=0.25)


@pytest.mark.parametrize(("given", "tokens"), [({}, 4 * 32 * 16), ({"samples": 32}, 32 * 16)])
def test_a_card_calibrates_on_more_text_unless_told_how_much(given, tokens):
    options = {"tokenizer": tiny_tokenizer(), "device": "cuda", "evaluate": False, "seq_len": 16}
    with simulated_gpu():
        report = entrenar.quantize(made(blocks=1)[0], [sample_text(6000)], **options, **given).report
    assert report["quantization"]["calibration_tokens"] == tokens


def test_a_resumed_step_calibrates_on_what_it_began_with(tmp_path):
    def run(**options):
        given = made()[0], [sample_text(6000)], tmp_path / "out"
        return entrenar.quantize(*given, tokenizer=tiny_tokenizer(), evaluate=False, seq_len=16, **options).report

    stop = patch("entrenar.steps.quantize.quantize_model", side_effect=KeyboardInterrupt)
    with simulated_gpu(), stop, pytest.raises(KeyboardInterrupt):
        run(device="cuda")
    assert run(device="cpu", resume=True)["quantization"]["calibration_tokens"] == 4 * 32 * 16
