"""The backend for CUDA devices. Its kernels are written in Triton, which comes with PyTorch on Linux."""
