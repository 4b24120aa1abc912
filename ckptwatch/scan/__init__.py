"""Chunks in, mergeable statistics out. Importing `engine` or `tally` loads Numba; `pool` does not."""
