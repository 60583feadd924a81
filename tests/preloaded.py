"""What every forked rank would otherwise load for itself."""

import gc
import importlib
from unittest import mock

# Importing Megatron starts CUDA where it finds a GPU, and a forked process could then not use it.
with (
    mock.patch("torch.cuda.is_available", lambda: False),
    mock.patch("torch.cuda._lazy_init", side_effect=RuntimeError("CUDA must wait for the fork")),
):
    for module in (
        "megatron_ext.training.job",
        "megatron_ext.convert.exporting",
        "megatron_ext.convert.importing",
        "megatron.core.tokenizers.text",
        "torch.utils.tensorboard",
        "PIL.Image",
        "pytest",
    ):
        importlib.import_module(module)
    importlib.import_module("megatron_ext.training.flags.parser").full_parser()
    # Each launch would compile the same patterns again.
    importlib.import_module("megatron_ext.training.flags.support").classify("", "megatron", "none")
gc.freeze()
