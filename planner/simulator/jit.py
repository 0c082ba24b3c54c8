"""Annotated classes with methods, compiled and cached by Numba.

`@struct` turns a plain class into a mutable structref, `@kernel` marks a function that compiled
code may call, and `entry` wraps one that Python calls. Methods and kernels count no references,
unless marked `@allocating`. With NUMBA_DISABLE_JIT=1 the same source runs as ordinary Python.
Keep comprehensions, closures and `:=` out of compiled code: Numba 0.68 has dropped a store in a
function that held one. No record field may be named as a NumPy attribute is, such as `size`.
"""

import dataclasses
import hashlib
import inspect
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast, dataclass_transform

import numba
import numpy as np
from numba.core.types.containers import StructRef
from numba.core.types.misc import unliteral
from numba.experimental import structref
from numba.extending import overload_method, register_jitable

from planner.cost import work
from planner.simulator.compiler import (
    Borrowing,
    Entry,
    Inlined,
    Outlined,
    Owning,
    QuickCache,
    quick_zeros,
)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Array: TypeAlias = Any  # an array, often of records whose fields read as attributes
Record: TypeAlias = Any  # one element of such an array, by reference

OWNING: dict[str, Any] = {"error_model": "numpy", "pipeline_class": Owning}
BORROWING = OWNING | {"pipeline_class": Borrowing}
INLINED = OWNING | {"pipeline_class": Inlined}

# In compiled code `int` keeps a field's 32 bits, and whatever it is passed to compiles again.
wide: Callable[[Any], int] = int if numba.config.DISABLE_JIT else cast(Any, np.int64)
# For an index in the hottest loops: Numba tests a signed one for counting from the end.
unsigned: Callable[[Any], int] = int if numba.config.DISABLE_JIT else cast(Any, np.uint64)
zeros: Callable[[int, Any], Array] = np.zeros if numba.config.DISABLE_JIT else quick_zeros

_SOURCES = [*sorted(Path(__file__).parent.rglob("*.py")), Path(work.__file__)]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


def kernel(function: F) -> F:
    return cast(F, register_jitable(**BORROWING)(function))


def allocating(function: F) -> F:
    """Mark a function or method that creates or replaces arrays, lists or structs."""
    function.__dict__["options"] = OWNING
    return cast(F, register_jitable(**OWNING)(function))


def entry(function: F) -> F:
    # Numba's cache ignores edits to callees in other files, but it does key on closure values,
    # so the closure holds a digest of the whole package.
    digest = _DIGEST
    inner = allocating(function)

    def call(*args: Any) -> Any:
        digest  # noqa: B018
        return inner(*args)

    call.__qualname__ = f"{function.__name__}_{digest[:8]}"  # names the cache's files
    compiled = numba.njit(nogil=True, error_model="numpy", pipeline_class=Entry)(call)
    with suppress(RuntimeError):  # raised where no folder can be written
        compiled._cache = QuickCache(call)
    return cast(F, compiled)


def inlined(function: F) -> F:
    """Mark a function or method of the hottest loops. Inlining all doubles the time to compile."""
    function.__dict__["options"] = INLINED
    return cast(F, register_jitable(**INLINED)(function))


def outlined(function: F) -> F:
    """Mark one that the default replay does not call, to keep its code out of those loops."""
    function.__dict__["options"] = options = OWNING | {"pipeline_class": Outlined}
    return cast(F, register_jitable(**options)(function))


def is_loaded(entry: Any) -> bool:
    return bool(numba.config.DISABLE_JIT or entry.signatures)


def is_cached(entry: Any) -> bool:
    """Whether calling an entry point will be quick."""
    if is_loaded(entry):
        return True
    folder = entry.stats.cache_path
    return bool(folder) and any(Path(folder).glob(f"*{entry.py_func.__qualname__}*"))


class _Struct(StructRef):  # type: ignore[misc]
    def __init__(self, fields: Any) -> None:
        super().__init__([(name, unliteral(kind)) for name, kind in fields])
        # The full name spells out every nested field, which buries Numba's error messages.
        self.name: str = f"{type(self).__name__}_{zlib.crc32(self.name.encode()):x}"


@dataclass_transform()
def struct(cls: type[T]) -> type[T]:
    if numba.config.DISABLE_JIT:
        return dataclasses.dataclass(slots=True)(cls)
    name = f"{cls.__name__}Type"
    # The cache pickles types by name, so each must be importable from this module.
    kind = globals()[name] = structref.register(type(name, (_Struct,), {"__module__": __name__}))
    structref.define_constructor(cls, kind, list(cls.__annotations__))
    structref.define_boxing(kind, structref.StructRefProxy)
    for attribute, method in vars(cls).items():
        if inspect.isfunction(method):
            options = getattr(method, "options", BORROWING)
            overload_method(kind, attribute, jit_options=options)(_resolver(method))
    return cls


def _resolver(method: Callable[..., Any]) -> Callable[..., Any]:
    def resolve(*_: Any) -> Callable[..., Any]:
        return method

    resolve.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    return resolve


def record_type(**fields: type) -> np.dtype[Any]:
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)))


def boxed(*tuples: NamedTuple) -> Array:
    """Named tuples as an array of one record, which reads the same and compiles far faster."""
    fields = {name: kind for each in tuples for name, kind in type(each).__annotations__.items()}
    return np.array([sum(tuples, ())], record_type(**fields))


@allocating
def doubled(array: Array) -> Array:
    larger = zeros(2 * len(array), array.dtype)
    for i in range(len(array)):
        larger[i] = array[i]
    return larger


# The harness shares these, and must not import Numba.
for _shared in (work.request_work, work.add, work.gpu_time, work.host_time, work.launch_time):
    register_jitable(**INLINED)(_shared)
