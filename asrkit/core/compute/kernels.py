"""How loops are compiled, by numba."""

import numba

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
"""For what Python calls. It is compiled once for a machine, and several threads can run it."""
inline = numba.njit(forceinline=True, error_model="numpy")
"""For what kernels call."""
