"""`check-model`: runs all checks of a model's small files against a private frontend."""

from collections.abc import Sequence
from dataclasses import asdict

from sidecar.common import REPLY_SECS as REPLY_SECS
from sidecar.common import SidecarError as SidecarError
from sidecar.dynamo_io.cards import Card as Card
from sidecar.tools import Finding
from sidecar.tools.check_model.prompts import PromptChecks
from sidecar.worker.config import flag_of
from sidecar.worker.model.private_frontend import Json, tell_parent
from sidecar.worker.model.private_frontend import PrivateFrontend as PrivateFrontend
from sidecar.worker.model.search import REASONING, TOOLS, Search
from sidecar.worker.model.search.parsers import Fit
from sidecar.worker.model.search.parsers import ParserSearch as ParserSearch
from sidecar.worker.model.search.reference import CannotRender as CannotRender
from sidecar.worker.model.search.reference import Reference as Reference
from sidecar.worker.model.search.turns import SmallModel as SmallModel
from sidecar.worker.model.search.turns import Turn
from sidecar.worker.model.search.turns import TurnWriter as TurnWriter
from sidecar.worker.model.templates import read_template as read_template
from sidecar.worker.model.tokenizer import read_vocabulary as read_vocabulary

# Each setting's row, and what its parser reads.
_KINDS = {
    REASONING: ("reasoning parser", "thinking"),
    TOOLS: ("tool-call parser", "calls"),
}
_NONE_BETTER = {
    REASONING: "no parser does better; have clients turn thinking on",
    TOOLS: "no parser does better; keep your tools and clients clear of those",
}


def _parser_row(
    kind: str, turns: Sequence[Turn], fits: list[Fit], named: str | None, *, is_offered: bool
) -> Finding:
    """`is_offered` says that the template knows of what this kind of parser reads."""
    title, what = _KINDS[kind]
    flag = flag_of(kind)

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


async def check_in_child(job: Json) -> None:
    search = Search(job)
    await search.start()
    await search.add_real_model()
    prompts = PromptChecks(search.frontend, search.model, search.reference)
    rows = [row async for row in prompts.run()]
    named = job["named"]
    chosen = await search.run(named, {})
    for kind in _KINDS:
        is_offered = kind == TOOLS and (prompts.offers_tools or "tool_calls" in search.source)
        found = search.turns[kind], search.fits[kind]
        rows.append(_parser_row(kind, *found, named[kind], is_offered=is_offered))
    tell_parent(result={"rows": list(map(asdict, rows)), "parsers": chosen})
