"""The output tree: artifacts, what lies beside each, and the pages that are derived from that."""
