"""MkDocs hooks: the pages at the repository's top join the site, and links to source files become text."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
FROM_THE_TOP = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files, config):
    for name, page in FROM_THE_TOP.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text(encoding="utf-8")))
    return files


def on_page_markdown(markdown, page, config, files):
    own = posixpath.dirname(page.file.src_uri) or "."
    written_in = "." if page.file.src_uri in FROM_THE_TOP.values() else f"docs/{own}"

    def link(found):
        text, path, anchor = found.groups("")
        target = posixpath.normpath(f"{written_in}/{path}")
        if target in FROM_THE_TOP or target.startswith("docs/"):
            inside = FROM_THE_TOP.get(target, target.removeprefix("docs/"))
            return f"[{text}]({posixpath.relpath(inside, own)}{anchor})"
        # A link to nothing stays, so that the strict build fails on it.
        return text if (ROOT / target).exists() else found[0]

    return re.sub(r"\[([^\[\]]+)\]\(([\w./-]+)(#[\w-]+)?\)", link, markdown)
