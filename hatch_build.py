"""Compile the gather kernel while a wheel is built. Without a working compiler, the wheel is pure Python."""

import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = Path("batchloom/columns")


def compile_kernel(source: Path, scratch: str) -> Path:
    """Return the built library. setuptools knows each platform's compiler and flags."""
    from setuptools import Distribution, Extension  # a build without isolation may lack it, and must still succeed

    extension = Extension("kernel", [str(source)], py_limited_api=True)
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = scratch
    command.ensure_finalized()
    command.run()
    return Path(command.get_ext_fullpath("kernel"))


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        sources = Path(self.root, "src", FOLDER)
        if version == "editable":  # a kernel of older source must not outlive a failed build
            for stale in (*sources.glob("kernel*.so"), *sources.glob("kernel*.pyd")):
                stale.unlink()
        try:
            library = compile_kernel(sources / "kernel.c", self.scratch.name)
        except Exception as error:
            self.app.display_warning(f"batchloom will use its portable gather, as its kernel did not build: {error}")
            return
        if version == "editable":
            shutil.copy(library, sources)
            return
        build_data["force_include"][str(library)] = (FOLDER / library.name).as_posix()
        build_data["pure_python"] = False
        build_data["tag"] = "cp311-abi3-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
