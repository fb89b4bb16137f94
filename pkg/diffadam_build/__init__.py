"""Builds diffadam's host library and device images. Not installed."""
