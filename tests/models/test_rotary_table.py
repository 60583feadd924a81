"""The cosines and sines of rotary angles, which all layers of a micro-batch share."""

import torch

from megatron_ext.models.layer import _cos_and_sin


def assert_are_those_of(table, angles, dtype):
    torch.testing.assert_close(table, (angles.cos().to(dtype), angles.sin().to(dtype)))


def test_they_are_computed_again_only_for_new_angles_or_another_dtype():
    angles = torch.arange(8.0)
    assert _cos_and_sin(angles, torch.float16) is _cos_and_sin(angles, torch.float16)
    assert_are_those_of(_cos_and_sin(angles, torch.float32), angles, torch.float32)
    assert_are_those_of(_cos_and_sin(angles.add_(1), torch.float32), angles, torch.float32)


def test_neither_inference_nor_an_earlier_backward_pass_spoils_them():
    angles, x = torch.arange(8.0), torch.ones(8, requires_grad=True)
    with torch.inference_mode():
        _cos_and_sin(angles, torch.float32)
    (x * _cos_and_sin(angles, torch.float32)[0]).sum().backward()
    torch.testing.assert_close(x.grad, angles.cos())

    angles.requires_grad_()
    for _ in range(2):
        _cos_and_sin(angles, torch.float32)[1].sum().backward()
    torch.testing.assert_close(angles.grad, 2 * angles.detach().cos())
