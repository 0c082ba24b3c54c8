"""Public traces, downloaded by name and checked against their hashes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from planner.errors import InputError, unknown
from planner.files import replacing

MAX_DOWNLOAD = 64 * 2**20
GITHUB = "https://raw.githubusercontent.com"
AZURE = f"{GITHUB}/Azure/AzurePublicDataset/b469a113cedca53ddc3bdea71a143dc4b7d8700c/data"
AZURE_CREDIT = "Microsoft; cite Patel et al., Splitwise, ISCA 2024"
MOONCAKE = f"{GITHUB}/kvcache-ai/Mooncake/3b5a594133958449a1feaf1c9e0fc1b553e34a28"


@dataclass(frozen=True)
class PublicTrace:
    folder: str
    file: str
    sha256: str
    licence: str
    credit: str


PUBLIC = {
    "azure-2023-conv": PublicTrace(
        AZURE,
        "AzureLLMInferenceTrace_conv.csv",
        "2f1e5b666d4e3055fdbba98598ce2ec307767b9064e03e2fa46676dbcc7d0bf8",
        "CC-BY-4.0",
        AZURE_CREDIT,
    ),
    "azure-2023-code": PublicTrace(
        AZURE,
        "AzureLLMInferenceTrace_code.csv",
        "54e9a6d2a4bd06ba1e060304b900abbc74cbea53de96506e60fe5bb4f2277fb6",
        "CC-BY-4.0",
        AZURE_CREDIT,
    ),
    "mooncake-conversation": PublicTrace(
        f"{MOONCAKE}/FAST25-release/traces",
        "conversation_trace.jsonl",
        "b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df",
        "Apache-2.0",
        "Moonshot AI",
    ),
}


def fetch(
    name: str,
    path: Path | None = None,
    mirror: str | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Path:
    """Download to `path`, a file or a folder. Nothing is written unless the hash is right."""
    import httpx

    if name not in PUBLIC:
        raise unknown("trace", name, PUBLIC)
    public = PUBLIC[name]
    url = f"{(mirror or public.folder).rstrip('/')}/{public.file}"
    data = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response:
            response.raise_for_status()
            size = response.headers.get("content-length", "")
            for part in response.iter_bytes():
                data += part
                if len(data) > MAX_DOWNLOAD:
                    break
                if size.isdecimal():
                    on_progress(response.num_bytes_downloaded / max(int(size), 1))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        status = isinstance(error, httpx.HTTPStatusError) and error.response.status_code
        raise InputError(
            f"Cannot download {public.file}: {f'HTTP {status}' if status else error}. "
            "Check the network, or give a --mirror."
        ) from error
    if hashlib.sha256(data).hexdigest() != public.sha256:
        raise InputError(
            f"The download of {public.file} has the wrong SHA-256 hash and was discarded. "
            "Try again, or give another --mirror."
        )
    path = path or Path()
    path = path / f"{name}{Path(public.file).suffix}" if path.is_dir() else path
    with replacing(path) as draft:
        draft.write_bytes(data)
    return path
