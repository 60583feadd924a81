"""A run's whole gradients, read from the optimizer's state in its last checkpoint.

That state has one form in every layout, and costs no further launch. Adam's first moment and SGD's
momentum are running sums of the clipped gradients, so after one step they are a multiple of them.
"""

import warnings

import torch
import torch.distributed.checkpoint as dcp

from megatron_ext.checkpoint.folders import find_checkpoint

STATE = "optimizer.state."
MOMENTA = (f"{STATE}exp_avg.", f"{STATE}momentum_buffer.")
FLOOR = 1e-3  # of the whole gradient's RMS: a smaller gradient may be nothing but rounding


def stored_tensors(run_dir, prefixes):
    """Read the whole tensors whose keys begin with one of `prefixes` from the last checkpoint."""
    reader = dcp.FileSystemReader(find_checkpoint(run_dir))
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in reader.read_metadata().state_dict_metadata.items()
        if key.startswith(prefixes)
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def gradients(run_dir):
    """Return the running sum of each parameter's gradients, with each layer's under its own name.

    Adafactor without momentum keeps no signs. It gives the running RMS of each row and column.
    """
    state = stored_tensors(run_dir, STATE)
    assert state, f"the last checkpoint of {run_dir} holds no optimizer state"
    momenta = {key: value for key, value in state.items() if key.startswith(MOMENTA)}
    found = {}
    for key, value in (momenta or {key: value.sqrt() for key, value in state.items()}).items():
        name = key.removeprefix(STATE)
        if ".layers." in name:
            for number, of_layer in enumerate(value):
                found[name.replace(".layers.", f".layers.{number}.")] = of_layer
        else:
            found[name] = value
    return found


def gradient_errors(actual_run_dir, expected_run_dir):
    """Return each tensor's relative L2 error. A gradient below `FLOOR` counts as that large."""
    actual, expected = gradients(actual_run_dir), gradients(expected_run_dir)
    assert actual.keys() == expected.keys()
    rms = torch.cat([each.flatten() for each in expected.values()]).square().mean().sqrt()
    assert rms > 0, f"{expected_run_dir} has no gradients to compare with"
    errors = {}
    for name, wanted in expected.items():
        size = max(wanted.norm(), FLOOR * rms * wanted.numel() ** 0.5)
        errors[name] = float((actual[name] - wanted).norm() / size)
    return errors


def assert_same_gradients(actual_run_dir, expected_run_dir, tolerance):
    """Compare every tensor, since a gradient can point elsewhere and keep its norm."""
    errors = gradient_errors(actual_run_dir, expected_run_dir)
    wrong = {name: f"{error:.2g}" for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"{len(wrong)} of {len(errors)} gradients are off: {wrong}"
