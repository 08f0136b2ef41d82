"""A MinIO server with one bucket."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from .service import Service
from .system import (
    ACCESS_KEY,
    REGION,
    ROOT,
    SECRET_KEY,
    RigError,
    run,
)


class Minio(Service):
    bucket = "rig"
    CURL = ("curl", "--disable", "--silent", "--show-error")

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self) -> None:
        launcher = ROOT / "tools/setup/start-minio"
        self._launch("MinIO", [launcher, self.folder, self.port], self._has_bucket)

    @contextmanager
    def down(self) -> Iterator[None]:
        """An outage in which connections are refused."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    def signed(self, key: str) -> list[str]:
        """curl's words for one request about a key, or about the bucket."""
        return [
            *("--aws-sigv4", f"aws:amz:{REGION}:s3", "--user", f"{ACCESS_KEY}:{SECRET_KEY}"),
            *("--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--fail"),
            self.endpoint + quote(f"/{self.bucket}/{key}"),
        ]

    def request(self, method: str, key: str = "") -> str:
        """Sends a request with an empty body."""
        return run(*self.CURL, "--request", method, "--data", "", *self.signed(key))

    def _has_bucket(self) -> bool:
        """Makes it. MinIO answers other requests a moment before it can store anything."""
        if self.process.poll() is not None:
            raise RigError(f"MinIO did not start: {(self.folder / 'log').read_text()[-2000:]}")
        try:
            self.request("PUT")
        except RigError as error:
            return "error: 409" in str(error)  # it was made before an outage
        return True
