"""A run loads each thing once, however many steps ask for it."""

from collections import Counter

import pytest
import transformers

import entrenar
from entrenar.testing import sample_text, save_tiny

# A model is loaded again only after a step has changed the loaded copy, and a written one to check it.
RUNS = {
    "prune": ({"method": "wanda", "samples": 4}, 3, 2),
    "quantize": ({"samples": 4, "group_size": 16}, 3, 2),
    "distill": ({"steps": 1}, 4, 4),
    "compress": ({"size": "150kB", "format": "gguf", "steps": 0}, 3, 5),
}


@pytest.mark.parametrize("verb", RUNS)
def test_a_run_loads_its_tokenizer_once_and_builds_few_models(verb, tmp_path, monkeypatch):
    model, calls = save_tiny(tmp_path / "model", hidden_size=64, intermediate_size=128, num_hidden_layers=2), Counter()

    def count(owner, method, label):
        function = getattr(owner, method).__func__

        def counted(cls, *args, **keywords):
            calls[label(keywords)] += 1
            return function(cls, *args, **keywords)

        monkeypatch.setattr(owner, method, classmethod(counted))

    count(transformers.PreTrainedTokenizerBase, "from_pretrained", lambda _: "tokenizers")
    count(transformers.PreTrainedModel, "from_pretrained", lambda given: "models" * ("use_safetensors" in given))
    count(transformers.PreTrainedModel, "_from_config", lambda _: "empty models")
    options, models, empty_models = RUNS[verb]
    getattr(entrenar, verb)(model, data=[sample_text()], out=tmp_path / "out", seq_len=32, max_windows=1, **options)

    assert calls["tokenizers"] == 1
    assert 0 < calls["models"] <= models
    assert 0 < calls["empty models"] <= empty_models  # one for each distinct config
