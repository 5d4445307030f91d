"""How one setting is declared: its reader, default, variable and help."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sidecar.config import values


@dataclass(frozen=True)
class Setting:
    read: Callable[[str], Any]
    default: str | None
    variable: str | None
    about: str
    required: bool = False
    has_flag: bool = True
    is_switch: bool = False


def setting(
    read: Callable[[str], Any], default: str | None, variable: str | None, about: str, **kind: bool
) -> Any:
    return field(metadata={"setting": Setting(read, default, variable, about, **kind)})


def switch(variable: str, about: str, read: Callable[[str], bool] = values.boolean) -> Any:
    return setting(read, "false", variable, about, is_switch=True)


def flag_only(read: Callable[[str], Any], about: str) -> Any:
    return setting(read, None, None, about)


def variable_only(
    read: Callable[[str], Any], default: str | None, variable: str, about: str
) -> Any:
    return setting(read, default, variable, about, has_flag=False)
