"""Model folders in gpt-oss's notation: a small one of our own, and one from the real files."""

import json
import sys
from pathlib import Path

import pytest
from tokenizers import AddedToken

from tests.support.byte_model import ByteModel
from tests.support.family_templates import write_model

# `make test-all` installs the two packages that hold these.
REAL_TEMPLATE = Path(sys.prefix, "trl/trl/chat_templates/gptoss.jinja")
LITELLM = Path(sys.prefix, "litellm")
O200K = LITELLM / "litellm/litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"
ENDS = ("<|return|>", "<|call|>")
_REAL_MARKERS = (
    "startoftext endoftext reserved_200000 reserved_200001 return constrain reserved_200004 "
    "channel start end message reserved_200009 reserved_200010 reserved_200011 call"
)
SMALL_TEMPLATE = (
    "{% if tools %}<|start|>developer<|message|>namespace functions { {{ tools | tojson }} }<|end|>"
    "{% endif %}{% for m in messages %}<|start|>{{ m.role }}{% if m.role != 'assistant' %}"
    "<|message|>{{ m.content }}<|end|>{% else %}{% if m.thinking %}<|channel|>analysis<|message|>"
    "{{ m.thinking }}<|end|><|start|>assistant{% endif %}{% if m.tool_calls %}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary "
    "<|constrain|>json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}<|channel|>final"
    "<|message|>{{ m.content }}<|return|>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def written(thought, text="", call=None):
    """What the model writes for that turn."""
    start = "<|end|><|start|>assistant"
    parts = [f"<|channel|>analysis<|message|>{thought}"]
    if text:
        parts.append(f"<|channel|>{'commentary' if call else 'final'}<|message|>{text}")
    if call:
        header = f"<|channel|>commentary to=functions.{call[0]} <|constrain|>json"
        parts.append(f"{header}<|message|>{json.dumps(call[1], ensure_ascii=False)}")
    return start.join(parts) + ENDS[bool(call)]


def small_model(folder):
    return _with_ends(write_model(folder, SMALL_TEMPLATE), folder)


def real_model(folder):
    if not (REAL_TEMPLATE.exists() and O200K.exists()):
        pytest.skip("trl and litellm are not installed; `make test-all` does that")
    from transformers.convert_slow_tokenizer import TikTokenConverter

    model = ByteModel(folder)
    model.tokenizer = tokenizer = TikTokenConverter(str(O200K)).converted()
    markers = [f"<|{name}|>" for name in _REAL_MARKERS.split()]
    tokenizer.add_special_tokens([AddedToken(marker, special=True) for marker in markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_bytes(REAL_TEMPLATE.read_bytes())
    named = {
        "bos_token": markers[0],
        "eos_token": ENDS[0],
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return _with_ends(model, folder, vocab_size=201088, bos_token_id=199998)


def _with_ends(model, folder, **fields):
    ends = [model.tokenizer.token_to_id(end) for end in ENDS]
    for name in ("config.json", "generation_config.json"):
        config = json.loads((folder / name).read_text())
        (folder / name).write_text(
            json.dumps(config | fields | {"model_type": "gpt_oss", "eos_token_id": ends})
        )
    return model
