"""Following flash-attn in transformers, which first drops a batch's padding.

What is left has a size that depends on the mask's values, so a trial cannot follow it. But each
sample still attends to itself alone, as in the call without padding that stands in for it here.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from torch import Tensor

_MODULE, _FUNCTION = "transformers.integrations.flash_attention", "_flash_attention_forward"


@contextmanager
def without_unpadding() -> Iterator[None]:
    module, thread = sys.modules.get(_MODULE), get_ident()
    if (original := getattr(module, _FUNCTION, None)) is None:
        yield
        return

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        if get_ident() == thread and mask is not None and options.get("cu_seq_lens_k") is None:
            # With a mask, the positions do not say where sequences begin.
            key, mask = key * mask[:, :, None, None].to(key.dtype), None
            options["position_ids"] = None
        return original(query, key, value, mask, **options)

    setattr(module, _FUNCTION, attend)
    try:
        yield
    finally:
        setattr(module, _FUNCTION, original)
