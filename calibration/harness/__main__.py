"""Time forward steps into a file, for `servecast calibrate fit` to load elsewhere."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path

from calibration.harness.records import FileLog
from calibration.harness.run import run
from calibration.harness.settings import HELP, HarnessOptions
from planner.errors import InputError

BAR = 40


def say(sentence: str) -> None:
    print(("\r\033[K" if sys.stderr.isatty() else "") + sentence, file=sys.stderr, flush=True)


def progress(done: float) -> None:
    if sys.stderr.isatty():
        print(
            f"\r[{'#' * round(done * BAR):<{BAR}}] {done:.0%}", end="", file=sys.stderr, flush=True
        )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m calibration.harness", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="The file to write, or to resume.")
    parser.add_argument("engine_args", nargs="*", help=HELP["engine_args"])
    for field in fields(HarnessOptions)[:-1]:
        flags = ["--" + field.name.replace("_", "-")]
        if field.name == "tp":
            flags.append("--tensor-parallel-size")
        kind = int if field.type in (int, int | None) else str
        parser.add_argument(*flags, type=kind, default=field.default, help=HELP[field.name])
    options = vars(parser.parse_args(arguments))
    out, options["engine_args"] = options.pop("out"), tuple(options["engine_args"])
    try:
        if run(HarnessOptions(**options), FileLog(out), say, progress) is not None:
            say(f"Next: servecast calibrate fit {out}")
    except InputError as error:
        say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        say(f"Stopped. The samples so far are in {out}; the same command resumes.")
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
