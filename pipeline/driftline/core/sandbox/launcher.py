"""The first process inside a sandbox. It is passed as source, so it imports nothing of ours.

It reads one request from standard input and runs its code in a child. It stays behind to reap
orphans and to notice its parent's death, which a process that changes its user no longer does.
"""

import ast
import json
import linecache
import os
import resource
import signal
import sys
import traceback
from typing import Any

READY = b"\x02"
"""Written once the limits hold. Output that lacks it is the sandbox's failure, not the code's."""
PASSED, FAILED = b"0", b"1"
"""How a session says that a program has ended."""
_FILE = "<code>"
_PR_SET_DUMPABLE = 4


def main() -> None:
    request = json.loads(sys.stdin.readline())
    if request.get("is_private"):
        _hide_memory()
    if child := os.fork():
        # Ends the code even if the caller was killed before it could.
        signal.signal(signal.SIGALRM, lambda *_: _end_everything())
        signal.alarm(request["abandoned_after"])
        while (ended := os.wait())[0] != child:
            pass
        status = os.waitstatus_to_exitcode(ended[1])
        os._exit(status if status >= 0 else 128 - status)
    if (user := request["user"]) is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, limit in request["limits"].items():
        _, ceiling = resource.getrlimit(getattr(resource, name))
        allowed = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        resource.setrlimit(getattr(resource, name), (allowed, allowed))
    os.write(1, READY)
    module = sys.modules["__main__"] = type(sys)("__main__")
    if request["code"] is None:
        _serve(vars(module))
    else:
        _run(request, vars(module))


def _hide_memory() -> None:
    """Closes this process's and its forks' memory and files to the programs that they start."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def _serve(names: dict[str, Any]) -> None:
    """Runs a session's programs, which come as lines over the socket that was standard input."""
    channel = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.write(channel, PASSED)
    for job in map(json.loads, os.fdopen(channel)):
        signal.alarm(job["abandoned_after"])
        if not job["apart"]:
            has_passed = _passes(job, names)
        elif child := os.fork():
            has_passed = os.waitpid(child, 0)[1] == 0
        else:
            os.close(channel)
            os._exit(not _passes(job, names))
        signal.alarm(0)
        os.write(channel, PASSED if has_passed else FAILED)


def _passes(job: dict[str, Any], names: dict[str, Any]) -> bool:
    try:
        _run(job, names)
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        return not ending.code
    return True


def _end_everything() -> None:
    if os.getpid() != 1:  # the end of process 1 is the end of its namespace
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _run(job: dict[str, Any], names: dict[str, Any]) -> None:
    """Like a notebook's cell, it prints the value of a last line that is an expression."""
    code = job["code"]
    linecache.cache[_FILE] = (len(code), None, code.splitlines(keepends=True), _FILE)
    names.update(job["variables"])
    try:
        program = ast.parse(code, _FILE)
        last = program.body[-1] if program.body else None
        if isinstance(last, ast.Expr):
            program.body.pop()
        exec(compile(program, _FILE, "exec"), names)
        if isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), _FILE, "eval"), names)
            if value is not None:
                print(repr(value))
    except Exception as error:
        # Only the code's own frames: the others would put the host's paths in the dialogue.
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == _FILE]
        lines = traceback.format_list(frames[-3:]) + traceback.format_exception_only(error)
        sys.exit("".join(lines).rstrip())


if __name__ == "__main__":
    main()
