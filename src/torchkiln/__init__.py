"""The `torchkiln` command. Every module here is private: there is no public Python API."""

__version__ = "0.3.0"
