"""What a model's folder says of its versions, read at one moment. An error fails that model alone."""

from dataclasses import dataclass, field
from pathlib import Path

from segserve.errors import printable
from segserve.models import watch
from segserve.models.store import check_name
from segserve.models.versions import Location, choose_versions, find_versions


@dataclass(frozen=True)
class FolderListing:
    """A cheap look at a model's folder, which opens no file."""

    folder: Path
    versions: dict[int, Location] = field(default_factory=dict)
    configs: watch.Stats = frozenset()
    """The state of the configs in the folder itself, which its versions share."""
    arriving: bool = False
    """Whether a version is on its way in, for which those configs may be meant."""
    error: str | None = None


@dataclass(frozen=True)
class Layout:
    """A listing, and what the configs in it say."""

    listing: FolderListing
    values: watch.ConfigValues | None = None
    default: int | None = None
    held_back: frozenset[int] = frozenset()
    error: str | None = None


def list_folder(name: str, folder: Path) -> FolderListing:
    try:
        check_name(name, folder)
        versions = find_versions(name, folder)
        configs = watch.config_stats(folder)
        return FolderListing(folder, versions, configs, watch.version_is_arriving(folder))
    except Exception as error:
        return FolderListing(folder, error=printable(str(error) or repr(error)))


def read_layout(name: str, listing: FolderListing) -> Layout:
    if listing.error:
        return Layout(listing, error=listing.error)
    values = None
    try:
        values = watch.config_values(name, listing.folder)
        default, held_back = choose_versions(name, listing.folder, listing.versions)
        return Layout(listing, values, default, held_back)
    except Exception as error:
        return Layout(listing, values, error=printable(str(error) or repr(error)))
