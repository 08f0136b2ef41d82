"""NIXL's POSIX plug-in. Its callers open a whole batch under the final names, with O_DIRECT."""

import ctypes
import mmap
import os
import uuid
from contextlib import ExitStack, suppress

import offline  # noqa: F401
from blocks import BLOCK_SIZE, block, block_hash
from nixl_cu12 import nixl_agent, nixl_agent_config
from rig import wait_until


def span(at):
    return slice(at * BLOCK_SIZE, (at + 1) * BLOCK_SIZE)


class Posix:
    queue = "use_aio"

    def __init__(self, folder):
        self.folder, self.name = folder, uuid.uuid4().hex
        self.memory = mmap.mmap(-1, 32 * BLOCK_SIZE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.agent = nixl_agent(self.name, nixl_agent_config(False, False, backends=[]))
        self.agent.create_backend("POSIX", {self.queue: "true"})
        self.registered = self.agent.register_memory(
            [(self.address, len(self.memory), 0, "")], "DRAM"
        )

    def open(self, stack, number, flags):
        fd = os.open(self.folder / block_hash(number).hex(), flags | os.O_DIRECT, 0o644)
        stack.callback(os.close, fd)
        return fd

    def transfer(self, direction, files):
        """`files` maps each slot of the memory to a descriptor."""
        agent = self.agent
        remote = agent.register_memory([(0, BLOCK_SIZE, fd, "") for fd in files.values()], "FILE")
        places = [(self.address + span(at).start, BLOCK_SIZE, 0) for at in files]
        local = agent.get_xfer_descs(places, "DRAM")
        handle = agent.initialize_xfer(direction, local, remote.trim(), self.name)
        agent.transfer(handle)
        wait_until(lambda: agent.check_xfer_state(handle) != "PROC", "a NIXL transfer")
        assert agent.check_xfer_state(handle) == "DONE"
        agent.release_xfer_handle(handle)
        agent.deregister_memory(remote)

    def store(self, numbers):
        with ExitStack() as stack:
            files = {}
            for at, number in enumerate(numbers):
                self.memory[span(at)] = block(number)
                files[at] = self.open(stack, number, os.O_RDWR | os.O_CREAT)
            self.transfer("WRITE", files)

    def load(self, numbers):
        self.memory[:] = bytes(len(self.memory))
        with ExitStack() as stack:
            files = {}
            for at, number in enumerate(numbers):
                with suppress(FileNotFoundError):
                    files[at] = self.open(stack, number, os.O_RDONLY)
            if files:
                self.transfer("READ", files)
        return [self.memory[span(at)] if at in files else None for at in range(len(numbers))]

    def close(self):
        self.agent.deregister_memory(self.registered)


class PosixUring(Posix):
    queue = "use_uring"
