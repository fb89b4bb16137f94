"""Cut the files in `headers/` into sections, so that a compile gets only the names that it lacks.

A file is named after its port. In it, a line that starts with `//:` begins a section, and lists what that
section gives back: names, or <headers>. A word that ends in `::` is the scope of those after it. `NAME` in
the text stands for the listed name. One section includes another as "NAME.h", with `.` for `::`.
"""

from __future__ import annotations

import functools
import hashlib
import re
from pathlib import Path
from typing import NamedTuple


class Section(NamedTuple):
    port: str
    file: str  # where it is written, below the toolchain's folder of ports
    text: str


@functools.lru_cache(maxsize=None)
def by_name() -> dict[str, Section]:
    found = {}
    for source in sorted(Path(__file__).with_name("headers").glob("*.h")):
        parts = re.split(r"(?m)((?:^//:.*\n)+)", source.read_text(encoding="utf-8"))
        for listed, text in zip(parts[1::2], parts[2::2]):
            scope, shared = "", ""
            for word in listed.replace("//:", "").split():
                if word.endswith("::"):
                    scope = word.lstrip(":")
                elif word.startswith("<"):
                    found[word] = Section(source.stem, f"{source.stem}/include/{word[1:-1]}", text)
                else:
                    own = f"{source.stem}/{(scope + word).replace('::', '.')}.h"
                    shared = own if "NAME" in text else shared or own
                    filled = re.sub(r"(?<![A-Z])NAME", word.rpartition("::")[2], text)
                    found[scope + word] = Section(source.stem, shared, filled)
    return found


def write_all(folder: Path) -> None:
    for _, file, text in set(by_name().values()):
        guard = f"TORCHKILN_PORT_{hashlib.sha256(file.encode()).hexdigest()[:12]}"
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(
            f"#ifndef {guard}\n#define {guard}\n#pragma GCC system_header\n{text}#endif\n", encoding="utf-8"
        )
