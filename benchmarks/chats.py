"""Everyday prompts that are neither among entrenar's openings nor among its report's, and how to judge answers to them."""

from typing import Any

import torch
from harness import divergence
from torch import Tensor

PROMPTS = [  # model-written
    "How long should I boil an egg for a soft yolk?",
    "What is the longest river in South America?",
    "Write a short thank-you note to a neighbour who watered my plants.",
    "Why do cats purr?",
    "Give me three tips for a first job interview.",
    "What is the difference between a debit card and a credit card?",
    "In Python, how can I swap the keys and values of a dictionary?",
    "My kettle is full of limescale. Any advice?",
    "Who painted the ceiling of the Sistine Chapel?",
    "Suggest a rainy-day activity for a six-year-old.",
    "Explain what a vaccine does, in simple words.",
    "We are moving house next month. Where do we begin?",
    "Draft a text to cancel tomorrow's dentist appointment.",
    "The printer says it is offline, but it is switched on.",
    "Tell me a very short story about a lighthouse keeper.",
    "What is 15% of 80?",
    "How can I stop putting off my homework?",
    "Do bananas ripen faster in a paper bag?",
    "Recommend a houseplant for a dark room.",
    "When should I write 'fewer' and when 'less'?",
    "Is it safe to use the Wi-Fi at an airport?",
    "Describe the planet Saturn in two sentences.",
    "I have rice, eggs and peas. What can I cook?",
    "What are the rules of tic-tac-toe?",
    "Is it better to stretch before or after running?",
    "What caused the Great Fire of London?",
    "Come up with a slogan for a dog-walking service.",
    "How does a refrigerator keep food cold?",
    "What is a spreadsheet used for?",
    "How do I ask my landlord to fix a leaking tap?",
    "Name four animals that live in the Arctic.",
    "What is the best way to learn to play the guitar?",
]


def greedy_answers(model: Any, tokenizer: Any, prompts: list[str] = PROMPTS) -> list[tuple[Tensor, Tensor]]:
    "The ids of each prompt, in its template, and of at most 64 tokens of the answer."
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=64, do_sample=False)[:, inputs.input_ids.shape[1] :]
    is_end = (written == tokenizer.eos_token_id).int()
    before_end = is_end.cumsum(1) - is_end == 0
    parts = zip(inputs.input_ids, inputs.attention_mask.bool(), written, before_end, strict=True)
    return [(ids[real], answer[kept]) for ids, real, answer, kept in parts]


def chat_divergence(original: Any, model: Any, answers: list[tuple[Tensor, Tensor]]) -> float:
    "The mean KL over the tokens of the original's `answers`."
    each = [divergence(original, model, [torch.cat(pair)])[len(pair[0]) - 1 : -1] for pair in answers]
    return float(torch.cat(each).mean())


def is_broken(text: str) -> bool:
    "Whether an answer is empty, or has some four words in a row three times."
    words = text.split()
    grams = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    return not words or any(grams.count(gram) >= 3 for gram in grams)
