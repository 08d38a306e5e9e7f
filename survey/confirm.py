"""Run the reproductions in docs/found.md, none of which uses phantomgrad."""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "found.md"

if __name__ == "__main__":
    names = {}
    for section in re.split(r"^### ", PAGE.read_text("utf-8"), flags=re.MULTILINE):
        for block in re.findall(r"^```py\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
            exec(block, names)
        if not section.startswith("#"):
            print("confirmed:", section.partition("\n")[0])
    assert "phantomgrad" not in sys.modules
