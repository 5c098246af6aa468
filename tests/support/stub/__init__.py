"""A stub of the CUDA driver, cuBLAS and NCCL, and the tools that count and compute over it."""
