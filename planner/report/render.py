"""Draws charts in a process of its own.

The renderer's JavaScript engine aborts its process if it cannot reserve many gigabytes of address
space, as under `ulimit -v`. Run as a script, this file is that process.
"""

import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import Any


def render(specs: Sequence[dict[str, Any]], kind: str) -> list[bytes]:
    """Vega-Lite charts as svg, png or html."""
    from planner.errors import InputError  # the script needs nothing of the package

    command = [sys.executable, "-P", __file__, kind]
    done = subprocess.run(command, input=pickle.dumps(specs), capture_output=True, check=False)
    if done.returncode:
        raise InputError(
            f"The chart renderer stopped with status {done.returncode}. It needs much virtual "
            "memory: lift any `ulimit -v`. A report in .md has no charts, and needs none."
        )
    drawn: list[bytes] = pickle.loads(done.stdout)
    return drawn


def _draw(spec: dict[str, Any], kind: str) -> bytes:
    import vl_convert

    if kind == "png":
        return vl_convert.vegalite_to_png(spec, scale=2)
    if kind == "html":
        return vl_convert.vegalite_to_html(spec, bundle=True).encode()
    return vl_convert.vegalite_to_svg(spec).encode()


if __name__ == "__main__":
    asked = pickle.load(sys.stdin.buffer)
    pickle.dump([_draw(spec, sys.argv[1]) for spec in asked], sys.stdout.buffer)
