"""What a device can do, asked through torch's API for all accelerators."""

import torch


def copies_without_waiting(device: torch.device) -> bool:
    """Whether a copy to `device` may be left running.

    Never toward the host, which would read unfinished memory, nor toward MPS, which may read a source that is freed.
    """
    return device.type not in ("cpu", "mps")


def has_streams(device: torch.device) -> bool:
    """Whether `device` is torch's accelerator, and can copy from pinned memory on one stream while another computes."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type and copies_without_waiting(device)


def device_in_use() -> torch.device | None:
    """Return this thread's device, if the process has started its accelerator. Asking does not start it.

    A started accelerator holds memory, and fails in forked workers. MPS cannot tell, so it counts as not started.
    """
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not getattr(torch.get_device_module(accelerator), "is_initialized", lambda: False)():
        return None
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
