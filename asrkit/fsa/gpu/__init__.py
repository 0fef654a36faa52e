"""Forward-backward on a GPU: Triton kernels, or plain torch operations for float64 and on request.

Both keep their states as float64 logarithms, so nothing can underflow and the host never has to look
at a result to decide on a second attempt.
"""
