"""Keeps the record of each model in step with its folder, and starts the loads that are due.

A poll looks at every model that is loaded or asked for, and at a few idle ones in turn. So its cost
does not grow with the store, and an idle model's folder is looked at again when a request names it.
"""

import heapq
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, time

from segserve.configs import serve
from segserve.models import watch
from segserve.models.entry import LostConfigs, ModelEntry, Version
from segserve.models.layout import FolderListing, Layout, list_folder, read_layout
from segserve.models.reloading import Loader, free_memory
from segserve.models.store import Store
from segserve.settings import ALL, Settings

log = logging.getLogger(__name__)
_HEAD_START = 2.0  # A load has this many seconds to itself, before the next one starts beside it.
_IDLE_EACH_POLL = 10
_RESCAN_POLLS = 30  # A bucket's mount may not tell, by a folder's times, that its names changed.


class Poller:
    """Follows the store. `entries` and `active` are replaced whole, so readers need no lock."""

    def __init__(self, store: Store, settings: Settings, loader: Loader) -> None:
        self._store = store
        self._settings = settings
        self._loader = loader
        self._began = time()
        self._polls = 0
        self._scanned_stats: watch.Stats | None = None
        """The state of the store's own folder at the last scan, if it was quiet."""
        self._folders = store.scan()
        self._unsettled: dict[str, ModelEntry] = {}
        """The folders that are new or have changed, until two polls agree on them."""
        self._updating = threading.Lock()
        self.entries = {name: ModelEntry(name, folder) for name, folder in self._folders.items()}
        self._first_names = frozenset(self.entries)
        self._first_settings: dict[Path, bytes] = {}
        """What each idle model's serve.yaml said at the start, as `watch.settings_hash` gives it."""
        self.active: frozenset[ModelEntry] = frozenset()
        """It includes every entry that is active, so that nothing has to go through the idle ones."""
        named = [name for name in settings.required if name != ALL]
        found = self.entries if ALL in settings.required else ()
        self.required = list(dict.fromkeys(filter(None, (store.default, *named, *found))))
        self._mark_staying()

    def note_first_settings(self) -> None:
        """Polls may take minutes to reach a folder. A pin meanwhile must not pass for a rewrite."""
        for entry in self.entries.values():
            if self._loader.stopping.is_set():
                return
            if entry.stays:
                continue
            path = entry.folder / serve.FILES[0]
            with suppress(OSError):
                settings = watch.settings_hash(path)
                if not watch.changed_since(watch.file_stats(path), self._began):
                    self._first_settings[path] = settings

    def poll(self) -> None:
        """No error ends the polling, and one folder's harms no other."""
        is_first = not self._polls
        self._polls += 1
        entries = [entry for entry in self.entries.values() if entry in self.active]
        with logging_errors("cannot follow the store now, so its models stay as they are"):
            if self._settings.watch or not all(entry.model for entry in self.entries.values()):
                entries = self._follow_folders(entries, is_first)
        # Where not all of them fit, the memory goes to the required models.
        entries.sort(key=lambda entry: not (entry.required or entry.name in self.required))
        for entry in entries:
            self._forget_stale_errors(entry)
            for version in entry.versions.values():
                with self._failing(version):
                    self._follow_version(entry, version, is_first)
            if self._is_current(entry, entry.listed):
                self._end_futile_waits(entry)
        with self._loader.lock:
            self.active = frozenset(entry for entry in self.active if entry.is_active)

    def look(self, entry: ModelEntry) -> None:
        """Do at once what a poll would do for the requests that wait, if no copy may be under way."""
        listing = list_folder(entry.name, entry.folder)
        stats = listing.configs | watch.folder_stats(entry.folder)
        if self._follows(entry) and not listing.error and watch.is_quiet(stats):
            self._update(entry, listing)
        if self._is_current(entry, listing):
            self._forget_stale_errors(entry)
            for version in entry.awaited:
                with self._failing(version):
                    now = version.snapshot()
                    if not version.model and watch.is_quiet(now.read | now.partial):
                        self._start_if_due(entry, version, now)
            self._end_futile_waits(entry)

    def _mark_staying(self) -> None:
        staying = {*self.required, self._store.default_among(self.entries)}
        numbers: dict[str, set[str]] = {}
        for text in self.required:
            name, _, number = text.rpartition("@")
            if text not in self.entries:
                numbers.setdefault(name, set()).add(number)
        with self._loader.lock:
            for name, entry in self.entries.items():
                entry.stays = name in staying or not self._settings.on_demand
                entry.required = frozenset(numbers.get(name, ()))
            self.active |= {entry for entry in self.entries.values() if entry.is_active}

    def _follow_folders(self, active: list[ModelEntry], is_first: bool) -> list[ModelEntry]:
        """Return the entries that were looked at."""
        self._scan()
        names = set(self.entries)
        chosen = {entry.name: entry for entry in (*active, *self._idle_in_turn())}
        chosen |= self._unsettled
        for name in sorted(names ^ self._folders.keys()) if self._settings.watch else ():
            new = ModelEntry(name, self._folders.get(name, Path()), not self._settings.on_demand)
            chosen.setdefault(name, self.entries.get(name, new))
        self._unsettled = {}
        for entry in chosen.values():
            self._follow_folder(entry, is_first and entry in self.active)
        if names != self.entries.keys():
            self._mark_staying()
        return [entry for entry in chosen.values() if entry.name in self.entries]

    def _scan(self) -> None:
        """List the store. One with many idle models is listed only if there is a sign of change."""
        stats = watch.folder_stats(self._store.root)
        is_large = len(self.entries) - len(self.active) > _IDLE_EACH_POLL
        if is_large and stats == self._scanned_stats and self._polls % _RESCAN_POLLS:
            return
        self._folders = self._store.scan()
        self._scanned_stats = stats if watch.is_quiet(stats) else None

    def _idle_in_turn(self) -> Iterator[ModelEntry]:
        """Failed models take turns apart from the rest, so that a repair shows soon."""
        idle = [entry for entry in self.entries.values() if entry not in self.active]
        for group in (idle, [entry for entry in idle if entry.error]):
            yield from heapq.nsmallest(_IDLE_EACH_POLL, group, key=lambda entry: entry.polled_at)

    def _follow_folder(self, entry: ModelEntry, is_first: bool) -> None:
        before = entry.listed
        is_gone = self._settings.watch and entry.name not in self._folders
        entry.folder = self._folders.get(entry.name, entry.folder)
        listing = None if is_gone else list_folder(entry.name, entry.folder)
        # A change counts only once two polls agree on it, since a copy may be under way.
        still = is_first or (entry.polled_at and before == listing)
        entry.listed = listing
        entry.polled_at = monotonic()
        if listing and listing.error and not still:
            self._scanned_stats = None  # It may be a link whose target has gone.
        if not (still or (listing and self._is_as_at_start(entry, listing))):
            self._unsettled[entry.name] = entry
        elif listing and self._follows(entry):
            self._update(entry, listing)
        elif not listing and entry.name in self.entries:
            self._remove(entry)

    def _is_as_at_start(self, entry: ModelEntry, listing: FolderListing) -> bool:
        """Whether this is the first look at a folder that has not changed since the server began."""
        if entry.layout or listing.error or entry.name not in self._first_names:
            return False
        stats = listing.configs | watch.folder_stats(listing.folder)
        return not watch.changed_since(stats, self._began)

    def _follows(self, entry: ModelEntry) -> bool:
        return self._settings.watch or not entry.model

    def _is_current(self, entry: ModelEntry, listing: FolderListing | None) -> bool:
        return bool(entry.layout and (entry.layout.listing == listing or not self._follows(entry)))

    def _update(self, entry: ModelEntry, listing: FolderListing) -> None:
        with self._updating:
            old = entry.layout
            if entry.is_removed or (old and old.listing == listing and not old.error):
                return
            layout = read_layout(entry.name, listing)
            may_be_for_next = old.values != layout.values if old else not entry.stays
            if listing.arriving and may_be_for_next:
                return
            if layout == old or list_folder(entry.name, listing.folder) != listing:
                return
            if layout.error and layout.error != entry.folder_error:
                log.error("model %s failed to load: %s", entry.name, layout.error)
            with self._loader.lock:
                loaded = _loaded(entry)
                entry.follow(layout)
                if not old and not entry.stays and entry.name in self._first_names:
                    self._note_unseen_edit(entry, listing)
                entry.grant(entry.waiting)
                if entry.name not in self.entries:
                    self.entries = self.entries | {entry.name: entry}
        if _loaded(entry) < loaded:
            free_memory()

    def _note_unseen_edit(self, entry: ModelEntry, listing: FolderListing) -> None:
        """Configs that changed before their first reading may have been a rollout's."""
        changed = watch.changed_since(listing.configs, self._began)
        edited = frozenset(path for path in changed if not self._has_first_settings(path))
        for version in entry.versions.values() if edited else ():
            graphs = version.snapshot().read
            if version is not entry.wanted and not watch.changed_since(graphs, self._began):
                version.lost = LostConfigs(edited, None)

    def _has_first_settings(self, path: Path) -> bool:
        with suppress(KeyError, OSError):
            return self._first_settings[path] == watch.settings_hash(path)
        return False

    def _remove(self, entry: ModelEntry) -> None:
        with self._updating, self._loader.lock:
            loaded = _loaded(entry)
            self.entries = {name: e for name, e in self.entries.items() if e is not entry}
            self._first_names -= {entry.name}
            entry.serving = None
            entry.follow(Layout(FolderListing(entry.folder)))
            entry.is_removed = True
        self._end_futile_waits(entry)
        log.info("model %s is removed", entry.name)
        if loaded:
            free_memory()

    def _forget_stale_errors(self, entry: ModelEntry) -> None:
        """A failed version whose files have changed is idle again, until a request tries it."""
        for version in entry.versions.values():
            is_followed = version.model or entry.keeps(version) or entry.is_next(version)
            if not version.error or version.load or is_followed:
                continue
            with self._failing(version):
                files = entry.files_of(version, version.snapshot().read)
                with self._loader.lock:
                    if files != version.tried:
                        version.error = None

    def _follow_version(self, entry: ModelEntry, version: Version, is_first: bool) -> None:
        if not entry.needs(version):
            version.seen = None
            return
        if version.model and not self._settings.watch:
            return
        before = version.seen
        now = version.snapshot()
        version.seen = now
        if version.load:
            if self._settings.watch and before and not before.read <= now.read:
                version.cancel_load("its folder has changed")
        elif before == now or (is_first and entry.keeps(version)):
            thread = self._start_if_due(entry, version, now)
            if thread:
                thread.join(_HEAD_START)

    def _start_if_due(
        self, entry: ModelEntry, version: Version, now: watch.Snapshot
    ) -> threading.Thread | None:
        with self._loader.lock:
            due = entry.files_of(version, now.read) != version.tried or version.retry_is_due
            return self._loader.start(entry, version) if due and not now.arriving else None

    def _end_futile_waits(self, entry: ModelEntry) -> None:
        """Let the requests go that no load will serve. They then find the cause."""
        with self._loader.lock:
            for lease in entry.waiting:
                version = entry.version_for(lease.number)
                if not (lease.loads and version and entry.may_serve(version)):
                    lease.settled.set_result(None)

    @contextmanager
    def _failing(self, version: Version) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._loader.fail(version, frozenset(), error)


@contextmanager
def logging_errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s: %r", message, error)


def _loaded(entry: ModelEntry) -> int:
    return len([version for version in entry.every_version if version.model])
