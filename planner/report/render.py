"""Draws charts in a process of its own.

The renderer's JavaScript engine aborts its process if it cannot reserve many gigabytes of address
space, as under `ulimit -v`. Run as a script, this file is that process.
"""

import json
import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import Any


def render(specs: Sequence[dict[str, Any]], kind: str) -> list[bytes]:
    """Vega-Lite charts as svg, png or html."""
    from planner.errors import InputError  # the script needs nothing of the package

    command = [sys.executable, "-P", __file__, kind]
    asked = json.dumps(specs).encode()
    done = subprocess.run(command, input=asked, capture_output=True, check=False)
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_line if done.returncode > 0 else f"signal {-done.returncode}"
        raise InputError(
            f"The chart renderer stopped ({cause}). It needs much virtual memory, so lift any "
            "`ulimit -v`. A report in .md has no charts."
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
    pickle.dump([_draw(spec, sys.argv[1]) for spec in json.load(sys.stdin)], sys.stdout.buffer)
