"""A way to MinIO on which every request takes longer, as if the bucket were far away."""

import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rig import MIB, Minio


def pump(source: socket.socket, target: socket.socket, delay: float) -> None:
    """Each burst waits once, which is right for requests that have no large body."""
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer = memoryview(bytearray(MIB))
    with suppress(OSError):
        while length := source.recv_into(buffer):
            time.sleep(delay)
            target.sendall(buffer[:length])
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@contextmanager
def far_endpoint(minio: Minio, delay: float) -> Iterator[str]:
    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", minio.port)) as upstream:
                requests = threading.Thread(
                    target=pump, args=(self.request, upstream, delay), daemon=True
                )
                requests.start()
                pump(upstream, self.request, 0)
                requests.join()

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, block_on_close, request_queue_size = True, False, 128

    with Server(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
