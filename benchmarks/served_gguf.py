"""Put the everyday prompts to a GGUF file in llama.cpp, through a llama-server on loopback."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gguf
import httpx
import torch
from chats import PROMPTS
from torch import Tensor

Pairs = list[tuple[list[int], list[int]]]  # the ids of each prompt, and of its answer


@contextmanager
def serving(file: Path, *flags: str) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [
        "llama-server",
        "-m",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        torch.get_num_threads(),
        "-c",
        1024,
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen([*map(str, words), "-np", "1", *flags], **quiet) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.HTTPError):
                    client.get("/health").raise_for_status()
                    break
                time.sleep(0.2)
            yield client
        finally:
            server.kill()


def greedy_answers(file: Path, tokenizer: Any) -> Pairs:
    "At most 64 tokens of each."
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    request = {"n_predict": 64, "temperature": 0, "return_tokens": True}
    with serving(file) as client:
        return [(ids, client.post("/completion", json=request | {"prompt": ids}).json()["tokens"]) for ids in prompts]


def log_probabilities(file: Path, pairs: Pairs) -> Tensor:
    "For every token of the answers. The server gives the last hidden states, and the head is the file's own."
    tensors, states = {one.name: one for one in gguf.GGUFReader(file).tensors}, []
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    with serving(file, "--embeddings", "--pooling", "none") as client:
        for prompt, answer in pairs:
            (reply,) = client.post("/embeddings", json={"content": prompt + answer}).raise_for_status().json()
            states += reply["embedding"][len(prompt) - 1 : -1]
    return (torch.tensor(states) @ torch.tensor(gguf.dequantize(head.data, head.tensor_type)).T).log_softmax(-1)
