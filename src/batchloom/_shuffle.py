"""The one shuffle of row numbers on the CPU, for `iter_batches` and for plans."""

import numpy as np
import torch


def shuffled_rows(count: int, generator: torch.Generator | None) -> np.ndarray:
    # The permutation does not depend on the dtype. In 32 bits it is about three times as fast as numpy's.
    dtype = torch.int32 if count < 2**31 else torch.int64
    return torch.randperm(count, generator=generator, dtype=dtype, device="cpu").numpy()
