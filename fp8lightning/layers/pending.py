"""Outputs whose logits nobody has read yet. Apart from `lazy_output`, which imports transformers."""

import weakref
from typing import Any

pending: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def resolve_pending() -> None:
    """Compute the logits of every output that someone still holds, before the weights move on."""
    while pending:
        _, output = pending.popitem()
        output.resolve()
