import pytest
import torch
import warm  # noqa: F401

from entrenar.models import low_bit


@pytest.fixture(autouse=True)
def nothing_writes_into_a_model_that_is_only_read(monkeypatch):
    "A large model would forget such a write with its page, and a tiny one would not."
    pairs, mapped_tensors = [], low_bit.mapped_tensors

    def noting(path):
        for key, tensor in mapped_tensors(path):
            if tensor.nbytes < 100_000:
                pairs.append((key, tensor.reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8).clone()))
            yield key, tensor

    monkeypatch.setattr(low_bit, "mapped_tensors", noting)
    yield
    assert not [key for key, now, before in pairs if not torch.equal(now, before)]
