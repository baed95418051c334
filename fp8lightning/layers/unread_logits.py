"""Outputs whose logits nobody has read yet. Apart from `lazy_output`, which imports transformers."""

import weakref
from typing import Any

unread_outputs: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def compute_unread_logits() -> None:
    """Compute the logits of every output that someone still holds, before the weights move on."""
    while unread_outputs:
        _, output = unread_outputs.popitem()
        output.resolve()
