"""import-linter can hold only the modules that its layers name."""

import pkgutil
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_and_loose_module_has_a_layer():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    (rows,) = (each["layers"] for each in settings["contracts"] if each["type"] == "layers")
    present = {
        f"{top}.{module.name}"
        for top in ("planner", "calibration")
        for module in pkgutil.iter_modules([str(ROOT / top)])
    }
    assert {name.strip() for row in rows for name in row.split("|")} == present | {"app"}
