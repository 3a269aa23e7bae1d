"""An accelerator for machines without one: "emu", a real torch backend that computes with the CPU's kernels.

Like CUDA it refuses mixed devices and `.numpy()`, and has two indices, generators, pinned memory and streams. It counts
copies and waits. All its work is done at once, so it cannot show a race, a speed or a kernel that a GPU lacks.
"""

import hashlib
import os
import shutil
import subprocess
import types
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_suffix(".cpp")


class NotBuilt(Exception):
    pass


def build(folder):
    """Return the library. Of all the processes that ask, one compiles it, for each source and each torch."""
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()[:16]
    library, compiler = folder / f"emulated-{digest}.so", os.environ.get("CXX", "c++")
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "emulated.lock"):
        if library.exists():
            return library
        if not shutil.which(compiler):
            raise NotBuilt(f"the emulated device needs a C++ compiler, but there is no {compiler!r}. Name one in CXX")
        unfinished = library.with_suffix(".part")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
        paths = [f"-I{home / 'include'}", f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-lc10", "-ltorch_cpu"]
        done = subprocess.run([compiler, *flags, SOURCE, *paths, "-o", unfinished], capture_output=True, text=True)
        if done.returncode:
            raise NotBuilt(f"the emulated device did not build: {done.stderr[-2000:]}")
        return unfinished.replace(library)


def register(library):
    """Make "emu" this process's accelerator, for torch and for Lightning. Nothing undoes it."""
    torch.utils.rename_privateuse1_backend("emu")
    torch.ops.load_library(library)
    torch._register_device_module("emu", _device_module())
    _add_to_lightning()


def _device_module():
    """Return `torch.emu`. It has only what torch asks of every backend, so code that is written for CUDA fails."""

    def generator(device=None):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return torch.ops.emu.generator(-1 if index is None else index)

    module, parent = types.ModuleType("torch.emu"), os.getpid()
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: os.getpid() == parent,
        _is_in_bad_fork=lambda: os.getpid() != parent,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        get_rng_state=lambda device=None: generator(device).get_state(),
        set_rng_state=lambda state, device=None: generator(device).set_state(state),
        manual_seed=lambda seed: generator().manual_seed(seed),
        manual_seed_all=lambda seed: [generator(index).manual_seed(seed) for index in range(2)],
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


def _add_to_lightning():
    """Make `Trainer(accelerator="gpu")` train on emu:0."""
    from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector as Connector

    class Emulated(CPUAccelerator):
        def setup_device(self, device):
            torch.accelerator.set_device_index(device.index)

    def choose_strategy(connector, choose=Connector._choose_strategy):
        return SingleDeviceStrategy("emu:0") if connector._accelerator_flag == "emu" else choose(connector)

    AcceleratorRegistry.register("emu", Emulated)
    Connector._choose_gpu_accelerator_backend = staticmethod(lambda: "emu")
    Connector._choose_strategy = choose_strategy


class Counts(Counter):
    """What all threads asked of the device, by the names in emulated.cpp. A "copy" is one from the host."""

    @property
    def waits(self):
        """Why CUDA could have made the host wait, and how often."""
        return Counter({name.removeprefix("wait:"): n for name, n in self.items() if name.startswith("wait:")})


@contextmanager
def counted():
    """Yield the `Counts` of the block, which are filled in at its end."""
    before, counts = Counter(torch.ops.emu.counts()), Counts()
    yield counts
    counts.update(Counter(torch.ops.emu.counts()) - before)
