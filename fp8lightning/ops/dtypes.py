"""The names by which every option takes a dtype."""

from collections.abc import Collection

import torch

HIGH_PRECISION_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
COMMUNICATION_DTYPES = HIGH_PRECISION_DTYPES | {"fp8": torch.float8_e4m3fn}


def dtype_named(
    option: str, value: object, choices: dict[str, torch.dtype], others: Collection[object] = ()
) -> torch.dtype:
    """From a dtype, our name for it or torch's. `others` are the option's other values, for the message."""
    for name, dtype in choices.items():
        if str(value).removeprefix("torch.") in (name, str(dtype).removeprefix("torch.")):
            return dtype
    raise ValueError(f"Unknown {option} {value!r}. Choose from {', '.join(map(repr, [*choices, *others]))}.")
