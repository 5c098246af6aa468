"""`make test-stub`: the CUDA path with no GPU, over a stub of the CUDA driver, cuBLAS and NCCL."""
