"""Usage: check_docs.py PREFIX

Checks an installation's docs: each link leads to an installed file and to a heading that it has,
and each of the project's programs that a shell example runs is installed, and is named as a user
would find it.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
LINK = re.compile(r"]\(([^)#:]*)(?:#([^)]+))?\)")
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
SHELL_BLOCK = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)


def is_program(path: Path) -> bool:
    return path.is_file() and os.access(path, os.X_OK)


def anchors(page: Path) -> set[str]:
    """The names that GitHub gives to the page's headings."""
    headings = HEADING.findall(CODE_BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path, docs: Path) -> Iterator[str]:
    for link, anchor in LINK.findall(CODE_BLOCK.sub("", page.read_text())):
        target = (page.parent / link).resolve() if link else page
        if not (target.is_relative_to(docs) and target.exists()):
            yield f"links to {link}, which is not installed"
        elif anchor and anchor not in anchors(target):
            yield f"links to {link}#{anchor}, but no heading there has that name"


def missing_programs(page: Path, prefix: Path, docs: Path) -> Iterator[str]:
    scripts = [path.name for path in (SOURCE / "tools/packaging").glob("*-tierfs")]
    for block in SHELL_BLOCK.findall(page.read_text()):
        for word in re.findall(r"(?<![\w./-])\w[\w./-]*", block):
            if word in ("tierfs", "tierctl", *scripts):
                if not is_program(prefix / "bin" / word):
                    yield f"runs {word}, which is not installed"
            elif word.startswith("examples/"):
                if not (docs / word).exists():
                    yield f"runs {word}, which is not installed"
            elif is_program(SOURCE / word):
                yield f"runs {word}, which only the source tree has"


def findings(prefix: Path) -> Iterator[str]:
    docs = prefix / "share/doc/tierfs"
    pages = sorted(docs.rglob("*.md"))
    if not pages:
        yield f"{docs} has no pages"
    for page in pages:
        found = list(broken_links(page, docs))
        # Contributors have the source tree.
        if page.name != "CONTRIBUTING.md":
            found += missing_programs(page, prefix, docs)
        yield from (f"{page.relative_to(docs)} {finding}" for finding in found)


if __name__ == "__main__":
    sys.exit("\n".join(findings(Path(sys.argv[1]).resolve())) or None)
