"""`servecast dashboard`: the what-if app, served by Streamlit."""

import json
import os
import socket
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from typer import Argument, Option

from planner.assets import asset
from planner.cli.console import err
from planner.cli.db import DbOption
from planner.engines import resolve_names
from planner.errors import InputError, check_range
from planner.report.theme import COLOURS

OFFERED = "SERVECAST_DASHBOARD"  # carries this command's traces, models and GPUs to the app
LOOPBACK = ("127.0.0.1", "localhost", "::1")
# What takes the first page longest to import. Two threads that import at once can deadlock, so
# these are loaded before there is a visitor.
FIRST_PAGE = ("app.sidebar", "planner.report.replay_charts", "planner.sizing.whatif")

STREAMLIT = {
    "browser.gatherUsageStats": False,
    "client.showErrorDetails": "none",
    "client.showErrorLinks": False,
    "client.toolbarMode": "viewer",
    "global.developmentMode": False,
    "logger.hideWelcomeMessage": True,
    "runner.magicEnabled": False,
    "runner.postScriptGC": False,  # a full collection would delay the next redraw
    "server.enableAgentApi": False,
    "server.enableStaticServing": False,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "theme.baseFontSize": 15,
    "theme.light.primaryColor": COLOURS[0],
    "theme.dark.primaryColor": COLOURS[0],
}


def dashboard(
    traces: Annotated[
        list[Path] | None,
        Argument(metavar="[TRACE]...", help="Request logs to offer to every visitor."),
    ] = None,
    model: Annotated[
        list[str] | None, Option(help="Also offer this Hugging Face id or config.json. Repeatable.")
    ] = None,
    gpu: Annotated[
        list[str] | None, Option(help="Also offer the GPU of this datasheet file. Repeatable.")
    ] = None,
    port: Annotated[int, Option(help="The port to listen on.")] = 8501,
    host: Annotated[str, Option(help="The address to listen on.")] = LOOPBACK[0],
    public_url: Annotated[
        str | None, Option(metavar="URL", help="Where visitors reach it, behind a proxy.")
    ] = None,
    db: DbOption = None,
) -> None:
    """Serve the what-if dashboard until Ctrl-C."""
    for path in traces or ():
        if not path.is_file():
            raise InputError(f"{path} is not a file. Give the path of a request log.")
    for setting, names in (("model", model), ("gpu", gpu)):
        for name in names or ():
            resolve_names({setting: name})
    options = STREAMLIT | _address(host, port, public_url)
    offered = {"trace": list(map(str, traces or ())), "model": model or [], "gpu": gpu or []}
    os.environ[OFFERED] = json.dumps(offered)
    if db:
        os.environ["SERVECAST_DB"] = db
    if host not in LOOPBACK:
        err.print(
            f"warning: The dashboard has no log-in. Whoever reaches {host} can read these traces, "
            "and save and delete plans.",
            style="yellow",
        )
    own = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    _serve(options, public_url or own)


def _address(host: str, port: int, public_url: str | None) -> dict[str, Any]:
    check_range("--port", port, 1, 65_535)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown address"
        raise InputError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None
    options: dict[str, Any] = {"server.address": host, "server.port": port}
    if not public_url:
        # Without a list of names, any web page could reach it by pointing its own name here.
        return options | {"server.allowedHosts": list(LOOPBACK) if host in LOOPBACK else []}
    try:
        url = urlsplit(public_url)
    except ValueError:
        url = urlsplit("")
    if url.scheme not in ("http", "https") or not url.hostname:
        raise InputError("Write --public-url in full, as in https://example.com/servecast.")
    return options | {
        "server.allowedHosts": [*LOOPBACK, url.hostname],
        "server.corsAllowedOrigins": [f"{url.scheme}://{url.netloc}"],
        "server.baseUrlPath": url.path.strip("/"),
    }


def _serve(options: dict[str, Any], url: str) -> None:
    from streamlit import net_util
    from streamlit.web import bootstrap

    # Streamlit would ask a web service for this machine's address when a foreign page connects.
    net_util.get_external_ip = net_util.get_internal_ip = lambda: None  # type: ignore[assignment]
    # Installed, `app` lies inside this package, where imports would not look for it.
    sys.path.insert(0, str(asset("app").parent))
    bootstrap.load_config_options(options)
    for module in FIRST_PAGE:
        import_module(module)
    import_module("app.logs").read_ahead()
    err.print(f"Open {url} in a browser. Ctrl-C stops the dashboard.")
    bootstrap.run(str(asset("app") / "main.py"), False, [], options)
