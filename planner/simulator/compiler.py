"""Changes to Numba's compiler and cache.

They reach into Numba, so `pyproject.toml` admits only versions that the tests have passed on.
"""

import copy
import pickle
from contextlib import suppress
from typing import Any

from llvmlite.binding import Linkage
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys
from numba.core.runtime.context import NRTContext
from numba.core.types import intp
from numba.core.types.npytypes import Array
from numba.extending import intrinsic


@intrinsic  # type: ignore[untyped-decorator]
def quick_zeros(_: Any, count: Any, kind: Any) -> Any:
    """`np.zeros` in one dimension. Numba's own compiles three functions for each dtype."""
    from numba.core.typing.npydecl import parse_dtype
    from numba.np.arrayobj import _empty_nd_impl

    array = Array(parse_dtype(kind), 1, "C")

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        made = _empty_nd_impl(context, builder, array, arguments[:1])
        cgutils.memset(builder, made.data, builder.mul(made.itemsize, made.nitems), 0)
        return made._getvalue()

    return array(intp, kind), generate


class _Unlinked(JITCodeLibrary):  # type: ignore[misc]
    """One function's code, unoptimized, and a list of what it calls."""

    attributes: tuple[str, ...] = ()  # LLVM's, for that function

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            for attribute in () if function.is_declaration or function.linkage else self.attributes:
                function.attributes.add(attribute)
        super().add_ir_module(module)

    def _optimize_functions(self, _: Any) -> None: ...

    def finalize(self) -> None:
        self._finalized = True


class _Whole(JITCodeLibrary):  # type: ignore[misc]
    def finalize(self) -> None:
        callees_first: dict[Any, None] = {}

        def visit(library: Any) -> None:
            if library not in callees_first:
                for callee in library._linking_libraries if isinstance(library, _Unlinked) else ():
                    visit(callee)
                callees_first[library] = None

        for library in self._linking_libraries:  # type: ignore[has-type]
            visit(library)
        # The linker leaves out a function that nothing calls yet.
        self._linking_libraries = list(reversed(callees_first))
        super().finalize()

    def _optimize_final_module(self) -> None:
        # With every caller in view, LLVM drops Numba's calling convention and what is never called.
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage == Linkage.linkonce_odr:
                function.linkage = Linkage.internal
        # Numba's first round of passes is for reference counts, and few are left.
        passes, builder = self._codegen._module_pass_manager(loop_vectorize=True, opt=2)
        passes.run(self._final_module, builder)


class _NoCounts(NRTContext):  # type: ignore[misc]
    def incref(self, *_: Any) -> None: ...

    def decref(self, *_: Any) -> None: ...


class Entry(Compiler):  # type: ignore[misc]
    """Links and optimizes everything that an entry point calls, once."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state.library = _Whole(self.state.targetctx.codegen(), "entry")
        self.state.library.enable_object_caching()


class Owning(Compiler):  # type: ignore[misc]
    """Leaves linking, optimization and machine code to the entry point.

    Numba would do them again at every level of calls, and take several times as long.
    """

    attributes: tuple[str, ...] = ("cold", "noinline", "optsize")  # allocating is rare

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        context = self.state.targetctx = copy.copy(self.state.targetctx)
        # Never called: any new builtin serves as its key.
        context.get_executable = lambda *_: [].clear
        self.state.library = _Unlinked(context.codegen(), "kernel")
        self.state.library.attributes = self.attributes


class Borrowing(Owning):
    """Also leaves out reference counts, which would take most of the simulator's time.

    Such a function borrows what it touches. Whatever it allocated would leak, and an array or
    struct that it returned to a function that counts would be freed twice, so it does neither.
    """

    attributes: tuple[str, ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        context = self.state.targetctx
        context.nrt = _NoCounts(context, True)
        context.cached_internal_func = {}  # shared with ordinary code otherwise


class Inlined(Borrowing):
    """Numba's own `forceinline` passes to callees, and compiles each of them a second time."""

    attributes = ("alwaysinline",)


class Outlined(Borrowing):
    attributes = ("noinline",)


class QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads without importing the rest of the compiler, which takes longer than most replays.

    A cache that is damaged, or that a full disk cannot hold, only costs a compile.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return self._load_overload(signature, context)
        with suppress(OSError):
            self.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            self._save_overload(signature, compiled)
