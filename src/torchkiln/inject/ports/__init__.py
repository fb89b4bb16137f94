"""Ports give old code back what torch, CUDA, gcc or Python removed, and only once it has failed without."""
