"""Commands in the background: `Launched` starts any program, and `Forked` a module, without waiting for torch."""

import contextlib
import ctypes
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil
from ranks import CONTEXT

PATIENCE = 180  # seconds; only a failing test waits so long


def wait_until(condition, seconds=PATIENCE, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)


class Launched:
    """A real command. Leaving the `with` block ends it, and whatever it has started."""

    def __init__(self, arguments, name="launched", **options):
        self._log = Path(f"{name}.log").absolute()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(arguments, stdout=log, stderr=subprocess.STDOUT, **options)
        self.pid = self._process.pid

    def exit_code(self):
        return self._process.poll()

    def has_ended(self):
        return self.exit_code() is not None

    def wait(self):
        wait_until(self.has_ended)
        return self.exit_code()

    def output(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self.has_ended():
            with contextlib.suppress(psutil.NoSuchProcess):
                leader = psutil.Process(self.pid)
                for process in [*leader.children(recursive=True), leader]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            self.wait()


class Forked(Launched):
    """`python -m MODULE ARGUMENT ...` in a session of its own. If it is torchrun, its ranks are forked too.

    `network` is the file of a network namespace. If it is `alone`, it cannot see the folders beside `cwd`.
    A test of imports, or of the interpreter's exit, needs `Launched`.
    """

    def __init__(self, module_and_arguments, name="launched", env=None, cwd=".", network=None, alone=False):
        self._log = Path(f"{name}.log").absolute()
        self._log.write_bytes(b"")
        words, folder = list(map(str, module_and_arguments)), Path(cwd).absolute()
        self._process = CONTEXT.Process(
            target=_enter, args=(words, dict(env or os.environ), folder, self._log, network, alone)
        )
        self._process.start()
        self.pid = self._process.pid

    def exit_code(self):
        return self._process.exitcode


def _enter(words, environment, folder, log, network, alone):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

    os.chdir(folder)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if network:
        with open(network) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, f"cannot enter {network}"
    if alone:
        libc = ctypes.CDLL(None)
        assert libc.unshare(0x20000) == 0  # CLONE_NEWNS
        assert (
            libc.mount(None, b"/", None, 0x44000, None) == 0
        )  # MS_REC | MS_PRIVATE: no other process is affected
        assert libc.mount(bytes(folder), bytes(folder.parent), None, 0x1000, None) == 0  # MS_BIND
        os.chdir(folder.parent)
    subprocess_handler.Popen = _ForkedRank
    _run_module(words, environment)


class _ForkedRank(subprocess.Popen):
    """Stands in for torchrun's `python -u -m MODULE ...`, and forks where that would start an interpreter."""

    def __init__(self, args, env, **_):
        assert args[1:3] == ("-u", "-m"), args
        self._words, self._environment = list(args[3:]), env
        super().__init__(args)

    def _execute_child(self, *_):
        self.pid, self._child_created = os.fork(), True
        if self.pid == 0:
            nowhere = os.open(os.devnull, os.O_RDWR)
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if descriptor > 2:  # torchrun's sockets must close when it dies
                    os.dup2(nowhere, descriptor)
            _run_module(self._words, self._environment)


def _run_module(words, environment):
    """Never returns."""
    code = 0
    try:
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.clear()
        os.environ.update(environment)
        sys.argv = words
        sys.modules.pop(words[0], None)  # runpy warns of a module that is imported already
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        code = leaving.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code if isinstance(code, int) else 1)
