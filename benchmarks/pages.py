"""Reading and rewriting what stands between `<!-- name -->` and `<!-- end -->`."""

import re


def _block(path, name):
    text = path.read_text("utf-8")
    found = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.S)
    if not found:
        raise ValueError(f"{path} needs the lines <!-- {name} --> and <!-- end -->.")
    return text[: found.start(1)], found[1], text[found.end(1) :]


def write(path, name, text):
    before, _, after = _block(path, name)
    path.write_text(f"{before}\n{text.strip()}\n\n{after}", "utf-8")


def read(path, name):
    """The rows of a block's first table, each a dict from headings to cells.

    Of two equal headings the first is kept. A block with no table has no rows.
    """
    found = re.search(r"(^\|.*\n)+", _block(path, name)[1], re.M)
    if not found:
        return []
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in found[0].splitlines()
    )
    return [dict(zip(header[::-1], row[::-1], strict=True)) for row in rows]
