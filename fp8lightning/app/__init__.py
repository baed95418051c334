"""The training program: Hydra, Hugging Face models, data, W&B and export."""
