"""A checkpoint's quantisation settings, each of which is applied, known to be harmless, or refused."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import regex

Rule = TypeVar("Rule")

_MATCH_LIMIT_S = 1.0


class Settings(dict[str, Any]):
    """One JSON object, with keys in lower case and without its nulls."""

    def __init__(self, given: Any, path: Path, owner: str = "") -> None:
        """`owner` is what messages call an object inside the settings."""
        self.path, self.owner = path, owner
        if not isinstance(given, Mapping):
            raise ValueError(f"{path}: {owner or 'quantization_config'} is {given!r}; wanted a JSON object")
        super().__init__({str(key).lower(): value for key, value in given.items() if value is not None})

    def inner(self, given: Any, name: str) -> "Settings":
        return Settings(given, self.path, self._named(name))

    def refusal(self, key: str, wanted: str) -> ValueError:
        value = repr(self[key])[:200] if key in self else "missing"
        return ValueError(f"{self.path}: {self._named(key)} is {value}; wanted {wanted}")

    def choice(self, key: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.refusal(key, " or ".join(map(repr, allowed)))
        return allowed[allowed.index(value)]

    def group_size(self, key: str = "group_size") -> int:
        size = self.get(key)
        if type(size) is not int or (size < 1 and size != -1):
            raise self.refusal(key, "a positive whole number, or -1")
        return size

    def names(self, key: str) -> list[str]:
        names = self.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise self.refusal(key, "a list of names")
        return names

    def allow_only(self, known: Collection[str]) -> None:
        for key, value in self.items():
            if key not in known and value and value != "none":
                raise self.refusal(key, "it off, since it may change the numbers and is not implemented")

    def _named(self, key: str) -> str:
        return f"{key} of {self.owner}" if self.owner else key


class Rules(Generic[Rule]):
    """What applies to a layer, by its exact name or by a regular expression."""

    def __init__(self, settings: Settings, key: str) -> None:
        self._settings, self._key = settings, key
        self._exact: dict[str, Rule] = {}
        self._patterns: list[tuple[Any, Rule]] = []

    def add_name(self, name: str, rule: Rule) -> None:
        self._exact.setdefault(name, rule)

    def add_pattern(self, pattern: str, rule: Rule) -> None:
        """It has to match from the start of a name."""
        try:
            self._patterns.append((regex.compile(pattern), rule))
        except (regex.error, RecursionError) as error:
            raise self._refusal(pattern, str(error)) from error

    def matching(self, *names: str) -> Iterator[Rule]:
        """Exact names come first, and then patterns in their order."""
        yield from (self._exact[name] for name in names if name in self._exact)
        for pattern, rule in self._patterns:
            try:
                if any(pattern.match(name, timeout=_MATCH_LIMIT_S) for name in dict.fromkeys(names)):
                    yield rule
            except TimeoutError as error:
                raise self._refusal(pattern.pattern, f"it takes over {_MATCH_LIMIT_S:g} s") from error

    def _refusal(self, pattern: str, reason: str) -> ValueError:
        return ValueError(f"{self._settings.path}: {self._key} has the pattern {pattern[:200]!r}: {reason}")
