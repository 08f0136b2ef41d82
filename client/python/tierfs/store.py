"""Values of several kinds, each stored in the way that suits it."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable
from typing import Any

from tierfs import _staging, _values
from tierfs._batch import key_list
from tierfs._buffers import Buffers, is_tensor
from tierfs.client import Client, Key, each_view

_COMMIT_ATTEMPTS = 3


def _copy_from_device(tensor: Any, to: memoryview) -> None:
    with _staging.borrow(tensor.device) as staging:
        staging.from_device(tensor, lambda at, host: _values.move(to[at : at + len(host)], host))


class Store:
    """Bytes and other buffers, which come back as bytes; numpy arrays; and torch tensors.

    With `allow_pickle` it takes any object. Reading a pickle runs code, so allow that only where
    you trust everyone who can write to the directory and to its bucket.
    """

    def __init__(
        self, where: Client | str | os.PathLike[str], *, allow_pickle: bool = False
    ) -> None:
        self.client = where if isinstance(where, Client) else Client(where)
        self._owns_client = self.client is not where
        self._allow_pickle = allow_pickle

    def close(self) -> None:
        """Closes the client, unless it was given one."""
        if self._owns_client:
            self.client.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __contains__(self, key: Key) -> bool:
        return self.client.exists([key]).check().ok[0]

    def put(self, key: Key, value: Any) -> None:
        self.put_many([key], [value])

    def get(self, key: Key, device: Any = None) -> Any:
        """The value, or None. A tensor goes to `device`, or else to the CPU."""
        return self.get_many([key], device)[0]

    def put_many(self, keys: Iterable[Key], values: Iterable[Any]) -> None:
        """Stores each value atomically. If one is of no kind that it takes, none is stored."""
        names = key_list(keys)
        encoded = [_values.encode(value, self._allow_pickle) for value in values]
        if len(names) != len(encoded):
            raise ValueError(f"got {len(encoded)} values for {len(names)} keys: give one for each")
        batch: dict[Key, Buffers] = {}
        for key, (tag, payload) in zip(names, encoded):
            batch.pop(key, None)  # the last value of a key wins
            if is_tensor(payload) and _staging.is_on_device(payload):
                self._put_from_device(key, tag, payload)
            else:
                batch[key] = [tag, payload]
        self.client.put(batch.keys(), batch.values()).check(missing_ok=False)

    def _put_from_device(self, key: Key, tag: bytes, tensor: Any) -> None:
        size = len(tag) + tensor.numel() * tensor.element_size()
        for attempts_left in reversed(range(_COMMIT_ATTEMPTS)):
            filled = False
            try:
                with self.client.reserve(key, size) as file:
                    file[: len(tag)] = tag
                    _copy_from_device(tensor, file[len(tag) :])
                    filled = True
                return
            except OSError as error:
                # A server that dies during the commit takes the reserved bytes with it.
                if error.errno != errno.ENOTCONN or not filled or not attempts_left:
                    raise

    def get_many(self, keys: Iterable[Key], device: Any = None) -> list[Any]:
        """Each value, or None. They are copies, which the caller may change."""
        names = key_list(keys)
        with contextlib.closing(_values.Decoder(self._allow_pickle, device)) as decoder:
            return [
                None if data is None else decoder.decode(key, data)
                for key, data in zip(names, each_view(self.client, names))
            ]

    def remove(self, keys: Iterable[Key]) -> None:
        """Keys that are not there are no error."""
        self.client.remove(keys).check()

    def list(self, directory: Key = "", *, recursive: bool = True) -> list[str]:
        """As `Client.list`."""
        return self.client.list(directory, recursive=recursive)
