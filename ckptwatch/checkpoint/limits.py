"""Limits on what a file may declare. Each lies well above what real checkpoints need."""

HEADER_BYTES = 100_000_000
"""A safetensors header, a zip directory, a shard index or a config file."""
PICKLE_BYTES = 1 << 30
PICKLE_OPCODES = 20_000_000
NESTING = 200
NODES = 2_000_000
"""Names in one checkpoint. References let a small pickle describe very many."""
NAME_LENGTH = 10_000
DIMENSIONS = 32
SPARSE_ENTRIES = 1 << 22
"""A sparse tensor's entries are sorted in memory. One with more is listed as not checked."""
EXPANSION = 200
"""A file may hold this many values, or decompressed bytes, per byte of its size..."""
EXPANSION_FLOOR = 1 << 28
"""...or this many, if that is more."""


def expanded(size: int) -> int:
    return max(EXPANSION * size, EXPANSION_FLOOR)
