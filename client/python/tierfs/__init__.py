"""Batches and zero copy on the files of a tierfs mount.

`Client` moves bytes, and `AsyncClient` does so under asyncio. `Store` keeps arrays, tensors and
objects, `load_model` and `load_chunks` load weights, and `Checkpoints` saves and restores training
state.
"""

from tierfs._buffers import Address, Buffer, Buffers
from tierfs.async_client import AsyncClient
from tierfs.checkpoints import Checkpoints
from tierfs.client import Client, Job, Key, Limits, Reservation, View
from tierfs.loader import Chunk, Load, load_chunks, load_model
from tierfs.results import Result, Results, Tier
from tierfs.store import Store

__version__ = "0.1.0"

__all__ = [
    "Address",
    "AsyncClient",
    "Buffer",
    "Buffers",
    "Checkpoints",
    "Chunk",
    "Client",
    "Job",
    "Key",
    "Limits",
    "Load",
    "Reservation",
    "Result",
    "Results",
    "Store",
    "Tier",
    "View",
    "load_chunks",
    "load_model",
]
