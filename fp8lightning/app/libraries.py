"""What the program changes in the libraries underneath it."""

import logging
import os
import warnings

# Set in ranks that `launch` started, and not torchrun or SLURM, so that Lightning looks for no cluster.
OWN_RANKS = "FP8LIGHTNING_OWN_RANKS"
_ENVIRONMENT = {
    # No library may report to its makers.
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    # Batches whose length changes would fragment the GPU's memory.
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
}


def set_library_defaults() -> None:
    """Settle what libraries read from the environment on import. The user's own values win."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def quiet_libraries() -> None:
    """Drop Lightning's notes on a loop that we drive in our own way, and torchao's on being imported."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.trainer.connectors.checkpoint_connector").setLevel(logging.WARNING)
    for name in ("torchao", "torch.utils._pytree"):  # transformers imports torchao
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "The number of training batches|Total length of")
    warnings.filterwarnings("ignore", ".*LeafSpec")
