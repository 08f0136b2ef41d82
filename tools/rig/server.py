"""An inference server on loopback, with every process that it starts."""

from __future__ import annotations

import http.client
import json
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from .system import ROOT, RigError, environment, program, wait_until

# No server reports home, looks for a model or a cloud, or listens beyond loopback.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "NIXL_TELEMETRY_ENABLE": "n",
    "RAY_USAGE_STATS_ENABLED": "0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
_LOG_TAIL = 6000


class HttpError(RigError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """Runs `command`, which must listen on 127.0.0.1:`port`, and waits until `health` answers.

    The server can import this checkout's `tierfs`, and the modules in `python_path`.
    """

    def __init__(
        self,
        command: Sequence[object],
        port: int,
        folder: Path,
        *,
        variables: Mapping[str, str] | None = None,
        python_path: Sequence[Path] = (),
        health: str = "/health",
        patience: float = 600,
    ) -> None:
        self.port, self.folder, self.log = port, folder, folder / "server.log"
        own = {
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "client/python", *python_path])),
            "PYTHONDONTWRITEBYTECODE": "",  # or every start compiles torch anew
            "PYTHONUNBUFFERED": "1",
            "TIERFS_LIBRARY": str(program("libtierfs.so")),
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous-{port}",
        }
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env={**environment(), **OFFLINE, **own, **(variables or {})},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            wait_until(lambda: self._answers(health), "the server to start", patience, pause=0.25)
        except RigError as error:
            self.stop()
            raise RigError(f"{error}\n{self.log_tail()}") from None
        except BaseException:
            self.stop()
            raise

    def _answers(self, path: str) -> bool:
        if not self.running:
            raise RigError(f"the server ended with status {self.process.returncode}")
        with suppress(OSError, http.client.HTTPException, HttpError):
            self.get(path, timeout=30)
            return True
        return False

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def log_tail(self) -> str:
        return self.log.read_text(errors="replace")[-_LOG_TAIL:]

    def _request(
        self, method: str, path: str, body: str | None, headers: Mapping[str, str], timeout: float
    ) -> Any:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json", **headers})
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        if response.status >= 300:
            raise HttpError(response.status, f"{method} {path}: {response.status}: {text}")
        is_json = text and "json" in response.getheader("Content-Type", "")
        return json.loads(text) if is_json else text

    def get(self, path: str, *, timeout: float = 300) -> Any:
        """The answer, decoded if it is JSON. Any status but success raises HttpError."""
        return self._request("GET", path, None, {}, timeout)

    def post(
        self,
        path: str,
        body: object = None,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = 300,
    ) -> Any:
        """Like get(), and sends `body` as JSON."""
        text = None if body is None else json.dumps(body)
        return self._request("POST", path, text, headers or {}, timeout)

    def stop(self) -> None:
        """Lets the server tidy up, then kills what is left of its process group."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
