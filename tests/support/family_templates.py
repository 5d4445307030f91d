"""A chat template in each family's notation for calls and for thinking, written for these tests."""

# ruff: noqa: RUF001

import json
import re
from dataclasses import dataclass

from tokenizers import AddedToken

from tests.support import tool_families
from tests.support.byte_model import ByteModel

_NAME = "{{ c.function.name }}"
_JSON = "{{ c.function.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _JSON + "}"
_PYTHON = "{{ v if v is boolean else v | tojson }}"
# Jinja's own text for a line break, since it drops the one after a tag.
_BREAK = "{{ '\\n' }}"


def _calls(one, between="", before="", after=""):
    loop = "{% for c in m.tool_calls %}" + one
    return before + loop + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after


def _each(one, between=""):
    loop = "{% for k, v in c.function.arguments.items() %}" + one
    return loop + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"


def _listed(before, after=""):
    return _calls(_OBJECT, ", ", before + "[", "]" + after)


def _dsml(section):
    head = '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
    arguments = _each(head + _VALUE + "</｜DSML｜parameter>", "\n")
    one = f'<｜DSML｜invoke name="{_NAME}">\n{arguments}\n</｜DSML｜invoke>\n'
    return _calls(one, "", f"\n\n<｜DSML｜{section}>\n", f"</｜DSML｜{section}>")


def _deepseek(one, between):
    one = f"<｜tool▁call▁begin｜>{one}<｜tool▁call▁end｜>"
    return _calls(one, between, "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")


def _element(name, inner, attributes=""):
    return f"<|open|>{name}{attributes}<|sep|>{inner}<|close|>{name}<|sep|>"


_KIND = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number "
    "else 'object' if v is mapping else 'array' }}"
)
_ONLY_ONE = "{{ raise_exception('one call at a time') }}"
_M3 = "]<]minimax[>["
_MACROS = (
    "{% macro gemma(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v.items() %}{{ k }}:{{ gemma(w) }}{{ '' if loop.last else ',' }}{% endfor %}"
    "{{ '}' }}{% elif v is iterable %}[{% for w in v %}{{ gemma(w) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% macro nested(v) %}{% if v is string %}{{ v }}{% elif v is mapping %}"
    "{% for k, w in v.items() %}M3<{{ k }}>{{ nested(w) }}M3</{{ k }}>{% endfor %}"
    "{% elif v is iterable %}{% for w in v %}M3<item>{{ nested(w) }}M3</item>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
).replace("M3", _M3)
CALLS = {
    "hermes": _calls(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n"),
    "qwen3_coder": _calls(
        f"<tool_call>\n<function={_NAME}>\n"
        + _each("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\n",
    ),
    "deepseek_v3": _deepseek(f"function<｜tool▁sep｜>{_NAME}\n```json\n{_JSON}\n```", "\n"),
    "deepseek_v3_1": _deepseek(f"{_NAME}<｜tool▁sep｜>{_JSON}", ""),
    "deepseek_v3_2": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "glm47": _calls(
        f"<tool_call>{_NAME}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
        + "</tool_call>"
    ),
    "kimi_k2": _calls(
        f"<|tool_call_begin|>functions.{_NAME}:{{{{ loop.index0 }}}}"
        f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        "",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    "kimi_k3": _element("response", "")
    + _element(
        "tools",
        _calls(
            _element(
                "call",
                _each(_element("argument", _VALUE, f' key="{{{{ k }}}}" type="{_KIND}"')),
                f' tool="{_NAME}" index="{{{{ loop.index }}}}"',
            )
        ),
    )
    + "<|close|>message<|sep|>",
    "inkling": _calls(
        f"<|message_model|>{_NAME}<|content_invoke_tool_json|>"
        f'{{"name":"{_NAME}","args":{_JSON}}}<|end_message|>'
    ),
    "gemma4": _calls("<|tool_call>call:" + _NAME + "{{ gemma(c.function.arguments) }}<tool_call|>"),
    "jamba": _listed("<tool_calls>", "</tool_calls>"),
    "llama3_json": _calls(
        "<|python_tag|>" + _OBJECT.replace('"arguments"', '"parameters"'), _ONLY_ONE
    ),
    "minimax_m2": _calls(
        f'<invoke name="{_NAME}">\n'
        + _each('<parameter name="{{ k }}">' + _VALUE + "</parameter>\n")
        + "</invoke>\n",
        "",
        "<minimax:tool_call>\n",
        "</minimax:tool_call>",
    ),
    "minimax_m3": _calls(
        f'{_M3}<invoke name="{_NAME}">{{{{ nested(c.function.arguments) }}}}{_M3}</invoke>\n',
        "",
        f"{_M3}<tool_call>\n",
        f"{_M3}</tool_call>",
    ),
    "mistral": _listed("[TOOL_CALLS]"),
    "nemotron_deci": _listed("<TOOLCALL>", "</TOOLCALL>"),
    "phi4": _listed("functools"),
    "pythonic": _calls(f"{_NAME}({_each('{{ k }}=' + _PYTHON, ', ')})", ", ", "[", "]"),
}
# No parser reads this.
UNKNOWN_CALLS = _calls(f"!run {_NAME} with {_each('{{ k }} as {{ v }}', ' and ')};")
# It knows neither tools nor thinking.
PLAIN_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant" + _BREAK
)
WRITERS = tool_families.TAGGED | tool_families.UNTAGGED


@dataclass(frozen=True)
class Thinking:
    start: str = "<think>"
    end: str = "</think>"
    # The prompt opens the block.
    opens: bool = False
    # A past turn keeps its thought.
    keeps: bool = True
    # What the prompt ends with when thinking is off, if it can be.
    off: str | None = None

    def of_the_model(self, thought):
        return f"{'' if self.opens else self.start}{thought}{self.end}"


THINKING = {
    "qwen3": Thinking("<think>\n", "\n</think>\n\n", off="<think>\n\n</think>\n\n"),
    "deepseek_r1": Thinking("<think>\n", opens=True, keeps=False),
    "deepseek_v3_1": Thinking(opens=True, off="</think>"),
    "minimax_m3": Thinking("<mm:think>", "</mm:think>", opens=True),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "kimi": Thinking("◁think▷", "◁/think▷"),
    "gemma4": Thinking("<|channel>thought\n", "<channel|>"),
    "granite": Thinking("Here is my thought process:", "Here is my response:"),
}


def template_of(calls="", thinking=None):
    thought = generation = ""
    if thinking:
        kept = "{% if m.reasoning_content %}" + thinking.start + "{{ m.reasoning_content }}"
        dropped = "{% set _ = (m.content or '').split('" + thinking.end + "') %}"
        thought = kept + thinking.end + "{% endif %}" if thinking.keeps else dropped
        generation = thinking.start if thinking.opens else ""
        if thinking.off:
            is_off = "{% if enable_thinking is defined and not enable_thinking %}"
            generation = is_off + thinking.off + "{% else %}" + generation + "{% endif %}"
    text = (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}<s>{{ m.role }}\n" + thought + "{{ m.content or '' }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n" + generation + "{% endif %}"
    )
    uses_macros = "gemma(" in calls or "nested(" in calls
    return _MACROS * uses_macros + text.replace("\n", _BREAK)


def write_model(folder, template):
    """As in real models, each marker is a token, and those with bars are special ones."""
    markers = set(
        re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<｜\w[^>]*｜>|</?(?:think|tool_call)>", template)
    )
    model = ByteModel(folder, sorted(markers))
    special = [AddedToken(marker, special=True) for marker in sorted(markers) if "|" in marker]
    model.tokenizer.add_special_tokens(special)
    model.tokenizer.save(str(folder / "tokenizer.json"))
    set_template(folder, template)
    return model


def set_template(folder, template):
    config = folder / "tokenizer_config.json"
    fields = {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
