"""Batches and zero copy on the files of a tierfs mount.

`Client` moves bytes. `Store` keeps arrays, tensors and objects on top of it, `load_model` and
`load_chunks` load weights, and `Checkpoints` saves and restores training state.
"""

from tierfs._buffers import Address, Buffer, Buffers
from tierfs.client import Client, Job, Key, Limits, Reservation, View
from tierfs.results import Result, Results, Tier

__all__ = [
    "Address",
    "Buffer",
    "Buffers",
    "Client",
    "Job",
    "Key",
    "Limits",
    "Reservation",
    "Result",
    "Results",
    "Tier",
    "View",
]
