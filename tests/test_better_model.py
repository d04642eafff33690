"""Of the model before training and the one after it, the one that is closer to the original is saved."""

import pytest
import torch
from safetensors.torch import load_file

import entrenar
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

LINES = [line.strip() for line in sample_text(6000).splitlines() if len(line) > 40]
SHORT = {"seq_len": 32, "max_windows": 2}


def pair(noise=0.005):
    "A teacher, and a student that is nearly it."
    teacher, student = (tiny_model(initializer_range=0.1, num_hidden_layers=2) for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for parameter in student.parameters():
        parameter.data += noise * torch.randn(parameter.shape, generator=generator)
    return teacher, student


def base_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    return tokenizer


def assert_untrained(run, student):
    assert run.report["training"]["kept_untrained"]
    assert all(map(torch.equal, run.model.parameters(), student.parameters()))
    assert run.report["after"]["kl"] == pytest.approx(run.report["before_training"]["kl"], rel=1e-5)


def test_a_short_run_that_learns_its_few_records_by_heart_is_not_kept():
    teacher, student = pair()
    data = [f"{number} {number * 37}" for number in range(5)]
    how = {"steps": 60, "lr": 3e-3, "eval_data": LINES[:4], "tokenizer": base_tokenizer()}
    assert_untrained(entrenar.distill(teacher, data, student=student, **how, **SHORT), student)


class Sharpen:
    "Stands for a loss that falls while the model moves away: it acts once the trainer has judged."

    def on_fit_end(self, trainer):
        for name, parameter in trainer.student.named_parameters():
            if parameter.requires_grad and ("lora_B" in name or "down_proj.weight" in name):
                parameter.data += 0.3 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("finetune", ["full", "lora"])
def test_a_model_that_ends_further_away_is_not_kept(finetune, tmp_path):
    teacher, student = pair(0.02)
    how = {"steps": 4, "finetune": finetune, "callbacks": [Sharpen()], "tokenizer": base_tokenizer()}
    assert_untrained(entrenar.distill(teacher, LINES, tmp_path, student=student, **how, **SHORT), student)
    if finetune == "lora":
        weights = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
        assert not any(tensor.any() for name, tensor in weights.items() if "lora_B" in name)


def test_a_chat_model_that_gains_on_its_data_and_loses_its_chats_is_not_kept():
    teacher, student = pair()
    digits = [" ".join(str(7**power % 1009) for power in range(start, start + 8)) for start in range(60)]
    how = {"steps": 60, "lr": 2e-3, "student": student, "seq_len": 128, "max_windows": 2}
    as_base = entrenar.distill(teacher, digits, tokenizer=base_tokenizer(), **how).report
    assert as_base["after"]["kl"] < as_base["before_training"]["kl"]
    assert_untrained(entrenar.distill(teacher, digits, tokenizer=tiny_tokenizer(), **how), student)
