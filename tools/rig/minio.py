"""A MinIO server with one bucket."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from urllib.parse import quote

from .system import (
    ACCESS_KEY,
    REGION,
    SECRET_KEY,
    RigError,
    frozen,
    run,
    spawn,
    unused_port,
    wait_until,
)


class Minio:
    bucket = "rig"

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.address = f"127.0.0.1:{unused_port()}"
        self.endpoint = f"http://{self.address}"
        self.start()

    def start(self) -> None:
        places = ["--certs-dir", self.folder / "certs", self.folder / "data"]
        self.process = spawn(
            ["minio", "server", "--quiet", "--address", self.address, *places],
            self.folder / "log",
            MINIO_ROOT_USER=ACCESS_KEY,
            MINIO_ROOT_PASSWORD=SECRET_KEY,
            MINIO_BROWSER="off",
            MINIO_CALLHOME_ENABLE="off",
            MINIO_UPDATE="off",
        )
        try:
            wait_until(self._has_bucket, "MinIO to start")
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    @contextmanager
    def down(self) -> Iterator[None]:
        """An outage in which connections are refused."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    def frozen(self) -> AbstractContextManager[None]:
        """An outage in which requests get no answer."""
        return frozen(self.process)

    def request(self, method: str, key: str = "") -> str:
        """Sends a request with an empty body about a key, or about the bucket."""
        return run(
            *("curl", "--disable", "--silent", "--show-error", "--fail", "--request", method),
            *("--aws-sigv4", f"aws:amz:{REGION}:s3", "--user", f"{ACCESS_KEY}:{SECRET_KEY}"),
            *("--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--data", ""),
            self.endpoint + quote(f"/{self.bucket}/{key}"),
        )

    def _has_bucket(self) -> bool:
        """Makes it. MinIO answers other requests a moment before it can store anything."""
        if self.process.poll() is not None:
            raise RigError(f"MinIO did not start: {(self.folder / 'log').read_text()[-2000:]}")
        try:
            self.request("PUT")
        except RigError as error:
            return "error: 409" in str(error)  # it was made before an outage
        return True
