"""Starts a command under bubblewrap, with Python and system libraries but no user files."""

import json
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

SCRATCH = "/tmp"
NOBODY = 65534
PYTHON = str(Path(sys.executable).resolve())
"""The real path, since a virtual environment's links may pass through unbound folders."""
# Not all of /usr, since containers keep their application in /usr/src.
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share", "/bin", "/lib", "/lib64")
_LINKER = ("/etc/ld.so.cache", "/etc/alternatives")


def package_folders() -> list[str]:
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in (*site.getsitepackages(), *own) if Path(folder).is_dir()]


def start(
    command: Sequence[str], readable: Iterable[str], scratch_bytes: int, **options: Any
) -> tuple["subprocess.Popen[bytes]", int | None]:
    """Returns the bubblewrap process, and the pid of the sandbox's first process if one started.

    Killing that first process ends everything in the sandbox, and bubblewrap reaps it.
    """
    program = shutil.which("bwrap")  # now, since the command's own PATH is the sandbox's
    if program is None:
        raise FileNotFoundError("it is not installed")
    info_read, info_write = os.pipe()
    wait_read, wait_write = os.pipe()
    arguments = [program, *_confinement(readable, scratch_bytes), "--info-fd", str(info_write)]
    passed = [info_write]
    if as_root := os.geteuid() == 0:
        # Root is exempt from the process limit. It cannot step down before bubblewrap has bound an
        # interpreter in its home, so the namespace gets a second user to step down to inside.
        arguments += ["--userns-block-fd", str(wait_read)]
        arguments += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        passed.append(wait_read)
    with open(info_read, "rb") as info, open(wait_write, "wb"):  # noqa: PTH123
        try:
            process = subprocess.Popen([*arguments, *command], pass_fds=passed, **options)
        finally:
            os.close(info_write)
            os.close(wait_read)
        report = info.read()
        first: int | None = json.loads(report)["child-pid"] if report else None
        if first and as_root:
            with suppress(OSError):  # bubblewrap then fails, and says why
                for name in ("uid_map", "gid_map"):
                    Path(f"/proc/{first}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
    return process, first


def _confinement(readable: Iterable[str], scratch_bytes: int) -> list[str]:
    arguments = ["--unshare-all", "--unshare-user", "--as-pid-1", "--die-with-parent"]
    arguments += ["--new-session", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    for folder in (SCRATCH, "/dev/shm"):
        arguments += ["--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", folder]
    libraries = [Path(sys.base_prefix).resolve() / name for name in ("lib", "lib64")]
    python: list[str | Path] = [PYTHON, *libraries, *package_folders()]
    for path in map(Path, (*_SYSTEM, *_LINKER, *python, *readable)):
        if path.exists():
            # Left to bubblewrap, the folders above would be closed to the unprivileged user.
            for parent in reversed(path.parents[:-1]):
                arguments += ["--dir", str(parent)]
            arguments += ["--ro-bind", str(path), str(path)]
    return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", SCRATCH]
