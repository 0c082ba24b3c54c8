"""The list of settings that --current takes, which may end with a server's own."""

import re

from planner.engines.settings import SETTINGS, canonical, read_setting


def parts_of(listed: str) -> list[str]:
    """Split at commas, but not at those of the one setting that is JSON."""
    start, end = listed.find("{"), listed.rfind("}")
    commas = [m.start() for m in re.finditer(",", listed) if not 0 <= start < m.start() < end]
    return [listed[a + 1 : b] for a, b in zip([-1, *commas], [*commas, len(listed)], strict=True)]


def spelled_out(listed: str, model: str | None) -> tuple[str, tuple[str, ...]]:
    """Turn `replicas=6,server.log` into settings alone, which are safe to save; and warnings."""
    from planner.engines.servers import is_source, read_server

    parts, given = parts_of(listed), {"model": model}
    for index, part in enumerate(parts):
        key, _, text = part.partition("=")
        if (name := canonical(key)) in SETTINGS and text:
            given[name] = read_setting(name, text)
        elif is_source(part) and not part.isdecimal():
            config = read_server(",".join(parts[index:]), given)
            settings = {"scheduler": "vllm"} | config.settings  # whatever engine is planned
            if "autoscale" in settings:  # whose own commas would end it
                settings["autoscale"] = settings["autoscale"].replace(",", ";")
            pairs = (f"{name}={value}" for name, value in settings.items())
            others = (p for p in parts[:index] if canonical(p.partition("=")[0]) not in settings)
            return ",".join([*pairs, *others]), config.warnings
    return listed, ()
