"""The wrapper that stands in front of gcc and nvcc."""
