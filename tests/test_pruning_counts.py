"""What makes pruning slow on a card, counted on a simulated one: bytes that cross, waits, work by type, and memory."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from simulated_gpu import simulated_gpu

from entrenar.models.anatomy import block_parameters
from entrenar.options.pruning import BudgetOptions, PruningOptions
from entrenar.pruning.blockwise import fit_blocks
from entrenar.pruning.descent import descend
from entrenar.pruning.plans import Plan
from entrenar.pruning.sparse import prune_sparse
from entrenar.pruning.structured import prune_structured
from entrenar.testing import tiny_model

CARD, WIDTH, LENGTH = torch.device("cuda", 0), 64, 64


def original(blocks=2, neurons=128):
    sizes = {"hidden_size": WIDTH, "intermediate_size": neurons, "num_hidden_layers": blocks}
    return tiny_model("llama", initializer_range=0.05, **sizes).bfloat16()


def text(rows, seed=0):
    return torch.randint(4, 260, (rows, LENGTH), generator=torch.Generator().manual_seed(seed))


def work_on(method, device, blocks=2, rows=64, neurons=128):
    "The model, and a function that changes it."
    model, batches, half = original(blocks, neurons), text(rows).split(1), Plan(blocks, neurons // 2)
    if method == "refit":
        return model, lambda: prune_structured(model, batches, None, device, half)
    if method == "fit":
        teacher = original(blocks, neurons)
        prune_structured(model, [text(8, seed=2)], plan=half)
        # How many descents a block gets depends on its gain. To compare counts, each gets one.
        once = patch("entrenar.pruning.blockwise.descend", lambda *given: (*descend(*given)[:2], 0.9))
        return model, once(lambda: fit_blocks(model, teacher, batches, device=device))
    return model, lambda: prune_sparse(model, batches, PruningOptions(method=method), device)


@cache
def counted(method, **sizes):
    model, work = work_on(method, CARD, **sizes)
    with simulated_gpu() as gpu:
        work()
    gpu.model = model
    return gpu


def stalls(gpu):
    return gpu.waits + gpu.blocking_sends


methods = pytest.mark.parametrize("method", ["wanda", "sparsegpt", "refit", "fit"])


@methods
def test_a_further_block_crosses_once_each_way_and_takes_no_memory(method):
    two, three, block = counted(method), counted(method, blocks=3), 2 * block_parameters(original(1))
    cut = 2 * (block_parameters(three.model) - block_parameters(two.model))
    there, back = (block + cut, cut) if method == "fit" else (block, block)
    assert there <= three.sent - two.sent <= 1.5 * there  # with the rotary table, or the order of the tokens
    assert back <= three.fetched - two.fetched <= 1.55 * back  # with its masks
    assert three.peak[CARD] - two.peak[CARD] < block / 10


@methods
def test_more_text_costs_no_waits_and_its_states_cross_once(method):
    few, many = counted(method, rows=128), counted(method, rows=256)
    states = 2 * 128 * LENGTH * WIDTH * (2 if method in ("refit", "fit") else 1)
    assert stalls(many) == stalls(few), many.stalls - few.stalls
    assert many.fetched == few.fetched and many.sent - few.sent < 1.1 * states


@methods
def test_further_neurons_cost_no_waits(method):
    narrow, wide = counted(method), counted(method, neurons=384)
    assert stalls(wide) == stalls(narrow), wide.stalls - narrow.stalls
    assert wide.calls - narrow.calls < 256  # under one for each further column of two blocks


@methods
def test_the_matrix_work_is_on_tensor_cores(method):
    work = counted(method, rows=256).work_by_type
    assert work["bf16"] + work["tf32"] > 0.95 * work.total() and work["bf16"] > 0.85 * work.total()


@methods
def test_a_card_gives_the_quality_of_a_cpu(method):
    @torch.no_grad()
    def kl(model):
        ours, theirs = (side.float()(text(16, seed=1)).logits.log_softmax(-1) for side in (model, original()))
        return float((theirs.exp() * (theirs - ours)).sum(-1).mean())

    model, work = work_on(method, None)
    work()
    assert kl(counted(method).model) == pytest.approx(kl(model), rel=0.1)


def test_the_search_and_the_refit_move_each_block_once():
    model, batches = original(blocks=4, neurons=512), text(32).split(1)
    blocks, states = 2 * block_parameters(model), 2 * 32 * LENGTH * WIDTH
    with simulated_gpu() as gpu:
        result = prune_structured(model, batches, BudgetOptions(keep=0.6), CARD)
    assert len(result.details["plans"]) > 2
    assert blocks <= gpu.fetched < 1.05 * blocks
    outside = 2 * model.num_parameters() - 2 * block_parameters(model)  # sent to rank, and to compare
    first = blocks // 4  # is tried once for each axis, to find where it adds
    assert gpu.sent < blocks + 2 * first + 2 * outside + 4.5 * states
    assert gpu.work_by_type["bf16"] > 5 * gpu.work_by_type["tf32"]
