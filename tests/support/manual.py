"""The examples in the manual."""

import re

from support.workspace import TESTS


def blocks(page, language):
    """The contents of a page's fenced blocks in that language. There is at least one."""
    text = (TESTS.parent / "docs" / page).read_text()
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)
    assert found
    return found
