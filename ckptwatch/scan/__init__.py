"""Chunks in, mergeable statistics out. Only `kernel` imports Numba, and only `native` imports `kernel`."""
