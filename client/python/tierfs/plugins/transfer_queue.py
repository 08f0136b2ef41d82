"""A storage backend for TransferQueue, named `Tierfs`. Import this module in every process.

TransferQueue reuses its keys, and another node may see an old file for a few seconds. So no name
is ever used twice: each put makes a new version, which travels to readers in the batch's metadata.
"""

from __future__ import annotations

import errno
import hashlib
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from transfer_queue.storage.bootstrap.provider import StorageBootstrapProvider
from transfer_queue.storage.clients.base import StorageClientFactory, StorageKVClient
from transfer_queue.storage.managers.base import KVStorageManager, StorageManagerFactory

from tierfs import Client, Store

_BACKEND, _CLIENT = "Tierfs", "TierfsStorageClient"
_DEFAULT_TIMEOUT = 60.0
_POLL_SECONDS = 0.05


def _name(key: str, version: str) -> str:
    # Both are other people's text, of any length.
    return hashlib.sha256(f"{key}\0{version}".encode()).hexdigest()


@StorageClientFactory.register(_CLIENT)
class TierfsStorageClient(StorageKVClient):
    """Options: `path`, a `keep` or `local` directory in a mount; `allow_pickle`, for fields that
    are not tensors, arrays or bytes; `timeout`, the seconds to wait for another node's put.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if not config.get("path"):
            raise ValueError(f"tierfs: set backend.{_BACKEND}.path to a directory in a mount")
        self._timeout = float(config.get("timeout", _DEFAULT_TIMEOUT))
        self._client = Client(config["path"], reconnect=self._timeout)
        self._store = Store(self._client, allow_pickle=bool(config.get("allow_pickle")))
        self._lock = threading.Lock()
        self._written: dict[str, str] = {}  # this client's latest file of each key; under _lock

    def put(self, keys: Sequence[str], values: Sequence[Any]) -> list[str]:
        if len(keys) != len(values):
            raise ValueError(f"{len(values)} values for {len(keys)} keys")
        version = uuid.uuid4().hex
        names = {key: _name(key, version) for key in keys}
        try:
            self._store.put_many([names[key] for key in keys], values)
        except BaseException:
            self._client.remove(names.values())  # nobody will ever learn their version
            raise
        with self._lock:
            replaced = [self._written[key] for key in names if key in self._written]
            self._written.update(names)
        self._client.remove(replaced)
        return [version] * len(keys)

    def _await(self, keys: Mapping[str, str]) -> None:
        """Waits for files, given with their keys, to arrive from other nodes."""
        deadline, absent = time.monotonic() + self._timeout, list(keys)
        while True:
            found = self._client.exists(absent).check().ok
            absent = [name for name, ok in zip(absent, found) if not ok]
            if not absent:
                return
            if time.monotonic() >= deadline:
                why = f"cleared, replaced, or not here within {self._timeout:g} s"
                raise FileNotFoundError(errno.ENOENT, why, keys[absent[0]])
            time.sleep(_POLL_SECONDS)

    def get(
        self,
        keys: Sequence[str],
        shapes: Any = None,
        dtypes: Any = None,
        custom_backend_meta: Sequence[str | None] | None = None,
    ) -> list[Any]:
        versions = [version for version in custom_backend_meta or () if version]
        if len(versions) != len(keys):
            raise ValueError("tierfs: get needs the custom_backend_meta that put gave each key")
        names = list(map(_name, keys, versions))
        self._await(dict(zip(names, keys)))
        values: list[Any] = self._store.get_many(names)
        # None is a value too, unless its file went away meanwhile.
        self._await({name: key for name, key, value in zip(names, keys, values) if value is None})
        return values

    def clear(
        self, keys: Sequence[str], custom_backend_meta: Sequence[str | None] | None = None
    ) -> None:
        versions = custom_backend_meta or [None] * len(keys)
        names = []
        with self._lock:
            for key, version in zip(keys, versions, strict=True):
                name = _name(key, version) if version else self._written.get(key)
                if name:
                    names.append(name)
                    if self._written.get(key) == name:
                        del self._written[key]
        self._client.remove(names).check()


@StorageManagerFactory.register(_BACKEND)
class TierfsStorageManager(KVStorageManager):
    def __init__(
        self, controller_info: Any, config: Mapping[str, Any], zmq_context: Any = None
    ) -> None:
        super().__init__(controller_info, {**config, "client_name": _CLIENT}, zmq_context)


@StorageBootstrapProvider.register_provider(_BACKEND)
def _bootstrap(config: Any) -> dict[str, Any]:
    """The mount is already there, so there is nothing to start."""
    return {}
