"""`check-model`: runs all checks of a model's small files against a private frontend."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from sidecar.common import REPLY_SECS, SidecarError
from sidecar.dynamo_io.cards import Card
from sidecar.tools import Finding
from sidecar.tools.check_model.parsers import Fit, ParserSearch
from sidecar.tools.check_model.prompts import REAL, SMALL, PromptChecks
from sidecar.tools.check_model.reference import CannotRender, Reference
from sidecar.tools.check_model.turns import SmallModel, Turn, TurnWriter
from sidecar.worker.model.private_frontend import Json, PrivateFrontend, tell_parent
from sidecar.worker.model.templates import read_template
from sidecar.worker.model.tokenizer import read_vocabulary

# Each setting's row, and what its parser reads.
_KINDS = {
    "reasoning_parser": ("reasoning parser", "thinking"),
    "tool_call_parser": ("tool-call parser", "calls"),
}
_NONE_BETTER = {
    "reasoning_parser": "no parser does better; have clients turn thinking on, or try "
    "--dyn-default-thinking-mode enabled",
    "tool_call_parser": "no parser does better; keep your tools and clients clear of those",
}


def _parser_row(
    kind: str, turns: Sequence[Turn], fits: list[Fit], named: str | None, *, is_offered: bool
) -> Finding:
    """`is_offered` says that the template knows of what this kind of parser reads."""
    title, what = _KINDS[kind]
    flag = f"--dyn-{kind.replace('_', '-')}"

    def row(result: str, detail: str, remedy: str | None = None) -> Finding:
        return Finding(title, ["model"], detail, remedy, result)

    if not turns:
        detail = f"the template wrote no {what} for us, so no parser could be tried"
        if not named and not is_offered:
            return row("pass", detail)
        return row("warn", detail, f"pass {flag} only if the model's makers name a parser")
    sample = repr(turns[0].text[:150])
    if not fits:
        remedy = "name none, since one that nearly fits loses parts; a later Dynamo may have one"
        return row("fail", f"no parser reads the model's {what}, which is written {sample}", remedy)
    best = fits[0]
    fit = next((fit for fit in fits if fit.parser == (named or best.parser)), None)
    if fit is None:
        detail = f"{named} does not read the model's {what}, which is written {sample}"
        return row("fail", detail, f"pass {flag} {best.parser}")
    if len(fit.failures) > len(best.failures):
        detail = f"{named} misreads {', '.join(fit.failures)}"
        return row("fail", detail, f"pass {flag} {best.parser}")
    if fit.failures:
        detail = f"{fit.parser} fits best, but misreads {', '.join(fit.failures)}"
        return row("warn", detail, _NONE_BETTER[kind])
    equals = ", ".join(other.parser for other in fits if other is not fit and not other.failures)
    return row("pass", f"{fit.parser} fits" + (f", as do: {equals}" if equals else ""))


def _chosen(fits: list[Fit], named: str | None) -> str | None:
    """The user's own, if it is as good as any."""
    best = [fit.parser for fit in fits if len(fit.failures) == len(fits[0].failures)]
    return named if named in best else next(iter(best), None)


async def check_in_child(job: Json) -> None:
    if not job.get("loads", True):
        raise SidecarError("the checks need a folder for temporary files", "set TMPDIR to one")
    folder = Path(job["folder"])
    template = read_template(folder, job["custom_template"])
    reference = Reference(folder, template) if template else None
    model = SmallModel(folder, read_vocabulary(folder).added, Path.home() / "small")
    card = Card(str(model.folder), SMALL, ("chat",), template=job["template_file"])
    frontend = PrivateFrontend()
    frontend.start()
    await frontend.add(card)
    await frontend.add(replace(card, model_path=str(folder), model_name=REAL))
    await frontend.loaded([SMALL, REAL], 6 * REPLY_SECS)
    prompts = PromptChecks(frontend, model, reference)
    rows = [row async for row in prompts.run()]

    async def render(body: Json, add_generation_prompt: bool) -> str | None:
        if reference:
            with suppress(CannotRender):
                return reference.render(body, add_generation_prompt=add_generation_prompt)
            return None
        ids = (await frontend.chat(SMALL, body)).request.get("token_ids")
        return model.decode(ids) if ids else None

    source = template.as_one if template else ""
    writer = TurnWriter(model, render, source)
    turns = {"reasoning_parser": await writer.thinking_turns()}
    turns["tool_call_parser"] = await writer.calling_turns()
    search = ParserSearch(frontend, model, card)
    named = {kind: job[kind] for kind in _KINDS}
    thinking = await search.reasoning(turns["reasoning_parser"], None)
    calling = await search.tools(
        turns["tool_call_parser"], _chosen(thinking, named["reasoning_parser"])
    )
    # Some notations are read only by the two parsers together.
    if calling and not thinking:
        tool_parser = _chosen(calling, named["tool_call_parser"])
        thinking = await search.reasoning(turns["reasoning_parser"], tool_parser)
    fits = {"reasoning_parser": thinking, "tool_call_parser": calling}
    for kind in _KINDS:
        is_offered = kind == "tool_call_parser" and (prompts.offers_tools or "tool_calls" in source)
        rows.append(_parser_row(kind, turns[kind], fits[kind], named[kind], is_offered=is_offered))
    chosen = {kind: _chosen(fits[kind], named[kind]) for kind in _KINDS}
    tell_parent(result={"rows": list(map(asdict, rows)), **chosen})
