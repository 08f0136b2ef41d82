"""Time to first token on llama-server, which examples/first_token.py measures.

Run as a module, it sets up the server and shows that example's output.
"""

import json
import sys

from rig import MIB, Rig, RigError, Tierfs, program, run
from rig.installs import models
from rig.llama import Llama
from rig.system import ROOT

from .load import Plan
from .tables import Table

TOKENS = 2048


def set_up(rig: Rig, tokens: int) -> tuple[Tierfs, list[object]]:
    """The mount, and the command that runs the example on it."""
    mount = rig.mount("--class", "cache", memory=512 * MIB, remote=True)
    llama = Llama(rig, models().original, mount.path, "--ctx-size", 2 * tokens)
    return mount, [
        *("env", f"PATH={program('tierctl').parent}", sys.executable),
        *(ROOT / "examples/first_token.py", mount.path),
        *("--port", llama.server.port, "--tokens", tokens),
    ]


def first_token(rig: Rig, plan: Plan, tokens: int = TOKENS) -> Table:
    """Time to first token on llama-server, on the CPU. It downloads the server and a model."""
    table = Table(f"SmolLM2-135M on a CPU, {tokens:,} tokens")
    mount, example = set_up(rig, tokens)
    counters = ("disk_read_bytes", "downloaded_bytes")
    for _ in range(plan.rounds):
        before = [mount.figure(name) for name in counters]
        answers = json.loads(run(*example, "--json", timeout=3600))
        computed = [answer["computed_tokens"] for answer in answers.values()]
        if computed != [tokens, 1, 1, 1]:
            raise RigError(f"one recompute and three hits should not compute {computed} tokens")
        if any(mount.figure(name) == old for name, old in zip(counters, before)):
            raise RigError("a hit did not come from its tier")
        for source, answer in answers.items():
            label = source if source == "recompute" else f"hit from {source}"
            table.add(label, "first token, ms", answer["milliseconds"])
    return table


if __name__ == "__main__":
    try:
        with Rig() as own_rig:
            print(run(*set_up(own_rig, TOKENS)[1], timeout=3600), end="")
    except RigError as error:
        sys.exit(f"first-token: {error}")
