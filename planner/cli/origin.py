"""The arguments that name a command's trace and step costs, for the commands that it prints."""

from dataclasses import fields

from planner.cli.deployment_options import CostOptions
from planner.cli.trace_options import TraceOptions
from planner.report.escape import as_argument
from planner.sizing.question import Origin, as_flags


def origin_of(source: TraceOptions, costs: CostOptions) -> Origin:
    """Leaves out --db, which may hold a password, and --seed, which the settings repeat."""
    paths = [as_argument(path) for path in source.paths]
    options = {
        item.name: value
        for group in (source, costs)
        for item in fields(group)
        if item.name not in ("paths", "db", "seed")
        and (value := getattr(group, item.name)) != item.default
    }
    return Origin([*paths, *as_flags(options)], [*paths, *filter(None, [costs.profile])])
