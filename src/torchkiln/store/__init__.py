"""Files on disk: atomic writes, hashes, downloads, safe unpacking and the cache."""
