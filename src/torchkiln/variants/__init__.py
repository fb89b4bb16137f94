"""Facts about torch and CUDA, read from `variants.toml`, and the ways people spell them."""
