"""A teacher and a student whose chat templates differ, and a cache of such a teacher."""

import pytest
from transformers import AutoTokenizer, GenerationConfig

import entrenar
from entrenar.errors import ModelError, StorageError
from entrenar.testing import save_tiny, tiny_tokenizer

CHATS = [{"prompt": f"Is it {n}?", "completion": "Yes"} for n in range(20)]
THEIRS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<mask>{% endfor %}"
OURS = tiny_tokenizer().chat_template


def saved(folder, template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    save_tiny(folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_two_templates_are_refused_until_one_is_chosen(tmp_path):
    teacher, student = saved(tmp_path / "teacher", THEIRS), saved(tmp_path / "student", OURS)
    with pytest.raises(ModelError, match="student and .*teacher have different chat templates"):
        entrenar.distill(teacher, student=student, data=CHATS, steps=1)
    with pytest.raises(ModelError, match="chat_template="):
        entrenar.evaluate(student, CHATS, against=teacher)


@pytest.mark.parametrize(
    ("own", "chosen", "kept", "stops"),
    [(OURS, "teacher", THEIRS, [2, 3]), (OURS, "student", OURS, 2), (None, None, THEIRS, [2, 3])],
)
def test_the_result_has_the_template_that_it_learnt_and_stops_at_its_marker(own, chosen, kept, stops, tmp_path):
    teacher, student, out = saved(tmp_path / "teacher", THEIRS), saved(tmp_path / "student", own), tmp_path / "out"
    run = entrenar.distill(teacher, student=student, data=CHATS, steps=1, chat_template=chosen, out=out)
    assert AutoTokenizer.from_pretrained(out).chat_template == kept and "not its own way" in str(run.report["notes"])
    assert GenerationConfig.from_pretrained(out).eos_token_id == stops


def test_a_cache_is_tied_to_every_file_of_its_teacher(tmp_path):
    teacher, student = saved(tmp_path / "teacher", OURS), saved(tmp_path / "student", OURS)
    options = {"student": student, "data": CHATS, "steps": 1, "max_windows": 1, "cache": tmp_path / "cache"}
    entrenar.distill(teacher, **options)
    (tmp_path / "teacher" / "README.md").write_text("A card changes no output.")
    entrenar.distill(teacher, **options)
    GenerationConfig(eos_token_id=3).save_pretrained(teacher)
    with pytest.raises(StorageError, match="teacher_files was"):
        entrenar.distill(teacher, **options)
