"""The `device` and `counted` fixtures, and the process in which tests on the emulated device run.

A backend cannot be taken out of a process again, and it would change what all other tests see: `pin_memory`, autograd's
threads, `torch.accelerator`. So each pytest process starts a second one, which runs such tests when it is asked to.
"""

import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe

import pytest
import torch
from devices import emulated

SECONDS = 300  # for one test
RUNNER = pytest.StashKey()


def also_on(name):
    """Run a device test on "cpu" or "meta" too."""
    return pytest.mark.parametrize("device", [name, "accelerator"], indirect=True)


@pytest.fixture
def device(request):
    """CUDA where there is one, and else the emulated device. It has no index, as users write it."""
    if (name := getattr(request, "param", "accelerator")) != "accelerator":
        return torch.device(name)
    # Where the test is handed on, this value is never used.
    return torch.accelerator.current_accelerator()


@pytest.fixture
def counted(device):
    """`with counted() as counts:` counts copies and waits. Only the emulated device can, so `device` is that one."""
    return emulated.counted


def pytest_addoption(parser):
    parser.addoption("--emulate", nargs=2, metavar=("LIBRARY", "PIPE"), help="internal: serve another pytest process")


def pytest_configure(config):
    if config.option.emulate:
        library, pipe = config.option.emulate
        emulated.register(library)
        config.pluginmanager.register(Server(Connection(int(pipe))))


def pytest_itemcollected(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if "device" in getattr(item, "fixturenames", ()) and given.get("device", "accelerator") == "accelerator":
        item.add_marker("device")


def is_handed_on(item):
    emulates = "counted" in getattr(item, "fixturenames", ()) or not torch.cuda.is_available()
    return emulates and item.get_closest_marker("device") and not item.config.option.emulate


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not is_handed_on(pyfuncitem):
        return None
    stash = pyfuncitem.config.stash
    if RUNNER not in stash:
        stash[RUNNER] = Runner(pyfuncitem.session, pyfuncitem.config.rootpath / "build")
    outcome, text = stash[RUNNER].run(pyfuncitem.nodeid)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    if outcome == "skipped":
        pytest.skip(text)
    return True


class Runner:
    """The second process, as the first sees it. After a crash, the next test gets a new one."""

    def __init__(self, session, builds):
        self.root, self.process, self.environment = session.config.rootpath, None, dict(os.environ)
        self.files = sorted({str(item.path) for item in session.items if is_handed_on(item)})
        self.folder = tempfile.TemporaryDirectory()  # a killed pytest would never clear its own
        session.config.add_cleanup(self.folder.cleanup)
        session.config.add_cleanup(self.stop)
        try:
            self.library, self.fault = emulated.build(builds), None
        except emulated.NotBuilt as fault:
            self.fault = str(fault)

    def start(self):
        self.pipe, other_end = Pipe()
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={self.folder.name}/tests"]
        options += ["--emulate", self.library, str(other_end.fileno())]
        with other_end:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pytest", *self.files, *options],
                cwd=self.root,
                env=self.environment | {"CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": ""},
                stdout=self.log,
                stderr=subprocess.STDOUT,
                pass_fds=[other_end.fileno()],
            )

    def run(self, name):
        if self.fault:
            return "failed" if os.environ.get("BATCHLOOM_TEST_DEVICE") else "skipped", self.fault
        if self.process is None:
            self.start()
        try:
            self.pipe.send(name)
            if self.pipe.poll(SECONDS):
                return self.pipe.recv()
        except (EOFError, OSError):
            pass
        return "failed", f"The emulated device's process ended, or gave no answer in {SECONDS} s:\n{self.stop()}"

    def stop(self):
        """End the process, and return what it printed."""
        if (process := self.process) is None:
            return ""
        self.process = None
        self.pipe.close()
        process.kill()
        process.wait()
        with self.log:
            self.log.seek(0)
            return self.log.read()


class Server:
    """The second process itself. It runs each test whose name it is sent, and answers with the outcome."""

    def __init__(self, pipe):
        self.pipe, self.reports = pipe, []

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        while True:
            try:
                item = items[self.pipe.recv()]
            except EOFError:
                return True
            self.reports.clear()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            report = max(self.reports, key=lambda report: (report.failed, report.skipped))
            text = report.longrepr[2] if report.skipped else report.longreprtext + report.capstderr
            self.pipe.send((report.outcome, text))
