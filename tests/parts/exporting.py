"""`segserve export`, without a process of its own."""

from segserve.models.store import Store
from segserve.settings import Settings
from segserve.tools.install import export as command


def export(source, target, **changes):
    settings = Settings.read()
    command.export(
        Store.of(settings).find(str(source)), target, command.Changes(**changes), settings
    )
