"""How each family's chat template writes an assistant's calls, each a name and its arguments."""

# ruff: noqa: RUF001

import json
from functools import partial

as_json = partial(json.dumps, ensure_ascii=False)
compact = partial(as_json, separators=(",", ":"))


def plain(value):
    return value if isinstance(value, str) else as_json(value)


def each(template, arguments, value=plain):
    return "".join(template.format(key, value(item)) for key, item in arguments.items())


def hermes(calls):
    objects = (as_json({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects)


def qwen3_coder(calls):
    def value(item):
        return as_json(item) if isinstance(item, dict | list) else str(item)

    def call(name, arguments):
        inner = each("<parameter={}>\n{}\n</parameter>\n", arguments, value)
        return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"

    return "\n".join(call(*one) for one in calls)


def dsml(section, mark, calls):
    def argument(key, item):
        head = f'{mark}parameter name="{key}" string="{as_json(isinstance(item, str))}"'
        return f"<{head}>{plain(item)}</{mark}parameter>"

    def call(name, arguments):
        inner = "\n".join(argument(*pair) for pair in arguments.items())
        return f'<{mark}invoke name="{name}">\n{inner}\n</{mark}invoke>\n'

    return f"\n\n<{mark}{section}>\n{''.join(call(*one) for one in calls)}</{mark}{section}>"


def glm(gap, calls):
    argument = f"<arg_key>{{}}</arg_key>{gap}<arg_value>{{}}</arg_value>{gap}"
    return "".join(
        f"{gap}<tool_call>{name}{gap}{each(argument, a)}</tool_call>" for name, a in calls
    )


def kimi_k2(calls):
    inner = "".join(
        f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
        f"{as_json(arguments)}<|tool_call_end|>"
        for number, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{inner}<|tool_calls_section_end|>"


def kimi_k3(calls):
    kinds = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}

    def element(name, attributes, inner):
        return f"<|open|>{name}{attributes}<|sep|>{inner}<|close|>{name}<|sep|>"

    def call(number, name, arguments):
        inner = "".join(
            element("argument", f' key="{key}" type="{kinds.get(type(v), "number")}"', plain(v))
            for key, v in arguments.items()
        )
        return element("call", f' tool="{name}" index="{number}"', inner)

    inner = "".join(call(number, *one) for number, one in enumerate(calls, 1))
    return element("response", "", "") + element("tools", "", inner) + "<|close|>message<|sep|>"


def inkling(calls):
    return "".join(
        f"<|message_model|>{name}<|content_invoke_tool_json|>"
        f"{compact({'name': name, 'args': arguments})}<|end_message|>"
        for name, arguments in calls
    )


def deepseek_v3(call, gap, calls):
    inner = gap.join(
        f"<｜tool▁call▁begin｜>{call.format(name, as_json(arguments))}<｜tool▁call▁end｜>"
        for name, arguments in calls
    )
    return f"<｜tool▁calls▁begin｜>{inner}<｜tool▁calls▁end｜>"


def minimax_m2(calls):
    argument = '<parameter name="{}">{}</parameter>\n'
    inner = "".join(f'<invoke name="{name}">\n{each(argument, a)}</invoke>\n' for name, a in calls)
    return f"<minimax:tool_call>\n{inner}</minimax:tool_call>"


def minimax_m3(calls):
    mark = "]<]minimax[>["

    def value(item):
        if not isinstance(item, dict | list):
            return plain(item)
        pairs = item.items() if isinstance(item, dict) else [("item", one) for one in item]
        return "".join(f"{mark}<{key}>{value(inner)}{mark}</{key}>" for key, inner in pairs)

    inner = "".join(f'{mark}<invoke name="{name}">{value(a)}{mark}</invoke>\n' for name, a in calls)
    return f"{mark}<tool_call>\n{inner}{mark}</tool_call>"


def gemma4(calls):
    def value(item):
        if isinstance(item, dict):
            return "{" + ",".join(f"{key}:{value(inner)}" for key, inner in item.items()) + "}"
        if isinstance(item, list):
            return f"[{','.join(map(value, item))}]"
        return f'<|"|>{item}<|"|>' if isinstance(item, str) else as_json(item)

    return "".join(f"<|tool_call>call:{name}{value(a)}<tool_call|>" for name, a in calls)


def listed(begin, end, calls):
    return begin + as_json([{"name": name, "arguments": a} for name, a in calls]) + end


def llama3_json(calls):
    ((name, arguments),) = calls
    return "<|python_tag|>" + as_json({"name": name, "parameters": arguments})


def pythonic(calls):
    inner = (f"{name}({each('{}={}, ', arguments, repr)[:-2]})" for name, arguments in calls)
    return f"[{', '.join(inner)}]"


# The frontend has a tag for each of these.
TAGGED = {
    "hermes": hermes,
    "qwen25": hermes,
    "qwen3_coder": qwen3_coder,
    "nemotron_nano": qwen3_coder,
    "deepseek_v3_2": partial(dsml, "function_calls", "｜DSML｜"),
    "deepseek_v4": partial(dsml, "tool_calls", "｜DSML｜"),
    "glm47": partial(glm, ""),
    "kimi_k2": kimi_k2,
    "kimi_k3": kimi_k3,
    "inkling": inkling,
}
UNTAGGED = {
    "deepseek_v3": partial(deepseek_v3, "function<｜tool▁sep｜>{}\n```json\n{}\n```", "\n"),
    "deepseek_v3_1": partial(deepseek_v3, "{}<｜tool▁sep｜>{}", ""),
    "gemma4": gemma4,
    "jamba": partial(listed, "<tool_calls>", "</tool_calls>"),
    "llama3_json": llama3_json,
    "minimax_m2": minimax_m2,
    "minimax_m3": minimax_m3,
    "mistral": partial(listed, "[TOOL_CALLS]", ""),
    "nemotron_deci": partial(listed, "<TOOLCALL>", "</TOOLCALL>"),
    "phi4": partial(listed, "functools", ""),
    "pythonic": pythonic,
}
