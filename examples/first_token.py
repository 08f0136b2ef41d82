"""Times llama-server's first token: after a recompute, and after a hit in each tier.

Start the server on a mount that has a remote, and give the same directory here:

    tierfs s3://bucket/kv /mnt/kv --class cache
    llama-server -m MODEL.gguf -c 4096 -np 1 --cache-ram 0 --slot-save-path /mnt/kv &
    python3 examples/first_token.py /mnt/kv

It needs only Python and tierctl. `make first-token` sets up all of this, with a local MinIO.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path
from typing import Any, NamedTuple


class Answer(NamedTuple):
    milliseconds: float
    computed_tokens: int
    first_token: str


class Llama:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, path: str, **body: object) -> Any:
        with self.opener.open(self.url + path, json.dumps(body).encode()) as response:
            return json.load(response)

    def ask(self, prompt: list[int], saved: Path | None) -> Answer:
        """Starts from an empty slot. The time includes the restore."""
        self.post("/slots/0?action=erase")
        began = time.perf_counter()
        if saved:
            self.post("/slots/0?action=restore", filename=saved.name)
        reply = self.post("/completion", prompt=prompt, n_predict=1, temperature=0, id_slot=0)
        took = time.perf_counter() - began
        return Answer(1000 * took, reply["timings"]["prompt_n"], reply["content"])


def long_prompt(llama: Llama, length: int) -> list[int]:
    log = "".join(f"Day {day}: all is well. " for day in range(length // 4 + 1))
    question = llama.post("/tokenize", content="\nThe diary above is")["tokens"]
    return [*llama.post("/tokenize", content=log)["tokens"][:length], *question][-length:]


def from_every_tier(llama: Llama, prompt: list[int], folder: Path) -> dict[str, Answer]:
    saved = folder / f"first-token-{uuid.uuid4().hex}.bin"

    def tierctl(*words: str) -> None:
        subprocess.run(["tierctl", *words, saved], check=True, stdout=subprocess.DEVNULL)

    answers = {"recompute": llama.ask(prompt, None)}
    try:
        llama.post("/slots/0?action=save", filename=saved.name)
        tierctl("sync")
        answers["memory"] = llama.ask(prompt, saved)
        for source, tier in (("disk", "disk"), ("S3", "remote")):
            tierctl("evict", "--to", tier)
            answers[source] = llama.ask(prompt, saved)
    finally:
        saved.unlink(missing_ok=True)
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the server's --slot-save-path")
    parser.add_argument("--port", type=int, default=8080, help="the server's (%(default)s)")
    parser.add_argument("--tokens", type=int, default=2048, help="in the prompt (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")

    llama = Llama(options.port)
    try:
        answers = from_every_tier(llama, long_prompt(llama, options.tokens), options.folder)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{error}\nIs llama-server on {llama.url}, saving slots in a mount with a remote?")
    if options.json:
        print(json.dumps({source: answer._asdict() for source, answer in answers.items()}))
    else:
        print(f"{'KV cache':<10}{'tokens computed':>16}{'first token':>14}")
        for source, (milliseconds, computed, token) in answers.items():
            print(f"{source:<10}{computed:>16}{milliseconds:>11,.0f} ms  {token!r}")
    if len({answer.first_token for answer in answers.values()}) > 1:
        sys.exit("The answers differ.")


if __name__ == "__main__":
    main()
