"""`vllm serve` on the CPU, with the stand-ins of vllm_stand_ins.py."""

import json
import uuid
from pathlib import Path

from harness import Answer
from rig import MIB, unused_port

BLOCK_TOKENS = 64
PATIENCE = 1800  # seconds for a start, which takes one minute only on an idle machine
VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",  # the empty value keeps Triton enabled
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker runs in the engine's process
    "VLLM_ENGINE_READY_TIMEOUT_S": str(PATIENCE),
    "VLLM_SERVER_DEV_MODE": "1",  # the endpoints that reset caches and update weights
    "VLLM_TARGET_DEVICE": "cpu",
}
OPTIONS = [
    *("--worker-cls", "vllm_stand_ins.Worker", "--dtype", "float32", "--enforce-eager"),
    *("--compilation-config", json.dumps({"custom_ops": ["none"]})),
    *("--kernel-config", json.dumps({"enable_jit_warmup": False})),
    *("--max-model-len", 2048, "--max-num-seqs", 4, "--block-size", BLOCK_TOKENS),
    *("--kv-cache-memory-bytes", 256 * MIB, "--gpu-memory-utilization", 0.2),
    "--enable-prompt-tokens-details",
]


class Vllm:
    """`transfer` is the value of --kv-transfer-config. `server` is the rig's Server."""

    def __init__(self, rig, python, model, transfer, *options):
        port, name = unused_port(), uuid.uuid4().hex
        command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *OPTIONS, *options]
        command += ["--host", "127.0.0.1", "--port", port]
        command += ["--kv-transfer-config", json.dumps(transfer | {"engine_id": name})]
        try:
            self.server = rig.serve(
                command,
                port,
                variables=VARIABLES,
                python_path=[Path(__file__).parent],
                patience=PATIENCE,
            )
        finally:
            # The server has mapped its CPU tier by now, and would leave the file behind.
            for path in Path("/dev/shm").glob(f"vllm_offload_{name}*"):
                path.unlink()

    def ask(self, prompt, tokens=4, **more):
        """A `cache_salt` that was never used forces a recompute."""
        request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 0}
        reply = self.server.post("/v1/completions", request | more)
        (choice,) = reply["choices"]
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Answer(choice["text"], choice["logprobs"]["token_logprobs"][0], cached)
