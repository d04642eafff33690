"""The loss and a training step on a simulated card: waits, calls, work by type and memory. And compiled blocks."""

import shutil
from functools import cache
from unittest.mock import patch

import pytest
import torch
from simulated_gpu import simulated_gpu
from torch.testing import assert_close

import entrenar
from entrenar import (
    DistillationLoss,
    DistillationTrainer,
    Example,
    FineTuneConfig,
    LoRA,
    ProgressiveDistillation,
    TrainerConfig,
)
from entrenar.console import collect_warnings
from entrenar.distillation.cache import CachedTeacher
from entrenar.distillation.teachers import ModuleTeacher
from entrenar.errors import NumericalError
from entrenar.losses.fused import chunk_rows, head_loss
from entrenar.losses.rows import Head, top_k
from entrenar.pruning.schedules import HoldMasks
from entrenar.testing import sample_text, save_tiny, tiny_model

CARD, WORDS, WIDTH = torch.device("cuda", 0), 203, 16
ROWS = torch.randint(4, 260, (64, 24), generator=torch.Generator().manual_seed(0))
RAGGED = [Example(row[: 12 + number % 12]) for number, row in enumerate(ROWS)]


def stalls(gpu):
    return gpu.waits + gpu.blocking_sends


def loss_and_gradients(rows, kind, device, dtype):
    "A function that takes them. A fifth of the rows have no target, and the vocabulary is no multiple of 8."
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(count, WIDTH, generator=generator).bfloat16() for count in (rows, WORDS) * 2]
    hidden, weight, states, theirs = (tensor.to(device, dtype) for tensor in tensors)
    targets = torch.randint(WORDS, (rows,), generator=generator).masked_fill(torch.arange(rows) % 5 == 0, -100)
    teacher = (
        top_k((states.float() @ theirs.float().T / 2).softmax(-1), 8) if kind == "topk" else (states, Head(theirs))
    )
    loss = DistillationLoss(2.0, 0.7, "forward_kl" if kind == "topk" else kind)

    def work():
        value = head_loss(hidden.requires_grad_(), Head(weight.requires_grad_()), teacher, targets, loss).total
        return value, *torch.autograd.grad(value, (hidden, weight))

    return work


@cache
def counted_loss(rows, kind):
    with simulated_gpu() as gpu:
        work = loss_and_gradients(rows, kind, CARD, torch.bfloat16)
        work()  # the first use is checked
        before, calls, gpu.peak[CARD] = stalls(gpu), gpu.calls, (held := gpu.held[CARD])
        gpu.work_by_type.clear()
        results = work()
        counts = {"stalls": stalls(gpu) - before, "calls": gpu.calls - calls, "memory": gpu.peak[CARD] - held}
        return counts | {"work": +gpu.work_by_type, "results": [result.detach().cpu().double() for result in results]}


@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd", "topk"])
def test_the_loss_is_its_products_in_bf16_with_no_wait(kind):
    counts, product = counted_loss(5120, kind), 2 * 4096 * WIDTH * (WORDS + 5)
    assert counts["stalls"] == 0 and counts["work"] == {"bf16": (3 if kind == "topk" else 4) * product}
    for ours, exact in zip(counts["results"], loss_and_gradients(5120, kind, "cpu", torch.float64)(), strict=True):
        assert (ours - exact).norm() < 0.005 * exact.norm()


def test_more_rows_cost_calls_by_the_chunk_and_no_memory_but_their_states():
    few, chunk, two, four = (counted_loss(rows, "forward_kl") for rows in (640, 2560, 5120, 10240))
    assert few["calls"] == chunk["calls"] and four["calls"] - two["calls"] == 2 * (two["calls"] - chunk["calls"])
    assert four["memory"] - two["memory"] < 4096 * (WIDTH * (2 + 2 + 4) + 24)  # and their places and targets


def test_a_chunk_is_as_tall_as_the_card_allows():
    with simulated_gpu(memory=80 * 10**9):
        assert chunk_rows(CARD, 128_256) == chunk_rows(CARD, 151_936) == 2048
    with simulated_gpu(memory=8 * 10**9):
        assert 0.9 < 10 * 151_936 * chunk_rows(CARD, 151_936) / (8 * 10**9 / 16) <= 1


def trainer_for(steps, teacher=None, callbacks=(), tune=None, **settings):
    tuning = FineTuneConfig(**{"learning_rate": 1e-3, "batch_size": 4, "dropout": False} | (tune or {}))
    config = TrainerConfig(DistillationLoss(1, 1), fine_tune=tuning, max_steps=steps, **settings)
    teacher, student = (
        teacher or tiny_model(initializer_range=0.1, num_hidden_layers=2),
        tiny_model(seed=1, num_hidden_layers=2),
    )
    return DistillationTrainer(config, teacher, student, callbacks=callbacks)


class Counts:
    "What the card has done from the end of the second step to the end of the twelfth."

    def __init__(self, gpu):
        self.gpu, self.marks = gpu, []

    def on_gradients(self, trainer):
        if trainer.state.global_step in (2, 12):
            gpu = self.gpu
            self.marks.append((gpu.stalls.copy(), gpu.work_by_type.copy(), gpu.sent, gpu.held[CARD]))


@pytest.mark.parametrize("job", ["plain", "hidden states", "lora", "fp16", "topk"])
def test_ten_steps_wait_once(job, tmp_path):
    settings = {
        "hidden states": lambda: {"progressive": ProgressiveDistillation()},
        "lora": lambda: {"tune": {"method": LoRA(2), "gradient_accumulation_steps": 2}},
        "fp16": lambda: {"tune": {"mixed_precision": "fp16"}},
        "topk": lambda: {"teacher": CachedTeacher(tmp_path / "cache", tiny_model, {}, "topk", 8)},
    }.get(job, dict)()
    with simulated_gpu() as gpu:
        trainer_for(13, callbacks=[counts := Counts(gpu)], output_dir=str(tmp_path), **settings).fit(RAGGED)
    waits, work, sent, held = (after - before for before, after in zip(*counts.marks, strict=True))
    assert waits.total() == 1, waits
    assert work["fp16" if job == "fp16" else "bf16"] > 0.95 * work.total()
    assert sent < 10 * 8 * 24 * (64 + 100 * (job == "topk")) and held < 4096  # only the batches cross, and none stays


class Poison:
    def __init__(self, steps):
        self.steps = steps

    def on_gradients(self, trainer):
        if trainer.state.global_step in self.steps:
            next(trainer.student.parameters()).grad[0, 0] = torch.nan


def test_a_card_that_reads_late_skips_the_steps_that_a_cpu_skips():
    def run(device):
        trainer = trainer_for(12, callbacks=[Poison({0, 4})], tune={"mixed_precision": "no"}, device=device)
        with collect_warnings(echo=False):
            state = trainer.fit(RAGGED)
        return trainer.student.cpu().state_dict(), state.loss_history, state.tokens, state.skipped_steps

    with simulated_gpu():
        on_card = run("cuda")
        with pytest.raises(NumericalError, match="stopped at step 10"):
            trainer_for(50, callbacks=[Poison(range(2, 50))]).fit(RAGGED)
    assert_close(on_card, run("cpu"), atol=1e-4, rtol=1e-4)
    assert on_card[-1] == 2


@pytest.fixture
def graphs():
    "Those that a backend which only traces has been given."
    seen, real_compile = [], torch.compile

    def tracing(graph, inputs):
        seen.append(graph)
        return graph.forward

    with patch("torch.compile", lambda function, **_: real_compile(function, fullgraph=True, backend=tracing)):
        yield seen


class Interrupt:
    def __init__(self, step):
        self.step = step

    def on_gradients(self, trainer):
        if trainer.state.global_step == self.step:
            raise KeyboardInterrupt


class LateHook:
    "Silences an MLP from the seventh step on."

    def on_step(self, trainer):
        if trainer.state.global_step == 6:
            trainer.student.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 0 * output)


@pytest.mark.parametrize("recomputes", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_compiled_blocks_train_as_plain_ones_do(recomputes, graphs, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    mask = torch.rand(tiny_model().get_parameter(name).shape, generator=torch.Generator().manual_seed(0)) < 0.5

    def run(compiles, *callbacks, resume=False, **settings):
        tune = {"compile": compiles, "gradient_checkpointing": recomputes}
        callbacks = [HoldMasks({name: mask}), LateHook(), *callbacks]
        trainer = trainer_for(8, None, callbacks, tune, progressive=ProgressiveDistillation(), device="cpu", **settings)
        losses = trainer.fit(RAGGED, RAGGED[:4], resume).loss_history
        return losses, trainer.student.state_dict()

    saving = {"output_dir": str(tmp_path), "save_every_n_steps": 4}
    with collect_warnings(echo=False) as said, pytest.raises(KeyboardInterrupt):
        run("always", Interrupt(4), **saving)
    assert not said and len(graphs) == 4  # for each model, the first length and then any
    assert_close(run("never", resume=True, **saving), plain := run("auto"), atol=1e-6, rtol=1e-5)
    assert len(graphs) == 4 and not plain[1][name][~mask].any()


def test_batches_of_one_shape_are_compiled_once(graphs):
    trainer_for(3, tune={"compile": "always"}, device="cpu").fit(list(map(Example, ROWS)))
    assert len(graphs) == 2


def test_blocks_that_cannot_be_compiled_run_plainly(graphs):
    def run(compiles):
        trainer = trainer_for(2, tune={"compile": compiles}, device="cpu")
        for block in trainer.student.model.layers:
            block.mlp.act_fn.forward = lambda states: states.relu() if states.sum().item() else states
        return trainer.fit(RAGGED).loss_history

    with collect_warnings(echo=False) as said:
        assert run("always") == run("never")
    assert len(said) == 1 and "more slowly" in said[0]


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_the_real_compiler_gives_the_plain_losses():
    with collect_warnings(echo=False) as said:
        compiled, plain = (
            trainer_for(4, tune={"compile": compiles}, device="cpu").fit(list(map(Example, ROWS))).loss_history
            for compiles in ("always", "never")
        )
    assert not said
    assert_close(compiled, plain, atol=0, rtol=1e-4)


def test_only_a_long_run_on_a_card_is_compiled():
    class Look:
        def on_fit_start(self, trainer):
            compiled.append(len(trainer.engine.compiled))
            trainer.state.stopped_early = True

    compiled = []
    with simulated_gpu():
        for steps, device in ((1000, "cuda"), (10**6, "cuda"), (10**6, "cpu")):
            trainer_for(steps, callbacks=[Look()], device=device).fit(RAGGED)
    assert compiled == [0, 2, 0]


def test_a_card_is_filled_unless_a_batch_is_named_and_a_resume_keeps_the_choice(tmp_path):
    class Stop:
        def on_step(self, trainer):
            batches.append(trainer.config.fine_tune.batch_size)
            raise KeyboardInterrupt

    def run(out, text, **options):
        options = {"student_layers": 1, "seq_len": 32, "max_windows": 1, "steps": 2, "callbacks": [Stop()]} | options
        with pytest.raises(KeyboardInterrupt):
            entrenar.distill(model, [text], tmp_path / out, **options)

    model, batches, text = save_tiny(tmp_path / "model", num_hidden_layers=2), [], sample_text(30_000)
    with simulated_gpu():
        run("full", text)
        run("named", text, batch_size=4)
        run("little data", text, steps=200)
    with simulated_gpu(memory=8_000_000):
        run("small card", text)
    run("full", text, resume=True, device="cpu")
    assert batches[:3] == [8192 // 32, 4, 16] and 4 < batches[3] < batches[0] == batches[4]


def test_the_teacher_reads_a_row_once_and_a_resume_is_exact(tmp_path):
    model, texts = save_tiny(tmp_path / "model", num_hidden_layers=2), [f"{n} " * (1 + 7 * n % 13) for n in range(24)]
    options = {"student_layers": 1, "hidden_weight": 0, "steps": 15, "save_every": 4, "lr": 1e-3, "evaluate": False}

    def run(out, *callbacks, **more):
        with patch.object(ModuleTeacher, "teach", autospec=True, side_effect=ModuleTeacher.teach) as teach:
            entrenar.distill(model, texts, tmp_path / out, callbacks=callbacks, device="cpu", **options, **more)
        return (tmp_path / out / "model.safetensors").read_bytes(), teach.call_count

    weights, passes = run("whole")
    assert passes <= 24 // 4 + 2  # and the trial step; with no memory there would be 18
    with pytest.raises(KeyboardInterrupt):
        run("resumed", Interrupt(9))
    assert run("resumed", resume=True) == (weights, passes)
