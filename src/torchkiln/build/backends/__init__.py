"""The back ends that turn a staged source into a raw artifact."""
