"""A model folder without weights, whose tokenizer matches the scripted source."""

import json
from pathlib import Path

SPECIAL_WORDS = ("<unk>", "<s>", "</s>", "<eot>")
_FIXED_WORDS = (*SPECIAL_WORDS, "system", "user", "assistant", "tool", "developer", ":")
FIRST_PLAIN_ID = len(_FIXED_WORDS)
EOS_ID = 2
FURTHER_EOS_ID = 3

_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} : "
    "{% if m.content is string %}{{ m.content }} {% elif m.content %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<unk>' }} {% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}assistant :{% endif %}"
)


def word(token: int) -> str:
    return _FIXED_WORDS[token] if token < FIRST_PLAIN_ID else f"w{token}"


def write_toy_model(folder: Path | str, vocab_size: int = 1024) -> Path:
    """Write a tokenizer in which id N, from 10 up, is the word `wN`. Returns the folder."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    ids = {"bos_token_id": 1, "eos_token_id": [EOS_ID, FURTHER_EOS_ID]}
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": content, "special": True, **flags}
                for token, content in enumerate(SPECIAL_WORDS)
            ],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {
                "type": "WordLevel",
                "unk_token": "<unk>",
                "vocab": {word(token): token for token in range(vocab_size)},
            },
        },
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "unk_token": "<unk>",
            "chat_template": _CHAT_TEMPLATE,
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "max_position_embeddings": 131072,
            "vocab_size": vocab_size,
            **ids,
        },
        "generation_config.json": ids,
    }
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path / name).write_text(json.dumps(content))
    return path
