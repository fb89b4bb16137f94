"""Fetch a recipe's source, and stage a patched copy of it."""
