"""llama.cpp's server, with one slot that it saves into a folder."""

from pathlib import Path
from typing import Any

from .installs import llama_server
from .rig import Rig
from .server import HttpError
from .system import unused_port


class Llama:
    def __init__(self, rig: Rig, model: Path, slots: Path, *options: object) -> None:
        port = unused_port()
        self.server = rig.serve(
            [
                *(llama_server(), "--model", model.with_suffix(".gguf"), "--offline", "--no-webui"),
                *("--host", "127.0.0.1", "--port", port, "--parallel", 1, "--cache-ram", 0),
                *("--slot-save-path", slots, *options),
            ],
            port,
        )

    def complete(self, prompt: object, tokens: int) -> Any:
        """Greedy. `timings.cache_n` in the answer counts the tokens that the slot spared."""
        request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "n_probs": 1}
        return self.server.post("/completion", request)

    def erase(self) -> None:
        self.server.post("/slots/0?action=erase")

    def save(self, name: str) -> None:
        self.server.post("/slots/0?action=save", {"filename": name})

    def restore(self, name: str) -> bool:
        """False if the file is missing or cut short, which leaves the slot empty."""
        try:
            self.server.post("/slots/0?action=restore", {"filename": name})
        except HttpError as error:
            if error.status != 400:
                raise
            return False
        return True
