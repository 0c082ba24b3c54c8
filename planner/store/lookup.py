"""The one question that every replay asks of the database."""

from planner.cost.profile import Profile
from planner.store.url import absent, database_url


def stored_profiles(url: str | None, gpu: str) -> list[Profile]:
    """The profiles of a GPU, newest first. Creates nothing, and is free without a database."""
    if absent(database_url(url)):
        return []
    from planner.store.store import open_store

    with open_store(url) as store:
        return store.profiles(gpu)
