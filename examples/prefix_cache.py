"""Skips a language model's prefill with a KV cache that another mount stored.

Mount one bucket twice, as two machines would, and give both mountpoints:

    tierfs s3://bucket/kv /mnt/a --class cache
    tierfs s3://bucket/kv /mnt/b --class cache
    python examples/prefix_cache.py /mnt/a /mnt/b

It runs on the CPU, with torch, safetensors and transformers 5.27. The cache is plain files; only
moving them between tiers, for the sake of the timings, takes tierctl.
"""

from __future__ import annotations

import argparse
import hashlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

BLOCK_TOKENS = 128
NEW_TOKENS = 12


class Answer(NamedTuple):
    tokens: list[int]
    cached_tokens: int
    seconds_to_first_token: float


def long_prompt(tokenizer: Any, length: int) -> list[int]:
    cities = ("Lisbon", "Osaka", "Nairobi", "Lima", "Oslo", "Perth", "Quebec")
    log = "".join(f"Ship {n} sails to {cities[n * n % 7]}. " for n in range(length // 4))
    question: list[int] = tokenizer.encode("\nThe list above describes")
    return [*tokenizer.encode(log, verbose=False)[: length - len(question)], *question]


def block_names(model: Any, prompt: list[int]) -> list[str]:
    """A name covers all the tokens up to the block's end. The last token is always computed."""
    chain = hashlib.sha256(f"{model.name_or_path} {model.dtype}".encode())
    names = []
    for end in range(BLOCK_TOKENS, len(prompt), BLOCK_TOKENS):
        chain.update(repr(prompt[end - BLOCK_TOKENS : end]).encode())
        names.append(f"{chain.hexdigest()}.safetensors")
    return names


def store(folder: Path, names: list[str], cache: Any) -> None:
    whole = torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])
    for name, block in zip(names, whole.split(BLOCK_TOKENS, dim=-2)):
        unfinished = folder / f"{name}.tmp"
        unfinished.write_bytes(safetensors.torch.save({"kv": block.contiguous()}))
        unfinished.rename(folder / name)


def load(folder: Path, names: list[str]) -> Any:
    """The longest stored prefix. The run of lookups tells tierfs what to fetch ahead."""
    present = [(folder / name).exists() for name in names]
    blocks = []
    for name in names[: [*present, False].index(False)]:
        try:
            blocks.append(safetensors.torch.load((folder / name).read_bytes())["kv"])
        except FileNotFoundError:
            break
    cache = DynamicCache()
    if blocks:
        for layer, (keys, values) in enumerate(torch.cat(blocks, dim=-2)):
            cache.update(keys, values, layer)
    return cache


def answer(model: Any, prompt: list[int], folder: Path) -> Answer:
    """Continues the prompt from whatever the folder has, and stores it if it had nothing."""
    began, names = time.perf_counter(), block_names(model, prompt)
    cache = load(folder, names)
    cached = cache.get_seq_length()

    def next_token(tokens: list[int]) -> int:
        output = model(torch.tensor([tokens]), cache=cache, logits_to_keep=1)
        return int(output.logits.argmax())

    tokens = [next_token(prompt[cached:])]
    seconds = time.perf_counter() - began
    while len(tokens) < NEW_TOKENS:
        tokens.append(next_token(tokens[-1:]))
    if not cached:
        store(folder, names, cache)
    return Answer(tokens, cached, seconds)


def tierctl(*words: str | Path) -> None:
    subprocess.run(["tierctl", *words], check=True, stdout=subprocess.DEVNULL)


def from_every_tier(model: Any, prompt: list[int], first: Path, cold: Path) -> dict[str, Answer]:
    with tempfile.TemporaryDirectory(prefix="example-", dir=first) as name:
        folder = Path(name)
        answers = {"recompute": answer(model, prompt, folder)}
        tierctl("sync", folder)
        answers["memory"] = answer(model, prompt, folder)
        tierctl("evict", "--to", "disk", folder)
        answers["disk"] = answer(model, prompt, folder)
        tierctl("refresh", cold)
        answers["S3"] = answer(model, prompt, cold / folder.name)
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=Path, help="a mount with a remote")
    parser.add_argument("cold", type=Path, help="another mount of the same remote")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2049, help="the length of the prompt")
    options = parser.parse_args()
    if options.tokens <= BLOCK_TOKENS:
        parser.error(f"--tokens must be over {BLOCK_TOKENS}, the length of a block")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt = long_prompt(tokenizer, options.tokens)
    with torch.inference_mode():
        model(torch.tensor([prompt[:BLOCK_TOKENS]]))  # so that no timing pays for the first call
        answers = from_every_tier(model, prompt, options.first, options.cold)

    print(f"{'KV cache':<10}{'cached tokens':>14}{'first token':>14}  next tokens")
    for source, (tokens, cached, seconds) in answers.items():
        print(f"{source:<10}{cached:>14}{seconds * 1000:>11.0f} ms  {tokenizer.decode(tokens)!r}")
    if any(other.tokens != answers["recompute"].tokens for other in answers.values()):
        sys.exit("The answers differ.")
    if not answers["S3"].cached_tokens:
        sys.exit(f"{options.cold} saw nothing: is it a mount of the same remote?")


if __name__ == "__main__":
    main()
