"""The fused pass over a tensor's values, for Numba to compile.

Memory is read once, in blocks of 1,024 values that stay in the L1 cache while a few short loops go over
them. Nothing here may allocate, raise or call into Numba's runtime: `scan.native` runs the machine code
without Numba.
"""
