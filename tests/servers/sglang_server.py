"""Starts SGLang on the CPU, and speaks its HTTP API."""

import json
import os
from pathlib import Path

from harness import Answer, python_of
from rig import unused_port

LATEST, PREVIOUS = "1.0.1", "0.5.23"
PAGE_TOKENS = 64
ADMIN_KEY = "test"
HICACHE = f"""--page-size {PAGE_TOKENS} --enable-hierarchical-cache
    --hicache-write-policy write_through --hicache-storage-prefetch-policy wait_complete"""
# SGLang looks up no shorter prefix. Its default, 256, would double the time that the tests take.
SHORT_PROMPTS = {"prefetch_threshold": 2 * PAGE_TOKENS}
ON_THE_CPU = """--device cpu --dtype float32 --attention-backend torch_native
    --disable-overlap-schedule --grammar-backend none --max-total-tokens 4096 --context-length 2048
    --hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout page_first_direct
    --skip-server-warmup --sleep-on-idle"""


def plugin_config(path, **options):
    plugin = {
        "backend_name": "tierfs",
        "module_path": "tierfs.plugins.sglang",
        "class_name": "TierfsStorage",
        "interface_v1": 1,
    }
    return json.dumps(plugin | SHORT_PROMPTS | {"path": str(path)} | options)


def plugin_flags(path, **options):
    config = plugin_config(path, **options)
    return "--hicache-storage-backend", "dynamic", "--hicache-storage-backend-extra-config", config


def file_flags(backend):
    config = json.dumps(SHORT_PROMPTS)
    return "--hicache-storage-backend", backend, "--hicache-storage-backend-extra-config", config


class Sglang:
    def __init__(self, rig, model, *flags, release=LATEST, variables=None):
        port = unused_port()
        self.python = python_of(f"sglang-{release}")
        command = [
            self.python,
            Path(__file__).with_name("sglang_stand_ins.py"),
            "--model-path",
            model,
        ]
        command += ["--host", "127.0.0.1", "--port", port, "--admin-api-key", ADMIN_KEY]
        command += ["--served-model-name", "smollm", *HICACHE.split(), *ON_THE_CPU.split(), *flags]
        cache = self.python.parents[1] / "cache"
        archs = self.python.parents[1].glob("lib/*/site-packages/sglang/srt/models/*.py")
        own = {
            # Importing every other architecture would take much of the start.
            "SGLANG_DISABLED_MODEL_ARCHS": ",".join(m.stem for m in archs if m.stem != "llama"),
            "SGLANG_USE_CPU_ENGINE": "1",
            "OMP_NUM_THREADS": "1",
            # SGLang compiles its page hash with ninja when it first starts.
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            "XDG_CACHE_HOME": str(cache),
            # Without bytecode, each of its processes would compile torch and SGLang anew.
            "PYTHONPYCACHEPREFIX": str(cache / "bytecode"),
        }
        self.server = rig.serve(command, port, variables=own | (variables or {}), patience=1800)

    def ask(self, prompt, salt):
        """`cached_tokens` counts only those that came from the storage backend."""
        sampling = {"temperature": 0, "max_new_tokens": 4}
        request = {"text": prompt, "sampling_params": sampling, "return_logprob": True}
        reply = self.server.post("/generate", request | {"cache_salt": salt})
        details = reply["meta_info"]
        stored = (details["cached_tokens_details"] or {}).get("storage", 0)
        return Answer(reply["text"], details["output_token_logprobs"][0][0], stored)

    def command(self, path, method="POST", **fields):
        key = {"Authorization": f"Bearer {ADMIN_KEY}"}
        self.server._request(method, path, json.dumps(fields), key, 300)

    def flush(self):
        """Waits for the server's writes, and empties its device and host caches."""
        self.command("/flush_cache?timeout=120")

    def ask_afresh(self, prompt, salt):
        """Only the storage backend can hit, and it has the prompt's pages afterwards."""
        self.flush()
        answer = self.ask(prompt, salt)
        self.flush()
        return answer

    def update_weights(self, model, **fields):
        self.command("/update_weights_from_disk", model_path=str(model), **fields)

    def attach_plugin(self, path, **options):
        """Replaces the storage backend."""
        self.command("/hicache/storage-backend", "DELETE")
        self.command(
            "/hicache/storage-backend",
            "PUT",
            hicache_storage_backend="dynamic",
            hicache_storage_backend_extra_config_json=plugin_config(path, **options),
        )
