import inspect
from dataclasses import fields
from unittest import mock

import pytest
import torch

from fp8lightning import FP8FabricPrecision, FP8Precision, check_layers, convert
from fp8lightning.backends.options import Options


@pytest.mark.parametrize("interface", [FP8Precision, FP8FabricPrecision, convert, check_layers])
def test_every_option_is_a_named_and_typed_argument_with_one_default(interface):
    parameters = inspect.signature(interface).parameters
    assert {f.name: parameters[f.name].default for f in fields(Options)} == {
        f.name: f.default for f in fields(Options)
    }
    for parameter in parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty


@pytest.mark.parametrize(
    ("index", "rocm", "refused"), [(0, None, False), (1, None, True), (0, "7.1", True)], ids=str
)
def test_only_a_recent_nvidia_card_is_accepted(index, rocm, refused):
    backend, device = FP8Precision().conversion.backend, torch.device("cuda", index)
    with (
        mock.patch("torch.cuda.get_device_capability", lambda device: [(9, 4), (8, 0)][device.index]),
        mock.patch("torch.cuda.get_device_name", return_value="This card"),
        mock.patch("torch.version.hip", rocm),
    ):
        if refused:
            with pytest.raises(RuntimeError, match="This card has no FP8 matmuls"):
                backend.check_device(device)
        else:
            assert backend.check_device(device) is None
