"""English text that every machine with Python has: the topics of its own help."""

import re
from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    """Those of running text, each on one line, without repeats."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    running = (block for block in blocks if re.fullmatch(r"[A-Z](.|\n(?!\s))*\.", block))
    return [*dict.fromkeys(" ".join(block.split()) for block in running)]
