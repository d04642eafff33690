"""Properties that every mask has, whatever the method, the pattern and the statistics."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from entrenar.pruning.patterns import Pattern, keep_top
from entrenar.pruning.solvers import admm, magnitude, sparsegpt, wanda

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
solvers = st.sampled_from([lambda weight, gram, pattern: magnitude(weight, pattern), wanda, sparsegpt, admm])
sparsities = st.floats(0, 0.99)


@st.composite
def layers(draw, row_multiple=1, column_multiple=1):
    "A weight and a Gram matrix, with any of: tied weights, few tokens, dead and duplicate channels, extreme scales."
    rows, columns = (
        row_multiple * draw(st.integers(1, 5)),
        column_multiple * draw(st.integers(1, 160 // column_multiple)),
    )
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    weight = torch.randn(rows, columns, generator=generator)
    inputs = torch.randn(draw(st.sampled_from([1, 4, 300])), columns, generator=generator)
    if draw(st.booleans()):
        weight = weight.round()
    if draw(st.booleans()):
        inputs[:, 0], inputs[:, -1] = 0, inputs[:, columns // 2].clone()
    inputs *= draw(st.sampled_from([1e-4, 1, 1e4]))
    return weight, inputs.T @ inputs / len(inputs)


def solved(solve, layer, pattern):
    weight, gram = (tensor.clone() for tensor in layer)
    pruned, mask = solve(weight, gram, pattern)
    assert torch.equal(weight, layer[0]) and torch.equal(gram, layer[1]), "a solver changed its arguments"
    assert mask.dtype == torch.bool and mask.shape == pruned.shape == weight.shape
    assert pruned.isfinite().all() and not pruned[~mask].any()
    return mask


@seeded
@given(st.lists(st.integers(0, 3), min_size=1, max_size=20), st.data())
def test_keep_top_is_a_stable_sort(scores, data):
    count = data.draw(st.integers(0, len(scores)))
    expected = sorted(sorted(range(len(scores)), key=lambda index: -scores[index])[:count])
    assert keep_top(torch.tensor(scores).float(), count).nonzero().flatten().tolist() == expected


@seeded
@given(solvers, layers(), sparsities)
def test_unstructured_meets_its_sparsity_and_barely_exceeds_it(solve, layer, sparsity):
    mask = solved(solve, layer, Pattern(sparsity))
    contests = max(len(mask), math.ceil(mask.shape[1] / 128))  # each row, or each span of columns, may round up by one
    assert -1e-3 <= int((~mask).sum()) - sparsity * mask.numel() <= contests


@seeded
@given(solvers, st.sampled_from([2, 3, 4, 8, 16]), st.data())
def test_n_of_every_m_inputs_are_kept(solve, group, data):
    kept, layer = data.draw(st.integers(1, group)), data.draw(layers(column_multiple=group))
    mask = solved(solve, layer, Pattern.parse(f"{kept}:{group}"))
    assert (mask.unflatten(1, (-1, group)).sum(-1) == kept).all()


@seeded
@given(solvers, st.integers(1, 4), st.integers(1, 6), sparsities, st.data())
def test_blocks_stay_or_go_whole(solve, rows, columns, sparsity, data):
    mask = solved(solve, data.draw(layers(rows, columns)), Pattern.parse(f"{rows}x{columns}", sparsity))
    in_each = mask.reshape(len(mask) // rows, rows, -1, columns).sum((1, 3))
    assert set(in_each.unique().tolist()) <= {0, rows * columns}
    assert int((~mask).sum()) >= sparsity * mask.numel() - 1e-3
