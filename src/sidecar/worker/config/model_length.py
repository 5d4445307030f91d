"""A model's own context length, which an engine's config needs before the engine can start."""

import json
from pathlib import Path

from sidecar.common import ConfigError, printable

# Few engines have room for more, and a request may reserve all of it.
LONGEST_DEFAULT = 131_072
_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_REMEDY = "pass --context-length"


def length_in(model_config: object) -> int | None:
    """Of a parsed config.json, up to LONGEST_DEFAULT."""
    if not isinstance(model_config, dict):
        return None
    lengths = (model_config.get(key) for key in _KEYS)
    own = next((length for length in lengths if type(length) is int and length > 0), None)
    inner = length_in(model_config.get("text_config") or model_config.get("llm_config"))
    return inner or (own and min(own, LONGEST_DEFAULT))


def fetch_length(model: str, revision: str | None) -> int:
    try:
        path = Path(model, "config.json") if Path(model).is_dir() else _download(model, revision)
        length = length_in(json.loads(path.read_bytes()))
    except Exception as error:
        if not (is_hub_error(error) or isinstance(error, ValueError)):
            raise
        cause = f"the context length of {model} cannot be read ({printable(error, 300)})"
        raise ConfigError(f"{cause}; check the model's name and HF_TOKEN, or {_REMEDY}") from None
    if not length:
        raise ConfigError(f"config.json of {model} gives no context length; {_REMEDY}")
    return length


def is_hub_error(error: Exception) -> bool:
    """Hugging Face's client passes on the errors of its HTTP library, which differs by version."""
    libraries = ("huggingface_hub", "httpx", "httpcore")
    return isinstance(error, OSError) or type(error).__module__.startswith(libraries)


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, "config.json", revision=revision))
