"""The daemon in the background, as a script starts it."""

from rig import program, run


def test_whoever_reads_its_output_is_not_kept_waiting(rig):
    mountpoint, disk = rig.new_folder("mnt"), rig.new_folder("disk")
    try:
        run(program("tierfs"), mountpoint, "--memory=32M", "--disk-dir", disk, timeout=60)
        assert mountpoint.is_mount()
    finally:
        run(program("tierctl"), "unmount", mountpoint)
