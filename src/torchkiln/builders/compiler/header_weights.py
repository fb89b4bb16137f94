"""Which header makes a compile slow."""

from __future__ import annotations

import os
import re


def heaviest_header(text: str, project: str) -> tuple[str | None, float]:
    """Of the outside headers that the project's own files include, the one with most of the code."""
    weights: dict[str | None, int] = {}
    stack: list[str | None] = [None]
    for line in text.splitlines():
        marker = re.match(r'# \d+ "(.*)" ([12])\b', line) if line[:1] == "#" else None
        if not marker:
            weights[stack[-1]] = weights.get(stack[-1], 0) + (0 if line[:1] == "#" else len(line))
        elif marker.group(2) == "2":
            stack = stack[:-1] or [None]
        elif stack[-1] or os.path.realpath(marker.group(1)).startswith(project):
            stack.append(stack[-1])
        else:
            stack.append(marker.group(1).rpartition("include/")[2])
    total = sum(weights.values()) or 1
    weights[None] = 0
    header = max(weights, key=lambda name: weights[name])
    return header, weights[header] / total
