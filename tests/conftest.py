from contextlib import nullcontext

import pytest
import torch
import warm

from entrenar.models import low_bit


@pytest.fixture(autouse=True)
def timings_are_hasty_unless_they_are_the_subject(request):
    with nullcontext() if request.node.get_closest_marker("timed") else warm.hasty_timings():
        yield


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
