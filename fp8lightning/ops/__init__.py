"""Operations, each as a PyTorch definition here and a Triton kernel in `kernels`."""
