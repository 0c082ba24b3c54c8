"""Fetching a model's config files from the Hugging Face Hub."""

from pathlib import Path

from planner.errors import InputError

_TIMEOUT_S = 5


def fetch_config(repo: str) -> tuple[Path, Path | None]:
    """Local copies of config.json and, where there is one, hf_quant_config.json."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def download(name: str) -> Path:
        return Path(hub.hf_hub_download(repo, name, etag_timeout=_TIMEOUT_S))

    def cached(name: str) -> Path | None:
        found = hub.try_to_load_from_cache(repo, name)
        return Path(found) if isinstance(found, str) else None

    try:
        url = hub.hf_hub_url(repo, "config.json")
    except ValueError as error:
        raise InputError(
            f"{repo!r} is neither an existing path nor a Hugging Face id such as Qwen/Qwen3-8B."
        ) from error
    try:
        # A download retries for minutes when the Hub is out of reach; this asks only once.
        hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S)
        config = download("config.json")
        try:
            return config, download("hf_quant_config.json")
        except LocalEntryNotFoundError:
            raise  # no answer, which does not mean that there is no such file
        except EntryNotFoundError:
            return config, None
    except Exception as error:  # the client's transport errors differ between its versions
        if earlier := cached("config.json"):
            return earlier, cached("hf_quant_config.json")
        raise InputError(
            f"{_explain(repo, error)}, or give the path of its config.json."
        ) from error


def _explain(repo: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its licence on Hugging Face and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{repo} is neither an existing path nor a public model on Hugging Face. "
            "Check the spelling, set HF_TOKEN if it is private"
        )
    if isinstance(error, errors.LocalEntryNotFoundError) or not hasattr(error, "response"):
        return f"Cannot reach Hugging Face for {repo} ({type(error).__name__}). Check the network"
    if isinstance(error, errors.EntryNotFoundError):
        return f"{repo} has no config.json. Name a repository in Hugging Face format"
    status = getattr(error.response, "status_code", type(error).__name__)
    return f"Hugging Face did not serve {repo} (status {status}). Check the id and HF_TOKEN"
