"""What makes pruning slow on a card, counted on a simulated one: bytes that cross, waits, work by type, and memory."""

import torch
from simulated_gpu import simulated_gpu

from entrenar.models.anatomy import block_parameters
from entrenar.options.pruning import BudgetOptions
from entrenar.pruning.structured import prune_structured
from entrenar.testing import tiny_model

CARD, WIDTH, LENGTH = torch.device("cuda", 0), 64, 64


def made(family="llama", blocks=2, rows=128, **sizes):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": blocks} | sizes
    ids = torch.randint(4, 260, (rows, LENGTH), generator=torch.Generator().manual_seed(0))
    return tiny_model(family, initializer_range=0.05, **sizes).bfloat16(), ids.split(1)


def test_the_search_leaves_the_blocks_on_the_card():
    model, batches = made(blocks=4, rows=64)
    blocks, states = 4 * block_parameters(model), 4 * 64 * LENGTH * WIDTH
    with simulated_gpu() as gpu:
        result = prune_structured(model, batches, BudgetOptions(keep=0.6), CARD)
    assert len(result.details["plans"]) > 2
    assert gpu.sent < 4 * blocks + 4 * states  # to rank, to compare the plans and to refit; and the embeddings
    assert gpu.work_by_type["tf32"] > 0.9 * gpu.work_by_type.total()
