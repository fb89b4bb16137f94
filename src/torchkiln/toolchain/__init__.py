"""Fetch Python, gcc, the sysroot, a CUDA compiler and torch into the cache, without root."""
