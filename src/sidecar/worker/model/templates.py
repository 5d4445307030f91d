"""A model's chat template, read as transformers reads it, and put so that the frontend agrees.

The frontend takes a file's bytes as they are, and knows nothing of a second template for tools.
"""

import hashlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sidecar.common import printable
from sidecar.worker.model.sources import (
    JSON_REMEDY,
    TOOL_TEMPLATE_FILE,
    ModelUnusable,
    assets_folder,
)

_FEATURES = {"tools": r"\btools\b", "thinking": "(?i)think|reasoning"}


class _Named(msgspec.Struct):
    name: str = ""
    template: str = ""


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_Named] | None = None


@dataclass(frozen=True)
class ChatTemplate:
    default: str
    # For a request with tools, if the model has one of its own for those.
    tool_use: str | None = None
    # Whether the frontend makes the same of the files.
    is_read_alike: bool = True

    @property
    def features(self) -> list[str]:
        return [name for name, words in _FEATURES.items() if re.search(words, self.as_one)]

    @property
    def as_one(self) -> str:
        if self.tool_use is None:
            return self.default
        # Jinja drops a template's last line break, and the first one after a tag.
        with_tools, without = (text.removesuffix("\n") for text in (self.tool_use, self.default))
        return f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{without}{{%+ endif %}}"


def read_template(folder: Path, custom: str | None) -> ChatTemplate | None:
    if custom:
        return _from_file(Path(custom))
    if (path := folder / "chat_template.jinja").exists():
        template = _from_file(path)
        if (path := folder / TOOL_TEMPLATE_FILE).exists():
            return ChatTemplate(template.default, _from_file(path).default, is_read_alike=False)
        return template
    # Multimodal models have the first of these.
    paths = filter(Path.exists, (folder / "chat_template.json", folder / "tokenizer_config.json"))
    return next(map(_from_config, paths), None)


def _from_file(path: Path) -> ChatTemplate:
    try:
        content = path.read_bytes()
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        text = "\0"
    except OSError as error:
        raise ModelUnusable(f"cannot read {path} ({error.strerror})", "check that file") from None
    # UTF-16 without a byte-order mark is valid UTF-8, and full of these.
    if "\0" in text:
        raise ModelUnusable(
            f"the chat template {path} is not in UTF-8, but in UTF-16 or an older encoding",
            "save it as UTF-8",
        )
    if not text.strip():
        raise ModelUnusable(f"the chat template {path} is empty", "fetch or write it again")
    return ChatTemplate(text, is_read_alike=text.encode() == content)


def _from_config(path: Path) -> ChatTemplate | None:
    try:
        given = msgspec.json.decode(path.read_bytes(), type=_TokenizerConfig).chat_template
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = printable(error, 300)
        raise ModelUnusable(f"cannot read {path} ({cause})", JSON_REMEDY) from None
    if isinstance(given, str) and not given.strip():
        raise ModelUnusable(f"chat_template in {path} is empty", "pass --custom-jinja-template")
    if isinstance(given, str):
        return ChatTemplate(_with_line_feeds(given), is_read_alike="\r\n" not in given)
    named = {entry.name: _with_line_feeds(entry.template) for entry in given or () if entry.name}
    if not named:  # there is none, or the list has Dynamo's own form
        return None
    if "default" not in named:
        raise ModelUnusable(
            f"none of the chat templates in {path} is named default, only "
            f"{printable(', '.join(named), 100)}",
            "pass one as --custom-jinja-template",
        )
    return ChatTemplate(named["default"], named.get("tool_use"), is_read_alike=False)


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n")


def file_for_frontend(template: ChatTemplate | None, custom: str | None) -> str | None:
    """The file that a card must name in place of the model's own, if any."""
    if template is None or template.is_read_alike:
        return custom
    content = template.as_one.encode()
    # Named by its content, so that peers agree on it.
    path = assets_folder() / f"{hashlib.sha256(content).hexdigest()[:16]}.jinja"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                (draft := Path(scratch, "draft")).write_bytes(content)
                os.replace(draft, path)
    except OSError as error:
        raise ModelUnusable(
            "the frontend needs an amended copy of the chat template, which cannot be written to "
            f"{path.parent} ({error.strerror})",
            "set HF_ASSETS_CACHE to a writable folder",
        ) from None
    return str(path)
