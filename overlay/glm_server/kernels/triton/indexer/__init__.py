"""The indexer: its cache of keys, their scores, and top-k."""
