"""Small chat templates, each with the habits of one family of models, and tokenizers that carry them."""

import re

from entrenar.testing import tiny_tokenizer


def _each(body, before="", prompt="", otherwise=""):
    "A template that writes `body` for each message `m`. `asked.last` is the place of the last question."
    source = (
        "{% set asked = namespace(last=-1) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}"
        f"{before}{{% for m in messages %}}{body}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% else %}}{otherwise}{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # Jinja would trim a line break after a block


def _calls(body):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + body + "{% endfor %}"


_TOOLS = "{% for t in tools or [] %}(tool {{ t.function.name }}){% endfor %}"
_JSON_CALLS = _calls("<tool_call>{{ f.name }} {{ f.arguments | tojson }}</tool_call>")
_CHATML_ROLE = "<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
_CHATML_PROMPT = "<|im_start|>assistant\n"
_REASONING = (
    "{% if m.role == 'assistant' and loop.index0 > asked.last and (loop.last or m.reasoning_content) %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
)
_QWEN3 = _CHATML_ROLE + _REASONING + "{{ m.content }}" + _JSON_CALLS + "<|im_end|>\n"

TEMPLATES = {
    "chatml": _each(_CHATML_ROLE + "{{ m.content }}" + _JSON_CALLS + "<|im_end|>\n", _TOOLS, _CHATML_PROMPT),
    "generation blocks": _each(
        _CHATML_ROLE
        + ("{% if m.role == 'assistant' %}{% generation %}{{ m.content }}" + _JSON_CALLS + "<|im_end|>")
        + "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}\n",
        _TOOLS,
        _CHATML_PROMPT,
    ),
    "llama 3": _each(
        "<|head|>{{ 'ipython' if m.role == 'tool' else m.role }}<|body|>\n\n{% if m.tool_calls %}"
        + _calls("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}")
        + "<|eom|>{% else %}{{ m.content | trim }}<|eot|>{% endif %}",
        "{{ bos_token }}" + _TOOLS,
        "<|head|>assistant<|body|>\n\n",
    ),
    "qwen3": _each(
        _QWEN3, _TOOLS, _CHATML_PROMPT + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    ),
    "qwen3 thinking": _each(_QWEN3, _TOOLS, _CHATML_PROMPT + "<think>\n"),
    # It never keeps reasoning, takes arguments as a string, and writes no header after a result.
    "deepseek r1": _each(
        "{% if m.role == 'user' %}<|User|>{{ m.content }}{% elif m.role == 'system' %}{{ m.content }}"
        "{% elif m.role == 'tool' %}<|output|>{{ m.content }}<|output_end|>"
        "{% else %}{% if messages[loop.index0 - 1].role != 'tool' %}<|Assistant|>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}"
        + _calls("<|call|>{{ f.name + ' ' + f.arguments }}<|call_end|>")
        + "{{ eos_token }}{% endif %}",
        "{{ bos_token }}" + _TOOLS,
        "{% if messages[-1].role != 'tool' %}<|Assistant|><think>\n{% endif %}",
    ),
    "gpt-oss": _each(
        "{% if m.role == 'tool' %}{% set calls = messages[:loop.index0] | selectattr('tool_calls') | list %}"
        "{{ raise_exception('A result needs a call') if not calls }}"
        "<|start|>functions.{{ calls[-1].tool_calls[0].function.name }}<|message|>{{ m.content | tojson }}<|end|>"
        "{% elif m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
        "{% set over = loop.last and not add_generation_prompt %}"
        "{% set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
        "{% if m.thinking and (over or m.tool_calls and not answered | list) %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>assistant"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        " to={{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if over else '<|end|>' }}{% endif %}"
        "{% endif %}",
        _TOOLS,
        "<|start|>assistant",
    ),
    # The tools go before the last question, and the system prompt into it only while it is unanswered.
    "mistral": _each(
        "{% if m.role == 'user' %}{% if loop.index0 == asked.last %}" + _TOOLS + "{% endif %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
        "{{ raise_exception('Ids have nine characters') if m.tool_call_id | length != 9 }}"
        "[RESULT] {{ m.content }} {{ m.tool_call_id }}[/RESULT]{% elif m.tool_calls %}[CALLS]"
        + _calls("{{ raise_exception('Ids have nine characters') if c.id | length != 9 }} {{ f | tojson }} {{ c.id }}")
        + "{{ eos_token }}{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}{% endif %}",
        "{{ bos_token }}",
    ),
    # Results are written inside the model's turn, which then goes on with no new header.
    "gemma 4": _each(
        "{% if m.role != 'tool' %}{% set rest = messages[loop.index:] %}"
        "{% if loop.first or messages[loop.index0 - 1].role != 'tool' %}"
        "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{% endif %}"
        + _calls(
            "<|tool_call>{{ f.name }}{% for k, v in f.arguments.items() %} {{ k }}:{{ v }}{% endfor %}<tool_call|>"
        )
        + "{% set results = m.tool_responses or rest[:m.tool_calls | length] | selectattr('role', 'eq', 'tool') | list %}"
        "{% for r in results %}<|tool_response>{{ r.content or r.response }}<tool_response|>{% endfor %}"
        "{{ m.content | trim }}{% if m.tool_calls and not results %}<|tool_response>"
        "{% elif m.content or not results %}<turn|>\n{% endif %}{% endif %}",
        "{{ bos_token }}" + _TOOLS,
        "{% if messages[-1].role != 'tool' %}<|turn>model\n{% endif %}",
    ),
    "two markers": _each(
        "<|turn|>{{ m.role }}<|text|>{{ m.content }}" + _JSON_CALLS + "<|text_end|><|turn_end|>",
        _TOOLS,
        "<|turn|>assistant<|text|>",
    ),
    # As in GLM, the model stops by writing who speaks next.
    "no marker": _each("{{ '<|' + m.role + '|>' }}\n{{ m.content }}" + _JSON_CALLS, _TOOLS, "<|assistant|>"),
    "phi-3": _each(
        "{{ '<|' + m.role + '|>' }}\n{{ m.content }}" + _JSON_CALLS + "<|end|>\n",
        _TOOLS,
        "<|assistant|>\n",
        "{{ eos_token }}",
    ),
    "always prompts": _each(
        _CHATML_ROLE + "{{ m.content }}" + _JSON_CALLS + "<|im_end|>", _TOOLS, _CHATML_PROMPT, _CHATML_PROMPT
    ),
}


def tokenizer_for(family):
    "The tiny tokenizer with one of the templates, whose markers are single tokens."
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATES[family]
    markers = re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z]+\]", TEMPLATES[family])
    tokenizer.add_tokens(sorted({*markers, "<|user|>", "<|assistant|>", "<|tool|>"}))
    return tokenizer
