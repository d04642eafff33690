"""A chat becomes the text that its template gives, labelled on what the model would itself write."""

import json
import random
from itertools import groupby

import pytest
from chat_templates import TEMPLATES, tokenizer_for
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from entrenar.console import collect_warnings
from entrenar.data import chat as chat_module
from entrenar.data.corpus import load_corpus
from entrenar.data.examples import IGNORE
from entrenar.errors import DataError
from entrenar.testing import sample_text, tiny_tokenizer


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def call(arguments=None, id="abc123xyz", **fields):
    function = {"name": "heat", "arguments": {"city": "Lima"} if arguments is None else arguments}
    return turn("assistant", tool_calls=[{"id": id, "type": "function", "function": function}], **fields)


HEAT = {"name": "heat", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": HEAT}]
ASKED, ANSWERED, RESULT = turn("user", "Hot?"), turn("assistant", "Yes"), turn("tool", "31", tool_call_id="abc123xyz")
EXCHANGE = [ASKED, ANSWERED]
TOOL_CHAT = [
    turn("system", "Be brief."),
    ASKED,
    call(),
    RESULT,
    ANSWERED,
    turn("user", "Yes"),
    turn("assistant", "<b>"),
]


def read(rows, tokenizer, **settings):
    "The last example's text, its learnt stretches, the summary and the warnings."
    with collect_warnings(echo=False) as warnings:
        corpus = load_corpus(rows if isinstance(rows, list) else [rows], tokenizer, **settings)
    example = corpus.examples(100_000)[-1]
    runs = groupby(zip(example.input_ids, example.is_target, strict=True), key=lambda pair: pair[1])
    learnt = [tokenizer.decode([token for token, _ in run]) for on, run in runs if on]
    return tokenizer.decode(example.input_ids), learnt, corpus.summary, " ".join(warnings)


CALL = '<tool_call>heat {"city": "Lima"}</tool_call>'
CHATML = [f"{CALL}<|im_end|>", "Yes<|im_end|>", "<b><|im_end|>"]
WRITTEN = {
    "chatml": CHATML,
    "generation blocks": CHATML,
    "always prompts": CHATML,
    "llama 3": ['{"name": "heat", "parameters": {"city": "Lima"}}<|eom|>', "Yes<|eot|>", "<b><|eot|>"],
    "qwen3": [*CHATML[:2], "<think>\n\n</think>\n\n<b><|im_end|>"],
    "qwen3 thinking": [*CHATML[:2], "\n</think>\n\n<b><|im_end|>"],
    "deepseek r1": ['<|call|>heat {"city": "Lima"}<|call_end|></s>', "Yes</s>", "<b></s>"],
    "gpt-oss": [
        ' to=heat<|message|>{"city": "Lima"}<|call|>',
        "<|channel|>final<|message|>Yes<|end|>",
        "<|channel|>final<|message|><b><|return|>",
    ],
    "mistral": ['[CALLS] {"name": "heat", "arguments": {"city": "Lima"}} abc123xyz</s>', " Yes</s>", " <b></s>"],
    "gemma 4": ["<|tool_call>heat city:Lima<tool_call|><|tool_response>", "Yes<turn|>", "<b><turn|>"],
    "two markers": [f"{text}<|text_end|><|turn_end|>" for text in (CALL, "Yes", "<b>")],
    "no marker": [f"\n{CALL}<|tool|>", "\nYes<|user|>", "\n<b>"],
    "phi-3": [f"{CALL}<|end|>", "Yes<|end|>", "<b><|end|>"],
}


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.parametrize("arguments", [{"city": "Lima"}, '{"city": "Lima"}'])
def test_a_call_its_result_and_the_answers(family, arguments):
    tokenizer, expected = tokenizer_for(family), list(TOOL_CHAT)
    if family == "deepseek r1":
        expected[2] = call('{"city": "Lima"}')
    text, learnt, *_ = read({"messages": [*TOOL_CHAT[:2], call(arguments), *TOOL_CHAT[3:]], "tools": TOOLS}, tokenizer)
    assert text == tokenizer.apply_chat_template(expected, tools=TOOLS, tokenize=False) and "(tool heat)" in text
    assert learnt == WRITTEN[family]


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.parametrize("off", [{"weight": 0}, {"train": False}, {"training": False}])
def test_a_turn_that_is_switched_off_is_read_and_not_learnt(family, off):
    tokenizer, chat = tokenizer_for(family), [*TOOL_CHAT[:4], ANSWERED | off, *TOOL_CHAT[5:]]
    text, learnt, *_ = read({"messages": chat}, tokenizer)
    assert text == read({"messages": TOOL_CHAT}, tokenizer)[0] and learnt == WRITTEN[family][::2]


def test_generation_blocks_agree():
    tokenizer = tokenizer_for("generation blocks")
    stock = tokenizer.apply_chat_template(TOOL_CHAT, tools=TOOLS, return_assistant_tokens_mask=True)
    (example,) = load_corpus([{"messages": TOOL_CHAT, "tools": TOOLS}], tokenizer).examples(999)
    assert example.input_ids == stock["input_ids"] and example.is_target == list(map(bool, stock["assistant_masks"]))


@pytest.mark.parametrize("family", sorted(set(TEMPLATES) - {"gpt-oss"}))
def test_parallel_calls_are_learnt_and_their_results_are_not(family):
    both = turn("assistant", tool_calls=call()["tool_calls"] + call({"city": "Oslo"}, "def456uvw")["tool_calls"])
    chat = [ASKED, both, RESULT | {"content": "RESULT1"}, turn("tool", "RESULT2", tool_call_id="def456uvw"), ANSWERED]
    text, (calls, answer), *_ = read({"messages": chat}, tokenizer_for(family))
    assert "Lima" in calls and "Oslo" in calls and "Yes" in answer
    assert "RESULT1" in text and "RESULT2" in text and "RESULT" not in calls + answer


def test_calls_that_a_template_drops_are_named():
    both = turn("assistant", tool_calls=call()["tool_calls"] + call({"city": "Oslo"})["tool_calls"])
    assert "'assistant.tool_calls'" in read({"messages": [ASKED, both]}, tokenizer_for("gpt-oss"))[3]
    _, learnt, summary, warnings = read({"messages": TOOL_CHAT, "tools": TOOLS}, tiny_tokenizer())
    assert learnt == ["Yes</s>", "<b></s>"] and "'tools'" in warnings and "tool_call_id" not in warnings
    assert summary["unused_fields"] == {"assistant.tool_calls": 1, "tool.tool_call_id": 1, "tools": 1}


@pytest.mark.parametrize("result", [[RESULT], []])
def test_a_result_between_the_call_and_the_words_of_one_message(result):
    message = call(content="Yes", tool_responses=None if result else [{"response": "31"}])
    text, learnt, *_ = read({"messages": [ASKED, message, *result]}, tokenizer_for("gemma 4"))
    assert "31" in text and learnt == WRITTEN["gemma 4"][:2]


@pytest.mark.parametrize("id", ["call_0123456789abcdef", None])
def test_mistral_gets_ids_that_it_accepts(id):
    text, learnt, *_ = read({"messages": [ASKED, call(id=id), RESULT | {"tool_call_id": id}]}, tokenizer_for("mistral"))
    assert f"31 {learnt[0][-13:-4]}[/RESULT]" in text


@pytest.mark.parametrize(
    ("family", "field", "written"),
    [
        ("qwen3", "reasoning_content", "<think>\nHmm\n</think>\n\nYes<|im_end|>"),
        ("qwen3 thinking", "reasoning_content", "Hmm\n</think>\n\nYes<|im_end|>"),
        (
            "gpt-oss",
            "thinking",
            "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>",
        ),
    ],
)
def test_reasoning_is_learnt_where_the_template_keeps_it_and_named_where_it_does_not(family, field, written):
    last, earlier = [ASKED, ANSWERED | {field: "Hmm"}], [ASKED, ANSWERED | {field: "Earlier"}]
    assert read({"messages": last}, tokenizer_for(family))[1::2] == ([written], "")
    _, learnt, _, warnings = read({"messages": earlier + last}, tokenizer_for(family))
    assert learnt == [WRITTEN[family][1], written] and f"'assistant.{field}' in 1" in warnings


def test_other_things_that_a_template_leaves_out_are_named():
    thought = [ASKED | {"name": "Ana"}, turn("assistant", "<think>Surely</think>Yes")]
    unused = read({"messages": thought}, tokenizer_for("deepseek r1"))[2]["unused_fields"]
    assert unused == {"user.name": 1, "assistant.content": 1}
    assert read({"messages": TOOL_CHAT}, tokenizer_for("mistral"))[2]["unused_fields"] == {"system.content": 1}
    assert "'tools'" in read({"messages": EXCHANGE, "tools": TOOLS}, tiny_tokenizer(), task="masked")[3]


def test_a_record_may_set_the_variables_of_a_template():
    row = {"messages": EXCHANGE, "chat_template_kwargs": {"enable_thinking": False, "mood": "calm"}}
    _, learnt, summary, _ = read(row, tokenizer_for("qwen3"))
    assert learnt == ["Yes<|im_end|>"] and summary["unused_fields"] == {"mood": 1}


@pytest.mark.parametrize("family", sorted(set(TEMPLATES) - {"no marker", "always prompts"}))
@pytest.mark.parametrize("chat", [EXCHANGE, [ASKED, call('{"city": "Lima"}')]])
def test_text_that_went_through_the_template_gains_nothing(family, chat, tmp_path):
    tokenizer = tokenizer_for(family)
    text = read({"messages": chat}, tokenizer)[0]
    if text.startswith("<s>"):
        tokenizer = with_bos(tokenizer)
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")
    assert read({"text": text}, tokenizer)[0] == read([tmp_path], tokenizer)[0] == text


@pytest.mark.parametrize("family", ["chatml", "llama 3", "qwen3 thinking", "mistral", "gpt-oss"])
def test_a_prompt_that_went_through_the_template_does_not_go_again(family):
    tokenizer = tokenizer_for(family)
    text, learnt, *_ = read({"messages": EXCHANGE}, tokenizer)
    prompt = tokenizer.apply_chat_template([ASKED], tokenize=False, add_generation_prompt=True)
    assert read({"prompt": prompt, "completion": text.removeprefix(prompt)}, tokenizer)[:2] == (text, learnt)


def test_a_long_chat_is_rendered_a_few_times_for_each_answer(monkeypatch):
    tokenizer, calls = tokenizer_for("mistral"), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k))
    assert read({"messages": [TOOL_CHAT[0], *EXCHANGE * 50]}, tokenizer)[1] == [" Yes</s>"] * 50
    assert len(calls) < 4 * 50 + 20


def test_smollm2():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [ASKED, turn("assistant", "No.", weight=0), ASKED, turn("assistant", "It is 31 °C.")]
    text, learnt, _, warnings = read({"messages": chat, "tools": TOOLS}, tokenizer)
    assert text == tokenizer.apply_chat_template(chat, tokenize=False) == read({"text": text}, tokenizer)[0]
    assert learnt == ["It is 31 °C.<|im_end|>"] and "'tools'" in warnings


def sharegpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


WRONG, BRIEF, ONE, TWO = turn("assistant", "No"), TOOL_CHAT[0], turn("user", "One"), turn("assistant", "Two")
FUNCTION = {"name": "heat", "arguments": '{"city": "Lima"}'}
CALLED = {"messages": [ASKED, call(), RESULT, ANSWERED], "tools": TOOLS}
AFTER_CONTEXT = {"messages": [ONE, TWO | {"weight": 0}, *EXCHANGE]}
SHAPES = {
    "prompt and completion": ({"prompt": [ONE, TWO, ASKED], "completion": [ANSWERED]}, AFTER_CONTEXT, ""),
    "preference": ({"prompt": "Hot?", "chosen": "Yes", "rejected": "No"}, None, "rejected"),
    "preference in turns": ({"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [WRONG]}, None, "rejected"),
    "preference that repeats": ({"prompt": "Hot?", "chosen": EXCHANGE, "rejected": [ASKED, WRONG]}, None, "rejected"),
    "implicit preference": (
        {"chosen": [ONE, TWO, *EXCHANGE], "rejected": [ONE, TWO, ASKED, WRONG]},
        AFTER_CONTEXT,
        "rejected",
    ),
    "implicit texts": ({"chosen": "It is hot", "rejected": "It is not"}, {"text": "It is hot"}, "rejected"),
    "unpaired preference": ({"prompt": "Hot?", "completion": "Yes", "label": True}, None, ""),
    "a label that is no verdict": ({"prompt": "Hot?", "completion": "Yes", "label": 0}, None, "label"),
    "tools as text": (CALLED | {"tools": json.dumps(TOOLS)}, CALLED, ""),
    "alpaca": (
        {"instruction": "Hot?", "input": "", "output": "Yes", "system": "Be brief.", "history": [["One", "Two"]]},
        {"messages": [BRIEF, ONE, TWO, *EXCHANGE]},
        "",
    ),
    "alpaca preference": ({"instruction": "Hot?", "input": "", "chosen": "Yes", "rejected": "No"}, None, "rejected"),
    "sharegpt": (
        {
            "conversations": sharegpt(
                ("human", "Hot?"), ("function_call", json.dumps(FUNCTION)), ("observation", "31"), ("gpt", "Yes")
            ),
            "tools": json.dumps([HEAT]),
        },
        CALLED,
        "",
    ),
    "sharegpt preference": (
        {
            "conversations": sharegpt(("human", "Hot?")),
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        None,
        "rejected",
    ),
    "two system prompts": (
        {"messages": [BRIEF, *EXCHANGE], "system": "Go on."},
        {"messages": [BRIEF, *EXCHANGE]},
        "system",
    ),
    "no images": ({"messages": EXCHANGE, "images": []}, None, "images"),
    "a question to learn": ({"messages": [ASKED | {"train": True}, ANSWERED]}, None, "user.weight"),
    "functions": (
        {
            "messages": [
                ASKED,
                {"role": "assistant", "content": None, "function_call": FUNCTION},
                {"role": "function", "name": "heat", "content": "31"},
                ANSWERED | {"weight": 1},
            ],
            "functions": [HEAT],
            "parallel_tool_calls": False,
        },
        CALLED,
        "",
    ),
    "content parts": ({"messages": [turn("user", [{"type": "text", "text": "Hot?"}]), ANSWERED]}, None, ""),
    "a refusal": ({"messages": [ASKED, turn("assistant", None, refusal="Yes")]}, None, ""),
    "a result that is data": (
        {"messages": [ASKED, call(), turn("tool", {"c": 31}), ANSWERED]},
        {"messages": [ASKED, call(), turn("tool", '{"c": 31}'), ANSWERED]},
        "",
    ),
    "openai preference": (
        {
            "input": {"messages": [ASKED], "tools": TOOLS, "parallel_tool_calls": True},
            "preferred_output": [ANSWERED],
            "non_preferred_output": [WRONG],
        },
        {"messages": EXCHANGE, "tools": TOOLS},
        "non_preferred_output",
    ),
    "masks": (
        {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 1, 1, 1], "assistant_masks": [True, True, False, True]},
        {"input_ids": [5, 6, 7, 8], "labels": [IGNORE, 6, IGNORE, 8]},
        "",
    ),
    "a pack": ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, {"input_ids": [7, 8]}, ""),
    "positions": ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, {"input_ids": [7, 8]}, ""),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_is_read_whole(shape):
    (row, plainly, warned), tokenizer = SHAPES[shape], tokenizer_for("chatml")
    text, learnt, _, warnings = read(row, tokenizer)
    assert (text, learnt) == read(plainly or {"messages": EXCHANGE}, tokenizer)[:2]
    assert f"'{warned}'" in warnings if warned else not warnings


def test_segments_are_joined_as_they_are():
    parts = [("<s>Hello\n", True), ("hi there ", False), ("farewell</s>", True)]
    text, learnt, *_ = read({"segments": [{"text": text, "label": on} for text, on in parts]}, tiny_tokenizer())
    assert text == "<s>Hello\nhi there farewell</s>" and learnt == ["<s>Hello\n", "farewell</s>"]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": [ASKED]}, "prompt-only"),
        ({"prompt": "Hot?", "completions": ["It is 31.", "Yes"], "labels": [True, False]}, "stepwise"),
        ({"messages": EXCHANGE, "images": ["cat.png"]}, "'images'"),
        ({"instruction": "Hot?", "output": "Yes", "audios": ["a.wav"]}, "'audios'"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {}}]), ANSWERED]}, "image_url"),
        ({"messages": [ASKED, ANSWERED | {"train_detail": [{"begin_offset": 0}]}]}, "train_detail"),
        ({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}, "`weight` 0.5"),
        ({"messages": [ASKED, call("{city")]}, "`arguments`"),
        ({"messages": EXCHANGE, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "'chat_template'"),
        ({"prompt": "Hot?", "completion": "No", "label": False}, "is false"),
        ({"input_ids": [5, 6], "completion_mask": [1]}, "completion_mask"),
    ],
)
def test_a_shape_is_refused_by_name(row, named):
    with pytest.raises(DataError, match=named):
        read(row, tokenizer_for("chatml"))


@pytest.mark.parametrize("verdict", [{"label": False}, {"label": "False"}, {"kto_tag": False}, {"kto_tag": 0}])
@pytest.mark.parametrize("row", [{"messages": EXCHANGE}, {"prompt": "Hot?", "completion": "Yes"}])
@pytest.mark.parametrize("before", [1, 149])
def test_an_undesirable_answer_is_left_out(verdict, row, before):
    _, _, summary, warnings = read([row] * before + [row | verdict], tiny_tokenizer())
    assert summary["records"] == before and summary["dropped"] == {"undesirable": 1} and "is false" in warnings


@pytest.mark.parametrize(
    ("row", "late"),
    [
        ({"messages": EXCHANGE}, {"system": "Be brief."}),
        ({"messages": EXCHANGE}, {"tools": TOOLS}),
        ({"instruction": "Hot?", "output": "Yes"}, {"system": "Be brief.", "input": "Lima", "history": [["a", "b"]]}),
        ({"input_ids": [5, 6]}, {"labels": [IGNORE, 6]}),
    ],
)
def test_a_column_that_turns_up_late_is_used_or_named(row, late, tmp_path):
    rows, tokenizer = [row] * 149 + [row | late | {"note": "a", "reasoning": "b"}], tokenizer_for("chatml")
    (path := tmp_path / "late.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    text, learnt, summary, warnings = read([path], tokenizer)
    assert (text, learnt) == read(row | late, tokenizer)[:2] != read(row, tokenizer)[:2]
    assert summary["sources"][0]["unused_columns"] == ["note", "reasoning"] and "from 'reasoning'," in warnings


def test_parquet_lends_no_call_the_arguments_of_another(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows, tokenizer = [{"messages": [ASKED, call({key: "Lima"})]} for key in ("town", "city")], tokenizer_for("chatml")
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "calls.parquet")
    assert read([tmp_path / "calls.parquet"], tokenizer)[1] == CHATML[:1]


def with_bos(tokenizer):
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.mark.parametrize("source", ["file", "records", "ids"])
@pytest.mark.parametrize("seq_len", [2, 16, 61])
def test_every_window_starts_with_the_bos_that_the_model_expects(source, seq_len, tmp_path):
    tokenizer, text = with_bos(tiny_tokenizer()), sample_text(3000)
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    data = {"file": tmp_path / "text.txt", "records": [text, text[:59], text], "ids": [tokenizer.encode(text)]}[source]
    corpus = load_corpus(data, tokenizer)
    for part in (corpus, *corpus.split(0.1)):
        examples, windows = part.examples(seq_len), part.windows(3, seq_len, seed=0)
        assert examples.lengths == list(map(len, examples)) and max(examples.lengths) == seq_len
        assert all(e.input_ids[0] == 1 and e.input_ids[1] != 1 for e in (*examples, *windows))
        assert list(map(len, windows)) == [seq_len] * 3
        stored = [token for span in part.spans for token in part.fitter.store.read(*span) if token != 1]
        assert [token for example in examples for token in example.input_ids[1:]] == stored


def test_ids_that_came_without_a_bos_get_none():
    assert [e.input_ids for e in load_corpus([[5, 6, 7]], with_bos(tiny_tokenizer())).examples(2)] == [[5, 6], [7]]


@pytest.mark.parametrize("name", [*TEMPLATES, None])
def test_answers_that_are_found_verbatim_get_the_labels_that_rendering_gives(name, monkeypatch):
    encoder, rng = chat_module.ChatEncoder(tokenizer_for(name or "chatml"), bool(name)), random.Random(0)
    words = ["Yes", "Hot?", " a ", "a\n", "", "<think>x</think>y", "x</think>y", "\nb", "[1] c", "a<|im_end|>"]
    chats = [
        [turn("system", "Be brief.")] * rng.randrange(2)
        + [turn(role, rng.choice(words)) for role in ("user", "assistant") * rng.randint(1, 3)]
        for _ in range(60)
    ]
    quick = list(map(encoder, chats))
    monkeypatch.setattr(chat_module, "_verbatim", lambda *_: None)
    assert quick == list(map(encoder, chats))
