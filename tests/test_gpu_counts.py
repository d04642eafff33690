"""What makes a card slow, counted on a simulated one: bytes that cross, waits, calls, work by type, and memory."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from simulated_gpu import simulated_gpu

from entrenar.calibration.inputs import model_calls
from entrenar.calibration.sensitivity import measure_sensitivity
from entrenar.models.anatomy import block_parameters, linear_layers
from entrenar.models.experts import expert_matrices
from entrenar.quantization.blocks import BLOCK_TYPES
from entrenar.quantization.grid import IntegerType
from entrenar.quantization.solvers import quantize_model
from entrenar.testing import tiny_model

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
    assert many.waits == few.waits and many.fetched == few.fetched
    assert many.sent - few.sent < 1.05 * states  # they cross once
    assert many.peak[CARD] - few.peak[CARD] <= states


@pytest.mark.parametrize("method", METHODS)
def test_the_matrix_work_is_on_tensor_cores(method):
    work = counted(method).work_by_type
    assert work["bf16"] + work["tf32"] > 0.95 * work.total() and work["bf16"] > 0.9 * work.total()


@pytest.mark.parametrize("method", ["gptq", "gguf"])
def test_a_further_column_or_row_costs_no_wait_and_hardly_a_call(method):
    def of_a_block(**sizes):
        two, three = counted(method, rows=16, **sizes), counted(method, rows=16, blocks=3, **sizes)
        return three.calls - two.calls, three.waits - two.waits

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


def test_sensitivity_holds_one_block_at_a_time():
    def peak(blocks):
        model, batches = made(blocks=blocks, rows=1, intermediate_size=16 * WIDTH)
        with simulated_gpu() as gpu:
            measured = dict(measure_sensitivity(model, model_calls(model, batches), [], device=CARD))
        assert measured["lm_head.weight"].rows.sum() > 0
        return gpu.peak[CARD], 4 * block_parameters(model) // blocks

    (shallow, block), (deep, _) = peak(2), peak(6)
    assert deep - shallow < block / 2
