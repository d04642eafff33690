"""The fused loss against float64 autograd on random problems, and through the real compiler."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from entrenar import fused_distillation_loss
from entrenar.console import collect_warnings


def reference(leaves, teacher, targets, real, o):
    """The loss from its definition, sharing no code with the package."""

    def logits(hidden, weight, bias, scale, cap):
        z = (F.linear(hidden.double(), weight.double(), bias.double()) * scale)[targets != -100, :real]
        return z if cap is None else cap * (z / cap).tanh()

    s = logits(*leaves, o["student_scale"], o["student_softcap"])
    t = logits(*teacher, o["teacher_scale"], o["teacher_softcap"])
    q, p = ((z / o["temperature"]).softmax(-1) for z in (s, t))
    m = o["beta"] * p + (1 - o["beta"]) * q

    def kl(a, b):
        return (a * (a / b).log()).sum()

    soft = {"forward_kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": o["beta"] * kl(p, m) + (1 - o["beta"]) * kl(q, m)}
    soft = o["temperature"] ** 2 * soft[o["divergence"]] / max(len(s), 1)
    hard = F.cross_entropy(s, targets[targets != -100], reduction="sum") / max(len(s), 1)
    return o["alpha"] * soft + (1 - o["alpha"]) * hard, soft, hard


def check(seed, rows, real, spare, ignored, options, dtype=torch.float32, tolerance=2e-4, **how):
    torch.manual_seed(seed)
    leaves, teacher = (
        [torch.randn(shape).to(dtype) for shape in ((rows, width), (real + extra, width), (real + extra,))]
        for width, extra in zip((5, 7), spare, strict=True)
    )
    for leaf in leaves:
        leaf.requires_grad_()
    targets = torch.randint(real, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)
    heads = {"student_bias": leaves[2], "teacher_bias": teacher[2], "vocab_size": real}
    fused = fused_distillation_loss(*leaves[:2], *teacher[:2], targets, **heads, **options, **how, return_parts=True)
    expected = reference(leaves, teacher, targets, real, options)
    assert_close(tuple(fused), expected, atol=2e-5, rtol=2e-4, check_dtype=False)
    for ours, exact in zip(*(torch.autograd.grad(3 * loss[0], leaves) for loss in (fused, expected)), strict=True):
        assert ours.dtype == dtype
        assert (ours.double() - exact).norm() <= tolerance * exact.double().norm() + max(2e-5, tolerance / 50)


OPTIONS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.5, 1.0, 2.0, 4.0]),
        "alpha": st.sampled_from([0.0, 0.3, 1.0]),
        "divergence": st.sampled_from(["forward_kl", "reverse_kl", "jsd"]),
        "beta": st.sampled_from([0.1, 0.5, 0.9]),
        **{f"{side}_scale": st.sampled_from([1.0, 0.25, 2.0]) for side in ("student", "teacher")},
        **{f"{side}_softcap": st.sampled_from([None, 3.0]) for side in ("student", "teacher")},
    }
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    rows=st.integers(0, 20),
    real=st.integers(2, 40),
    spare=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    ignored=st.sampled_from([0.0, 0.3, 1.0]),
    options=OPTIONS,
    chunk_size=st.sampled_from([None, 1, 3, 8]),
    precision=st.sampled_from(
        [(torch.float32, 2e-4), (torch.float64, 1e-9), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)]
    ),
)
def test_values_and_gradients(seed, rows, real, spare, ignored, options, chunk_size, precision):
    check(seed, rows, real, spare, ignored, options, *precision, chunk_size=chunk_size)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_compiles_once_for_any_number_of_tokens():
    options = {"temperature": 2.0, "alpha": 0.3, "divergence": "jsd", "beta": 0.1}
    options |= {"student_scale": 0.25, "teacher_scale": 1.0, "student_softcap": 3.0, "teacher_softcap": None}
    with collect_warnings(echo=False) as said:
        check(0, 11, 30, (1, 2), 0.0, options, torch.bfloat16, 2e-2, compiled=True, chunk_size=8)
        with torch.compiler.set_stance("fail_on_recompile"):
            for rows in (1, 2, 7, 30, 41):
                check(rows, rows, 30, (1, 2), 0.3, options, torch.bfloat16, 2e-2, compiled=True, chunk_size=8)
    assert not said  # it did not fall back
