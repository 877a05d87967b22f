"""Lets tests call a solution that runs in another process. It is passed to a sandbox as source.

Plain data is copied. Any other object stays where it is, and the other side gets a `Remote` for it.
A `Remote` is never asked whether it equals plain data, so no object can claim to be the answer.
"""

import builtins
import copy
import importlib
import io
import operator
import pickle
import sys
import types
from collections.abc import Callable, ItemsView, KeysView
from typing import Any, BinaryIO

_DATA = {
    "builtins": "bool int float complex str bytes bytearray list tuple dict set frozenset "
    "range slice",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "re": "Pattern _compile",
    "uuid": "UUID",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "Path PosixPath PurePosixPath",
    "pathlib._local": "Path PosixPath PurePosixPath",
    "array": "array _array_reconstructor",
    "numpy": "ndarray dtype",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
}
_COPIED = {(module, name) for module, names in _DATA.items() for name in names.split()}
_SCALARS = {type(None), bool, int, float, str, bytes}
_BASES = (int, float, complex, str, bytes, list, tuple, dict, set, frozenset)
_VIEWS = (KeysView, ItemsView)
_LIBRARIES = ("numpy", "pandas", "scipy", "sympy", "torch")
"""Their objects' comparisons are trusted, since they give tables and formulas."""
_INTERNALS = (types.FrameType, types.CodeType, types.TracebackType)
_ARITHMETIC = ("add", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_IN_PLACE = ("iadd", "isub", "imul")
_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge", "sub")
"""With plain data, these are worked out here. A difference is how tests allow for rounding."""
_FORWARDED = (
    *("len", "iter", "next", "reversed", "hash", "bool", "int", "float", "abs", "round"),
    *("str", "repr", "format"),
)
_CHECKS = ("isinstance", "issubclass")
_UNARY = ("neg", "pos", "invert", "index")
_ITEMS = ("getitem", "setitem", "delitem")
_OPERATORS = (*_ARITHMETIC, *_COMPARING, *_IN_PLACE, *_UNARY, *_ITEMS, "contains")


class Link:
    """One end of the pipes. Either side may ask while it waits, as when a callback is called."""

    def __init__(
        self, inward: BinaryIO, outward: BinaryIO, names: Callable[[str], Any], is_guarded: bool
    ) -> None:
        """`names` gives what the other side may ask for. A guarded side shows no internals."""
        self._inward, self._outward, self._is_guarded = inward, outward, is_guarded
        self._own: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}
        self._mirrors: dict[int, int] = {}
        self.on_traffic: Callable[[int], None] = lambda size: None
        """Is told the size of each question that this side asks, in bytes."""
        self.actions: dict[str, Callable[..., Any]] = {
            **{name: getattr(builtins, name) for name in (*_FORWARDED, *_CHECKS)},
            **{name: getattr(operator, f"__{name}__") for name in _OPERATORS},
            "name": names,
            "getattr": lambda owner, name: self._lent(getattr(owner, self._public(name))),
            "setattr": lambda owner, name, value: setattr(owner, self._public(name), value),
            "getitem": lambda owner, key: self._lent(owner[key], is_part=type(key) is not slice),
            "delattr": lambda owner, name: delattr(owner, self._public(name)),
            "deepcopy": copy.deepcopy,
            "call": _invoke,
            "plain": _plain,
            "print": lambda stream, text: getattr(sys, stream).write(text),
        }

    def ask(self, action: str, *arguments: Any) -> Any:
        self.on_traffic(self._send("ask", action, arguments))
        return self.serve()

    def serve(self) -> Any:
        """Answers the other side's questions, until it answers ours."""
        while True:
            kind, what, arguments = self._receive()
            if kind == "return":
                return what
            if kind == "raise":
                raise self._error(what, *arguments)
            try:
                self._send("return", self._act(what, arguments), ())
            except LinkClosed:
                raise
            except BaseException as error:
                self._send("raise", type(error), (error.args, vars(error), str(error)))

    def _error(self, kind: Any, arguments: Any, fields: Any, text: str) -> BaseException:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            return RuntimeError("The program exited before its tests had run.")
        try:
            error = kind(*arguments)
        except Exception:  # its arguments are not those that it was made with
            error = kind.__new__(kind)
            error.args = arguments
        vars(error).update(fields)
        if id(kind) in self._mirrors:
            vars(error)["_text"] = text
        return error

    def _public(self, name: str) -> str:
        is_internal = name.startswith(("__", "gi_", "cr_", "ag_"))
        if self._is_guarded and is_internal and name not in ("__name__", "__enter__", "__exit__"):
            raise AttributeError(f"{name} of the tests' objects cannot be read")
        return name

    def _lent(self, value: Any, is_part: bool = True) -> Any:
        """A container that an object holds is not copied, so that changes to it take effect."""
        is_held = is_part and isinstance(value, list | dict | set) and _is_data(value)
        return _Lent(value) if is_held else value

    def _act(self, action: str, arguments: Any) -> Any:
        is_own = (
            action not in ("getattr", "setattr", "delattr", "deepcopy", "call")
            or id(arguments[0]) in self._own
        )
        if self._is_guarded and not is_own:
            raise PermissionError("the tests have not given that object")
        return self.actions[action](*arguments)

    def _send(self, *message: Any) -> int:
        _Sender(written := io.BytesIO(), self._reference).dump(message)
        try:
            self._outward.write(written.tell().to_bytes(8) + written.getvalue())
            self._outward.flush()
        except BrokenPipeError:
            raise LinkClosed from None
        return written.tell()

    def _receive(self) -> Any:
        """Reads a whole message first, since rebuilding a set of remote objects asks questions."""
        if not (message := self._inward.read(int.from_bytes(self._inward.read(8)))):
            raise LinkClosed
        return _Receiver(io.BytesIO(message), self._resolve).load()

    def _reference(self, value: Any) -> tuple[Any, ...] | None:
        """What stands for a value in a message, or None if the value itself is copied."""
        if _is_data(value):
            return None
        if type(value) is Remote:
            return "yours", object.__getattribute__(value, "_handle")
        if id(value) in self._mirrors:
            return "yours", self._mirrors[id(value)]
        if isinstance(value, types.ModuleType):
            return "module", value.__name__
        if isinstance(value, _INTERNALS):
            return ("hidden",)
        value = value.value if type(value) is _Lent else value
        self._own[id(value)] = value
        if isinstance(value, type) and issubclass(value, BaseException):
            bases = tuple(base for base in value.__bases__ if issubclass(base, BaseException))
            return "error", id(value), value.__module__, value.__name__, bases
        return "mine", id(value), _base_of(value), type(value).__module__.startswith(_LIBRARIES)

    def _resolve(self, kind: str, *details: Any) -> Any:
        if kind == "yours":
            return self._own[details[0]]
        if kind == "module" and not details[0].endswith("__main__"):
            return importlib.import_module(details[0])
        if kind not in ("mine", "error"):
            return None
        handle, *about = details
        if handle not in self._theirs:
            self._theirs[handle] = (
                Remote(self, handle, *about) if kind == "mine" else self._mirror(handle, *about)
            )
        return self._theirs[handle]

    def _mirror(self, handle: int, module: str, name: str, bases: tuple[type, ...]) -> type:
        """An exception's class here. Those of unittest and pytest, which skip, are not used."""
        is_shared = not module.startswith(("unittest", "_pytest", "__main__", "solution"))
        known = getattr(sys.modules.get(module), name, None) if is_shared else None
        if isinstance(known, type) and issubclass(known, BaseException):
            return known
        mirror = type(name, bases, {"__str__": _error_text})
        self._mirrors[id(mirror)] = handle
        return mirror


class LinkClosed(BaseException):
    """The other process is gone. No test can catch this by catching Exception."""


class _Lent:
    def __init__(self, value: Any) -> None:
        self.value = value


class _Sender(pickle.Pickler):
    def __init__(self, stream: BinaryIO, reference: Callable[[Any], Any]) -> None:
        self._reference = reference
        super().__init__(stream, protocol=4)

    def persistent_id(self, value: Any) -> Any:
        return None if type(value) in _SCALARS else self._reference(value)


class _Receiver(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, resolve: Callable[..., Any]) -> None:
        super().__init__(stream)
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(*reference)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _COPIED:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)


class Remote:
    """An object of the other process. One that extends a plain type compares as that type does."""

    __slots__ = ("_base", "_handle", "_is_trusted", "_link")

    def __init__(self, link: Link, handle: int, base: type | None, is_trusted: bool) -> None:
        for name, value in zip(self.__slots__, (base, handle, is_trusted, link), strict=True):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._base or Remote

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # numpy would take the object's word for its values
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        self._link.ask("delattr", self, name)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._link.ask("deepcopy", self)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        result, place, changed = self._link.ask("call", self, arguments, named)
        given = [*arguments, *named.values()]
        for index, after in changed.items():
            _update(given[index], after)
        return result if place is None else given[place]

    def __instancecheck__(self, value: Any) -> bool:
        return type(value) is Remote and bool(self._link.ask("isinstance", value, self))

    def __subclasscheck__(self, kind: Any) -> bool:
        return type(kind) is Remote and bool(self._link.ask("issubclass", kind, self))

    def __contains__(self, value: Any) -> bool:
        if self._base:
            return value in self._link.ask("plain", self)
        ask = self._link.ask
        return bool(ask("contains", self, value)) and not _claims(ask, "contains", self)


def _claims(ask: Callable[..., Any], action: str, remote: Remote) -> bool:
    """Whether an object says that it equals, or holds, something that it cannot have met."""
    try:
        return ask(action, remote, object()) is True
    except Exception:
        return False


def _forwarded(action: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._link.ask(action, self, *arguments)


def _binary(name: str, *, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def operate(self: Any, other: Any) -> Any:
        ask, sides = self._link.ask, (other, self) if is_reflected else (self, other)
        if self._is_trusted or (name in _ARITHMETIC and not self._base):
            return ask(name, *sides)
        if type(other) is Remote and not (self._base and other._base):
            if name in ("eq", "ne") and _claims(ask, "eq", self):
                return NotImplemented
            return ask(name, *sides)
        if not self._base:
            return NotImplemented
        plain = (ask("plain", side) if type(side) is Remote else side for side in sides)
        return getattr(operator, f"__{name}__")(*plain)

    return operate


for _name in (*_FORWARDED, *_IN_PLACE, *_UNARY, *_ITEMS):
    setattr(Remote, f"__{_name}__", _forwarded(_name))
for _name in (*_ARITHMETIC, *_COMPARING):
    setattr(Remote, f"__{_name}__", _binary(_name))
for _name in (*_ARITHMETIC, "sub"):
    setattr(Remote, f"__r{_name}__", _binary(_name, is_reflected=True))
for _name in ("__enter__", "__exit__"):
    setattr(Remote, _name, lambda self, *given, name=_name: self.__getattr__(name)(*given))


def _is_data(value: Any) -> bool:
    """Whether it is plain data, or one of the classes and functions that rebuild such data."""
    kind = type(value)
    if kind in (types.BuiltinFunctionType, types.FunctionType) or issubclass(kind, type):
        return (value.__module__, value.__name__) in _COPIED
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(kind, numpy.generic | numpy.dtype) and "numpy" in kind.__module__:
        return True
    return (kind.__module__, kind.__name__) in _COPIED


def _base_of(value: Any) -> Any:
    own = (base for base in _BASES if isinstance(value, base))
    return set if isinstance(value, _VIEWS) else next(own, None)


def _plain(value: Any) -> Any:
    """The built-in value inside an instance of a subclass, such as a named tuple."""
    base = _base_of(value)
    if _is_data(value):
        return value
    return str.__str__(value) if base is str else base(value)


def _invoke(function: Any, arguments: Any, named: Any) -> tuple[Any, int | None, dict[int, Any]]:
    """Also tells which argument the result is, if any, and what has become of mutable ones."""
    result, given = function(*arguments, **named), [*arguments, *named.values()]
    mutable = {n: one for n, one in enumerate(given) if _is_data(one) and _is_mutable(one)}
    return result, next((n for n, one in mutable.items() if one is result), None), mutable


def _is_mutable(value: Any) -> bool:
    return hasattr(type(value), "__setitem__") or type(value) is set


def _update(own: Any, after: Any) -> None:
    """Gives an argument the contents that the call left in its copy."""
    if type(own) is not type(after):
        return
    if hasattr(own, "update"):
        own.clear()
        (dict.update if type(own).__name__ == "Counter" else type(own).update)(own, after)
    elif hasattr(own, "shape"):
        if own.flags.writeable and own.shape == after.shape:
            own[...] = after
    else:
        while own:
            own.pop()
        own.extend(after)


def _error_text(error: BaseException) -> str:
    return str(vars(error).get("_text", BaseException.__str__(error)))
