"""The manual's pages, and the code blocks on them."""

import re

from support.servers import ROOT

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("examples/*/README.md")),
]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def acl_rules():
    """What the manual says that Redis's user needs."""
    return blocks((ROOT / "docs/how-to/set-up-redis.md").read_text(), "text")[0].strip()
