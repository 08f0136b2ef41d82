"""Runs the chosen sections, and writes each one's table into the docs as soon as it is done."""

import argparse
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rig import MIB, Rig, RigError

from . import (
    advice,
    against_peers,
    against_shm,
    alone,
    big_machine,
    chart,
    eviction,
    first_token,
    fleet,
    fleet_size,
    lock,
    machine,
    peers,
    restarts,
    scale,
)
from .load import Plan
from .tables import Results, Skip, Table, has_block, write_block

SECTIONS: dict[str, Callable[[Rig, Plan], Table]] = {
    "speed": against_shm.against_shm,
    "peers": against_peers.peers,
    "lookups": against_peers.lookups,
    "disk": against_peers.disk,
    "remote": against_peers.remote,
    "idle": against_peers.idle,
    "calls": alone.calls,
    "sustained": alone.sustained,
    "order": alone.order,
    "sglang": alone.sglang,
    "lmcache": alone.lmcache,
    "scale": scale.scale,
    "restarts": restarts.restarts,
    "eviction": eviction.eviction,
    "advice": advice.advice,
    "first-token": first_token.first_token,
    "big-puts": big_machine.puts,
    "big-files": big_machine.cold_files,
    "big-blocks": big_machine.blocks,
    "big-lock": lock.lock,
    "big-drives": big_machine.drives,
    "fleet-blocks": fleet.blocks,
    "fleet-serial": fleet.serial,
    "fleet-lookups": fleet.lookups,
    "fleet-weights": fleet.weights,
    "fleet-trace": fleet_size.trace,
    "fleet-members": fleet_size.members,
}
#: Each of these names stands for the sections that start with it.
GROUPS = {
    group: [name for name in SECTIONS if name.startswith(f"{group}-")] for group in ("big", "fleet")
}
#: These take minutes.
ON_REQUEST = (
    "order",
    "scale",
    "restarts",
    "eviction",
    "advice",
    "first-token",
    *GROUPS["big"],
    *GROUPS["fleet"],
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        description=f"Sections; all but {', '.join(ON_REQUEST)} run by default:\n"
        + "".join(f"  {name:<15}{section.__doc__}\n" for name, section in SECTIONS.items())
        + "".join(f"  {group:<15}Every {group}- section.\n" for group in GROUPS),
        epilog="The disk under test is that of $TIERFS_SCRATCH, or else of /var/tmp.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION")
    add("--rounds", type=positive, default=5, help="of each measurement (%(default)s)")
    add("--mib", type=positive, default=128, help="the unit of all amounts of data (%(default)s)")
    add("--seconds", type=float, default=1, help="the unit of all durations (%(default)s)")
    add("--files", type=positive, default=500_000, help="for scale, restarts and big (%(default)s)")
    add("--members", type=positive, default=200, help="for fleet-members (%(default)s)")
    add("--trace", type=Path, help="for eviction, advice, fleet-trace: JSON lines with hash_ids")
    add("--peers", help=f"some of {','.join(peers.PEERS)}, or none (those on PATH)")
    add("--docs", type=Path, default=Path("docs"), help="where performance.md is (%(default)s)")
    options = parser.parse_args()
    options.sections = [name for given in options.sections for name in GROUPS.get(given, [given])]
    for name in set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {name!r}; see --help")
    if not 32 <= options.mib <= 512:
        parser.error("--mib must be from 32 to 512")
    if options.members < 2:
        parser.error("--members must be 2 or more")
    if not options.docs.is_dir():
        parser.error(f"--docs: {options.docs} is not a directory")
    try:
        options.peers = peers.choose(options.peers)
    except (ValueError, RigError) as error:
        parser.error(f"--peers: {error}")
    return options


def page_of(docs: Path, name: str) -> Path:
    """The page that has a section's block, or else the first page."""
    pages = (page for page in sorted(docs.glob("performance*.md")) if has_block(page, name))
    return next(pages, docs / "performance.md")


def publish(docs: Path, name: str, table: Table, measured_on: Table) -> None:
    print(table.markdown(), flush=True)
    page, text = page_of(docs, name), table.markdown()
    if isinstance(table, Results):
        (docs / "performance.svg").write_text(chart.draw(table), encoding="utf-8")
        text += "\n![The ratios of this table as bars](performance.svg)\n"
        headline = f"On {machine.processors()} with {machine.kernel()}:\n\n"
        headline += table.summary().markdown()
        write_block(docs.parent / "README.md", name, headline, create=False)
    write_block(page, "machine", measured_on.markdown(), create=True)
    write_block(page, name, text, create=True)


def main() -> None:
    options = parse_arguments()
    if os.geteuid() != 0:
        sys.exit("bench: run it as root, for the huge-page tmpfs and for passthrough")
    missing = [name for name in ("curl", *machine.PROGRAMS) if not shutil.which(name)]
    if missing:
        sys.exit(f"bench: install {', '.join(missing)}; conda-forge has current builds")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("bench: stopped"))
    plan = Plan(
        options.rounds,
        options.mib * MIB,
        options.seconds,
        options.files,
        options.members,
        options.trace,
        options.peers,
    )
    with Rig() as rig:
        measured_on = machine.describe(rig)
    print(measured_on.markdown(), flush=True)
    failed = []
    for name in options.sections or [name for name in SECTIONS if name not in ON_REQUEST]:
        os.sync()  # or this section would pay for the last one's writes
        began = time.monotonic()
        try:
            with Rig() as rig:
                publish(options.docs, name, SECTIONS[name](rig, plan), measured_on)
            print(f"{name}: {time.monotonic() - began:.0f} s\n", flush=True)
        except Skip as why:
            print(f"{name}: skipped: {why}\n")
        except RigError as error:
            print(f"{name}: failed: {error}\n", file=sys.stderr)
            failed.append(name)
    if failed:
        sys.exit(f"bench: {', '.join(failed)} failed, and their tables are as they were")


if __name__ == "__main__":
    main()
