"""A report from end to end: chats for a chat model, an interval for each figure of each task, and a verdict."""

import json
from pathlib import Path

import pytest

import entrenar
from entrenar.report.page import report_html, summary_html
from entrenar.report.verdict import judge
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer, tiny_wordpiece

LINES = [line.strip() for line in sample_text(3000).splitlines() if len(line) > 40][:24]
RECORDS = {
    "classification": [{"text": line, "label": number % 2} for number, line in enumerate(LINES)],
    "embedding": [
        {"sentence1": line, "sentence2": line[number:], "score": -number} for number, line in enumerate(LINES)
    ],
    "reranking": [{"query": LINES[n // 3], "passage": line, "label": int(n % 3 == 0)} for n, line in enumerate(LINES)],
    "question-answering": [{"question": "What?", "context": line, "answer": line.split()[1]} for line in LINES],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")  # these take most of a tiny run's time


def test_a_chat_model_is_judged_on_chats_though_its_data_is_text():
    model = save_tiny("model", initializer_range=0.3)
    run = entrenar.prune(model, [sample_text(2000)], "out", method="magnitude", sparsity=0.8, seq_len=32, max_windows=4)
    report, page = run.report, Path("out/report.html").read_text(encoding="utf-8")
    verdict = report["verdict"]
    assert (verdict["level"], verdict["figure"], verdict["value"]) == ("damaged", "chat_kl", report["after"]["chat_kl"])
    for view in repr(run), page, summary_html(report), Path("out/README.md").read_text(encoding="utf-8"):
        assert (
            view.index("The result is damaged") < view.index("original, on chats") < view.index("original, on the data")
        )
    assert page.count('class="said"') == 2 * (len(report["answers"]["prompts"]) + 1) and "beyond 0.7" in page


def test_a_model_beside_itself_has_not_changed():
    run = entrenar.evaluate(model := save_tiny("model"), LINES, against=model, max_windows=2)
    assert (
        run.report["verdict"]["level"] == "close" and run.report["answers"]["before"] == run.report["answers"]["after"]
    )
    assert next(line for line in repr(run).splitlines() if line.startswith("perplexity")).endswith("no change")


def test_an_export_with_no_data_is_measured_on_chats():
    report = entrenar.export(tiny_model(), out="model.gguf", tokenizer=tiny_tokenizer(), type="q8_0").report
    assert (
        "kl" not in report["after"] and 0 <= report["after"]["chat_kl"] < 0.01 and report["verdict"]["level"] == "close"
    )


@pytest.mark.parametrize("task", RECORDS)
def test_each_figure_has_an_interval_that_the_seed_fixes(task):
    models = [
        tiny_model("bert", task, seed, initializer_range=0.3, num_labels=1 if task == "reranking" else 2)
        for seed in (0, 1)
    ]
    first, again = (
        entrenar.evaluate(models[1], RECORDS[task], against=models[0], tokenizer=tiny_wordpiece()).report
        for _ in range(2)
    )
    figures = {key: value for key, value in first["after"].items() if isinstance(value, float)}
    assert first["task"] == task and first["intervals"]["after"].keys() == figures.keys()
    for key in figures.keys() - {"latency_ms"}:
        low, high = first["intervals"]["after"][key]
        assert low <= figures[key] <= high and again["intervals"]["after"][key] == [low, high]
    assert first["verdict"]["level"] == "damaged"


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_older_report_gets_a_verdict_and_no_intervals(version):
    report = json.loads(
        (Path(__file__).parent / "fixtures" / version / "finished/report.json").read_text(encoding="utf-8")
    )
    assert (
        judge(report)["figure"] == "kl"
        and judge(report)["sentence"] in (page := report_html(report))
        and "±" not in page
    )
