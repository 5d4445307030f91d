"""Templates as editors and transformers save them: the same prompt, or a message at start."""

import codecs

import pytest

from sidecar.common import SidecarError
from sidecar.worker.config import parse_config
from sidecar.worker.model import chats, prepare_model
from tests.support.command_lines import flags
from tests.support.family_templates import set_template, write_model
from tests.support.real_model import reference_prompt
from tests.support.stack import VERIFIED
from tests.support.tiers import exhaustive_but

CLEAN = (
    "{% for m in messages %}\n<s>{{ m.role }} é\n{{ m.content }}</s>\n{% endfor %}\n"
    "{% if add_generation_prompt %}\n<s>assistant\n{% endif %}\n"
)
FOR_TOOLS = "\n  {% for tool in tools %}{{ tool.function.name }}\n{% endfor %}" + CLEAN + "go  "
BODIES = [{"messages": [chats.USER]}, {"messages": [chats.USER], "tools": chats.TOOLS}]
CRLF = CLEAN.replace("\n", "\r\n")


def custom(content):
    def save(folder):
        (path := folder.parent / "custom.jinja").write_bytes(content)
        return {"custom_jinja_template": path}

    return save


def own_files(default, tool_use=None):
    def save(folder):
        set_template(folder, None)
        (folder / "chat_template.jinja").write_bytes(default)
        if tool_use:
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates/tool_use.jinja").write_bytes(tool_use)

    return save


def in_config(template):
    return lambda folder: set_template(folder, template)


def named(**templates):
    return in_config([{"name": name, "template": text} for name, text in templates.items()])


SAME = {
    "byte-order mark": custom(codecs.BOM_UTF8 + CLEAN.encode()),
    "crlf": custom(CRLF.encode()),
    "own file from windows": own_files(codecs.BOM_UTF8 + CRLF.encode()),
    "crlf in the config": in_config(CRLF),
}
FOR_TOOLS_TOO = {
    "named": named(rag="unused", default=CLEAN, tool_use=FOR_TOOLS),
    "additional file": own_files(CLEAN.encode(), FOR_TOOLS.encode()),
}
REFUSED = {
    "utf-16": (custom(CLEAN.encode("utf-16")), "save it as UTF-8"),
    "utf-16 without a mark": (custom("{{ messages }}".encode("utf-16-le")), "save it as UTF-8"),
    "latin-1": (own_files(CLEAN.encode("latin-1")), "save it as UTF-8"),
    "empty": (custom(b""), "is empty"),
    "only a mark": (custom(codecs.BOM_UTF8 + b"\r\n"), "is empty"),
    "no default": (named(rag=CLEAN), "named default, only rag"),
}


@pytest.fixture
def folder(stack):
    stack.model = write_model(stack.folder / "model", CLEAN).path
    stack.variables["HF_ASSETS_CACHE"] = str(stack.folder / "assets")
    return stack.folder / "model"


@pytest.mark.parametrize(
    "form",
    exhaustive_but(SAME | FOR_TOOLS_TOO, "own file from windows", "named"),
)
def test_the_prompt_is_that_of_transformers(stack, folder, form):
    of_clean = [reference_prompt(folder, body) for body in BODIES]
    worker = stack.worker(sidecar=(SAME | FOR_TOOLS_TOO)[form](folder))
    expected = of_clean if form in SAME else [reference_prompt(folder, body) for body in BODIES]
    assert (expected[1] == of_clean[1]) == (form in SAME)
    frontend = stack.frontend().wait_ready()
    for body, ids in zip(BODIES, expected, strict=True):
        frontend.post("chat/completions", max_tokens=1, **body).raise_for_status()
        assert worker.engine.last_request["token_ids"]["ids"] == ids


def test_a_worker_with_a_clean_file_and_one_with_an_editors_serve_together(stack, folder):
    (clean := stack.folder / "clean.jinja").write_text(CLEAN)
    first = stack.worker(sidecar={"custom_jinja_template": clean})
    second = stack.worker(sidecar=custom(codecs.BOM_UTF8 + CRLF.encode())(folder))
    stack.frontend().wait_for_workers([first.engine, second.engine])


@pytest.mark.parametrize("form", REFUSED)
async def test_any_other_gets_a_message_at_start(folder, form):
    save, message = REFUSED[form]
    given = flags(grpc_endpoint="127.0.0.1:1", model_path=folder, **(save(folder) or {}))
    with pytest.raises(SidecarError, match=message):
        await prepare_model(parse_config(given, {}))


def test_a_template_that_the_frontend_cannot_render_draws_a_warning(stack, folder):
    set_template(folder, "{{ 'a-b'.partition('-')[0] }}" + CLEAN)
    (warning,) = stack.worker(variables=VERIFIED).wait_for_state("serving")["warnings"]
    assert "every chat gets a 400" in warning
