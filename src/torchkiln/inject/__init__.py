"""All that runs in another Python, from 3.7 on. It needs only the standard library.

A toolchain copies this package under the name `_torchkiln`, so its imports are relative.
"""
