"""Batches and zero copy on the files of a tierfs mount.

`Client` moves bytes. `Store` keeps arrays, tensors and objects on top of it, `load_model` and
`load_chunks` load weights, and `Checkpoints` saves and restores training state.
"""

from tierfs._buffers import Address, Buffer, Buffers
from tierfs.checkpoints import Checkpoints
from tierfs.client import Client, Job, Key, Limits, Reservation, View
from tierfs.loader import Chunk, Load, load_chunks, load_model
from tierfs.results import Result, Results, Tier
from tierfs.store import Store

__all__ = [
    "Address",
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
