"""Runs the commands of docs/operations.md from "How large?" to "Who is filling it?"."""

import re
import subprocess

import tierfs
from rig import KIB, run, unused_port

BLOCK = bytes(4 * KIB)


def shell_blocks(root):
    text = (root / "docs/operations.md").read_text()
    tour = re.search(r"^## How large\?\n.*^## Who is filling it\?\n.*?^## ", text, re.M | re.S)
    return re.findall(r"^```sh\n(.*?)^```", tour[0], re.M | re.S)


def serve_requests(mountpoint):
    """One tenant reads its blocks again and again, and the other only writes."""
    keys = [str(number) for number in range(1500)]
    with tierfs.Client(mountpoint / "chat") as client:
        missing = [key for key, found in zip(keys, client.exists(keys).ok) if not found]
        client.put(missing, [BLOCK] * len(missing)).check()
        for _ in range(12):
            client.get_into(keys, [bytearray(len(BLOCK)) for _ in keys]).check()
    with tierfs.Client(mountpoint / "batch") as client:
        client.put(keys[:60], [BLOCK * 64] * 60).check()


def test_the_tour_for_a_new_operator(rig, root, build):
    folder = rig.new_folder("tour")
    mountpoint = folder / "kv"
    mountpoint.mkdir()
    stand_ins = {
        "/mnt/kv": mountpoint,
        "/nvme/tierfs": folder / "disk",
        "s3://bucket/kv": f"file://{rig.new_folder('remote')}",
        "9567": unused_port(),
    }

    def follow(block):
        # The sizes are a thousandth of the page's.
        block = re.sub(r"(?<=\d)[GT]\b", lambda unit: {"G": "M", "T": "G"}[unit[0]], block)
        block = re.sub("|".join(stand_ins), lambda word: str(stand_ins[word[0]]), block)
        return run("bash", "-eo", "pipefail", "-c", f'PATH="$0:$PATH"\n{block}', build)

    start, *others = shell_blocks(root)
    said = ""
    try:
        follow(start)
        for block in others:
            serve_requests(mountpoint)
            said += follow(block)
    finally:
        unmount = [build / "tierctl", "unmount", "--timeout=0", mountpoint]
        subprocess.run(unmount, capture_output=True, check=False)
    assert "<- memory now" in said
    assert "64 MiB in place of 32 MiB" in said
    assert "upload=reused would have saved" in said
    assert re.search(r"by bytes.*\n.*\n.*\(all\)\n.* batch\n.* chat\n", said)
    assert re.search(r"by hits.*\n.*\n.*\(all\)\n.* chat\n.* batch\n", said)
    assert "hits, last used" in said
    assert re.search(r'^tierfs_directory_local_bytes{dir="/batch"} [1-9]', said, re.M)
