"""Loads entry points so that a broken one is reported and stops no other."""

import collections
from collections.abc import Collection
from importlib.metadata import EntryPoint
from typing import Any

import stevedore


class _Loader(stevedore.NamedExtensionManager[Any]):
    """stevedore takes a broken install for an absent one unless it is given a callback."""

    def __init__(self, group: str, names: Collection[str]) -> None:
        self.failures: dict[str, str] = {}
        super().__init__(
            group,
            list(names),
            on_load_failure_callback=self._record,
            on_missing_entrypoints_callback=None,
        )

    def _record(self, _manager: object, entry_point: EntryPoint, error: BaseException) -> None:
        self.failures[entry_point.name] = f"{type(error).__name__}: {error}"


def installed(group: str) -> dict[str, set[str]]:
    """Each name in the group, with what it points to. Nothing is imported."""
    targets = collections.defaultdict(set)
    for entry_point in _Loader(group, ()).list_entry_points():
        targets[entry_point.name].add(entry_point.value)
    return dict(sorted(targets.items()))


def load_group(group: str, names: Collection[str] | None = None) -> tuple[dict[str, Any], dict[str, str]]:
    """What loaded, and the loader's message for what did not."""
    wanted = {name: targets for name, targets in installed(group).items() if names is None or name in names}
    clashes = {
        name: f"two packages claim this name ({' and '.join(sorted(targets))}); uninstall one"
        for name, targets in wanted.items()
        if len(targets) > 1
    }
    loader = _Loader(group, wanted.keys() - clashes.keys())
    return {extension.name: extension.plugin for extension in loader}, clashes | loader.failures
