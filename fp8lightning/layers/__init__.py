"""FP8 layers as autograd functions: linear, gated MLP, decoder block, head and loss."""
