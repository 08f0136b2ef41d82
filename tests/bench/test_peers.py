"""Which peers `make bench` runs."""

import pytest
from bench import peers


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Empties PATH, and returns a function that adds a program which only prints its help."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def add(name, help_text):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {help_text}\n")
        (tmp_path / name).chmod(0o755)

    return add


def test_the_peers_on_path_run_and_the_others_are_named(install, capsys):
    install("s3fs", "max_thread_count")
    install("rclone", "vfs-read-chunk-size")
    assert peers.choose(None) == ("s3fs",)
    printed = capsys.readouterr().out
    assert "Mountpoint is left out: mount-s3 is not on PATH" in printed
    assert "rclone is left out: this rclone is too old for vfs-read-chunk-streams" in printed
    assert peers.choose("S3FS,s3fs") == ("s3fs",)
    assert peers.choose("none") == ()


def test_a_peer_that_was_asked_for_must_be_able_to_run(install):
    install("juicefs", "max-fuse-io")
    with pytest.raises(ValueError, match="JuiceFS cannot run: valkey-server is not on PATH"):
        peers.choose("juicefs")
    with pytest.raises(ValueError, match="no peer 'nfs'; choose from juicefs,"):
        peers.choose("nfs")
