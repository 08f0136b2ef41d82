"""The KV blocks that every driver stores.

A driver makes the calls that its engine would make on the engine's own storage class. It has
store(numbers), load(numbers), which gives each block's bytes or None for a miss, and close().
"""

import hashlib

import numpy as np

BLOCK_SIZE = 1 << 20
MODEL = "org/model"


def block(number):
    return np.random.default_rng(number).bytes(BLOCK_SIZE)


def block_hash(number):
    return hashlib.sha256(b"%d" % number).digest()


def hits(numbers, loaded):
    """How many of the blocks were loaded. Fails if any has wrong bytes."""
    assert len(loaded) == len(numbers)
    wrong = [n for n, data in zip(numbers, loaded) if data is not None and data != block(n)]
    assert not wrong
    return sum(data is not None for data in loaded)
