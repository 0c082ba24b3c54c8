"""servecast: a capacity planner for LLM serving.

The names below load on first use, so that the timing harness runs where only PyTorch is installed.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planner.api import InputError, Unattainable, load_plan, plan, predict

__version__ = "0.1.0"
__all__ = ["InputError", "Unattainable", "load_plan", "plan", "predict"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'planner' has no attribute {name!r}")
    from planner import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
