"""Models of images through every verb, and the kinds of model that no verb takes."""

import shutil
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

import entrenar
from entrenar import DistillationTrainer, EntrenarError, TrainerConfig
from entrenar.data.corpus import load_corpus
from entrenar.distillation.learner import Learner
from entrenar.tasks.base import task_for
from entrenar.testing import save_images, save_tiny, tiny_image_processor, tiny_model

TASK = "image-classification"
VERBS = {
    "compress": lambda model: entrenar.compress(model, "images", "out", keep=0.8, steps=1),
    "distill": lambda model: entrenar.distill(model, "images", "out", steps=1, alpha=0.5, hidden_weight=1),
    "prune": lambda model: entrenar.prune(model, "images", "out", samples=4),
    "quantize": lambda model: entrenar.quantize(model, "images", "out", bits=8, samples=4),
    "merge": lambda model: entrenar.merge([model, model], "images", "out"),
    "evaluate": lambda model: entrenar.evaluate(model, "images"),
    "estimate": entrenar.estimate,
    "data": lambda model: entrenar.describe_data("images", model),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")  # these take most of a tiny run's time
    save_tiny("vit", "vit", TASK, initializer_range=0.1)
    save_images("images", 24)


def save(family, **sizes):
    config = transformers.AutoConfig.for_model(family, id2label=dict(enumerate(["red", "green", "blue"])), **sizes)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(family)
    tiny_image_processor().save_pretrained(family)
    return family


def classify(folder):
    return transformers.pipeline(TASK, folder)("images/red/0.png")


@pytest.mark.parametrize("verb", VERBS)
def test_each_verb_takes_a_vit(verb):
    assert VERBS[verb]("vit").report["verb"] == verb
    if verb not in ("evaluate", "estimate", "data"):
        assert {answer["label"] for answer in classify("out")} == {"red", "green", "blue"}


def test_an_onnx_file_takes_the_pixels_of_its_saved_processor():
    entrenar.export("vit", out="out", format="onnx", type="f32")
    pictures = [Image.open(file) for file in Path("images/red").iterdir()]
    pixels = transformers.AutoImageProcessor.from_pretrained("out")(pictures, return_tensors="pt").pixel_values
    logits, *_ = onnxruntime.InferenceSession("out/onnx/model.onnx").run(None, {"pixel_values": pixels.numpy()})
    meant = transformers.AutoModelForImageClassification.from_pretrained("vit")(pixels).logits
    torch.testing.assert_close(torch.from_numpy(logits), meant)


def test_a_loaded_pipeline_brings_its_processor():
    (loaded := transformers.pipeline(TASK, "vit")).image_processor.image_mean = (0.1, 0.2, 0.3)
    VERBS["compress"](loaded)
    assert list(transformers.AutoImageProcessor.from_pretrained("out").image_mean) == [0.1, 0.2, 0.3]


def test_a_resumed_run_ends_where_an_unbroken_one_does():
    options, forward = {"keep": 0.6, "steps": 6, "save_every": 2, "alpha": 0.5, "lr": 1e-3}, Learner.forward
    whole = entrenar.compress("vit", "images", "whole", **options)
    assert "kept_untrained" not in whole.report["training"]

    def interrupted(*args):
        if any(Path("out/checkpoints").glob("step-*")):
            raise KeyboardInterrupt
        return forward(*args)

    with patch.object(Learner, "forward", interrupted), pytest.raises(KeyboardInterrupt):
        entrenar.compress("vit", "images", "out", **options)
    shutil.copytree("images", "others")
    Image.new("RGB", (9, 9)).save("others/red/0.png")
    with pytest.raises(EntrenarError, match="data"):
        entrenar.compress("vit", "others", "out", resume=True, **options)
    resumed = entrenar.compress("vit", "images", "out", resume=True, **options)
    assert resumed.report["steps"][0]["reused"]
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("whole/model.safetensors"))


def test_a_corpus_keeps_no_pixels():
    task = task_for(tiny_model("vit", TASK), tiny_image_processor())
    task.tokenizer.processor.size = type(task.tokenizer.processor.size)(height=224, width=224)
    save_images("many", 100)
    load_corpus("images", task.tokenizer, task=task).examples(17)[0]  # imports what it needs
    tracemalloc.start()
    examples = load_corpus("many", task.tokenizer, task=task).examples(17)
    sizes = [example.pixel_values.nbytes for example in examples]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(sizes) / 10


@pytest.mark.parametrize("family", ["beit", "dinov2"])
def test_other_vision_transformers_lose_blocks(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "image_size": 16, "patch_size": 4}
    run = entrenar.compress(save(family, **sizes), "images", "out", keep=0.7, shrink=["blocks"], steps=0)
    assert run.model.config.num_hidden_layers == 2 and classify("out")


def test_networks_without_a_stack_of_blocks_are_only_distilled():
    resnet = save("resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    swin = save("swin", image_size=16, patch_size=2, embed_dim=8, depths=[1, 1], num_heads=[2, 2], window_size=2)
    for verb in ("compress", "distill", "prune", "quantize"):
        with pytest.raises(EntrenarError, match="ResNetForImageClassification is a convolutional network"):
            VERBS[verb](resnet)
    with pytest.raises(EntrenarError, match="SwinForImageClassification is built in stages"):
        VERBS["compress"](swin)
    assert not Path("out").exists()
    assert entrenar.distill("vit", "images", "out", student=resnet, steps=1) and classify("out")


@pytest.mark.parametrize(
    ("family", "architecture", "kind"),
    [
        ("moonshine", "MoonshineForConditionalGeneration", "speech"),
        ("wav2vec2", "Wav2Vec2ForCTC", "speech"),
        ("detr", "DetrForObjectDetection", "detection"),
        ("vit", "ViTModel", "no classification head"),
    ],
)
def test_other_kinds_are_refused_from_their_config_alone(family, architecture, kind):
    transformers.AutoConfig.for_model(family, architectures=[architecture]).save_pretrained("model")
    for verb in [*VERBS.values(), lambda model: entrenar.export(model, out="out.gguf")]:
        with pytest.raises(EntrenarError, match=rf"model is .*{kind}.*\({architecture}\)"):
            verb("model")
    assert not list(Path().glob("out*"))


def test_a_vit_still_teaches_a_plain_module_from_a_loader():
    student = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 3))
    loader = DataLoader(TensorDataset(torch.randn(8, 3, 16, 16), torch.arange(8) % 3), 4)
    for learner in (student, tiny_model("vit", TASK, seed=1)):
        trainer = DistillationTrainer(TrainerConfig(max_steps=2), tiny_model("vit", TASK), learner)
        trainer.fit(loader)
        assert trainer.state.global_step == 2


def test_an_adapter_merges_as_training_merged_it():
    entrenar.distill("vit", "images", "lora", student="vit", finetune="lora", alpha=0, steps=4)

    merged = entrenar.merge(["lora/adapter"], out="merged").model.state_dict()

    trained, before = (transformers.AutoModelForImageClassification.from_pretrained(name) for name in ("lora", "vit"))
    torch.testing.assert_close(merged, trained.state_dict())
    assert any(not torch.equal(weight, merged[name]) for name, weight in before.state_dict().items())
