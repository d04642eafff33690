"""What writing data takes on a simulated card: waits, calls, bytes that cross, and the size of a batch."""

import json
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from simulated_gpu import simulated_gpu

from entrenar.generation.authors import ChatAuthor
from entrenar.generation.cache import bytes_per_token
from entrenar.generation.sampling import Cue, Sampler, complete, run_scripts
from entrenar.options.verbs import PipelineOptions
from entrenar.pipeline.generated import tokens_to_write, write_records
from entrenar.pipeline.opening import with_models
from entrenar.steps import Distill
from entrenar.testing import tiny_chat_model, tiny_model

CARD = torch.device("cuda", 0)


def made():
    return tiny_model(initializer_range=0.3, num_hidden_layers=2)


def counted(rows, tokens, dtype=torch.float32):
    with simulated_gpu() as gpu:
        model = made().to(CARD, dtype)
        model.generation_config.eos_token_id = None
        written = complete(model, [[3 + row, 5, 6] for row in range(rows)], tokens, temperature=1.0)
    assert [len(ids) for ids in written] == [tokens] * rows
    return gpu


def test_the_host_waits_once_in_eight_tokens_and_calls_do_not_grow_with_the_rows():
    short, long, wide = counted(4, 8), counted(4, 24), counted(200, 24)
    assert (long.waits - short.waits, long.blocking_sends - short.blocking_sends) == (2, 0)
    assert (wide.calls, wide.waits, wide.blocking_sends) == (long.calls, long.waits, long.blocking_sends)
    assert wide.fetched <= 8 * 200 * 24  # the ids, and no logits


def test_a_bf16_model_writes_in_bf16():
    work = counted(4, 8, torch.bfloat16).work_by_type
    assert work["bf16"] > 0.95 * sum(work.values())


def test_writing_ahead_changes_no_text():
    "Answers end in the middle of the eight tokens, at their limit or by a stop, and rows leave the batch."

    def chat(number):
        first = yield Cue([3, 4, 5 + number], 3 + 2 * number, 4)
        return first, (yield Cue([9] * (1 + number % 3), 26 - len(first) - number % 3))

    def write(model):
        rngs = [np.random.default_rng(number) for number in range(10)]
        return run_scripts(model, Sampler(260, [2], range(20, 30)), [*map(chat, range(10))], rngs, 30)

    on_cpu = write(made())
    with simulated_gpu():
        assert write(model := made().to(CARD)) == on_cpu and bytes_per_token(model)
    assert len({len(first) for first, _ in on_cpu}) > 4 and any(sum(map(len, texts)) == 26 for texts in on_cpu)


def written(folder, memory, tokens=12_000):
    model, tokenizer = tiny_chat_model(num_hidden_layers=1)
    with simulated_gpu(memory=memory) as gpu:
        context = with_models(model, None, tokenizer, PipelineOptions(device="cuda"))
        write_records(ChatAuthor(tokenizer, 128, 0), tokens, [], context, folder, folder / "written.jsonl")
    assert gpu.held[gpu.card] == 0
    return [json.loads(path.read_text()) for path in sorted(folder.glob("0*.json"))]


def test_a_batch_fills_the_card_and_a_resumed_run_keeps_its_size(tmp_path):
    (large, *_), small = written(tmp_path / "large", 10**8), written(tmp_path / "small", 4_000_000, 3000)
    assert len(large["records"]) > 100 and large["rows"] > 300 and 4 < small[0]["rows"] < 20 and len(small) > 1
    max((tmp_path / "small").glob("0*.json")).unlink()
    assert written(tmp_path / "small", 10**8, 3000) == small


def test_a_faster_card_writes_more():
    (model, tokenizer), steps = tiny_chat_model(), [Distill(epochs=1)]
    context = with_models(model, None, tokenizer, PipelineOptions(device="cpu"))
    assert tokens_to_write(steps, replace(context, window=256)) == 65_536
    with simulated_gpu(), patch("torch.cuda.get_device_properties") as properties:
        properties.return_value.multi_processor_count = 132
        on_card = replace(context, window=256, options=PipelineOptions(device="cuda"))
        assert tokens_to_write(steps, on_card) == 8 * 65_536
