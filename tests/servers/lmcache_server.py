"""`lmcache server` on loopback, and the values of its --l2-adapter."""

import json

from rig import unused_port

RELEASES = ("0.5.6", "0.5.7.post1")
CHUNK_TOKENS = 256
OPTIONS = [
    *("--host", "127.0.0.1", "--http-host", "127.0.0.1", "--disable-observability"),
    *("--l1-size-gb", 0.5, "--no-l1-use-lazy", "--eviction-policy", "LRU"),
    *("--chunk-size", CHUNK_TOKENS, "--supported-transfer-mode", "auto"),
]


def plugin(folder, **options):
    return {
        "type": "plugin",
        "module_path": "tierfs.plugins.lmcache",
        "class_name": "TierfsAdapter",
        "adapter_params": {"path": str(folder), **options},
    }


def fs(folder, **options):
    return {"type": "fs", "base_path": str(folder), **options}


class Lmcache:
    """Engines connect to `port`. `server` is the rig's Server, which speaks to the HTTP port."""

    def __init__(self, rig, python, port, adapter):
        http_port = unused_port()
        command = [python.with_name("lmcache"), "server", *OPTIONS]
        command += ["--port", port, "--http-port", http_port, "--l2-adapter", json.dumps(adapter)]
        self.server = rig.serve(command, http_port, health="/healthcheck")

    def status(self):
        return self.server.get("/status")["storage_manager"]
