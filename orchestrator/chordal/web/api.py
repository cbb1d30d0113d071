"""The JSON API. Each endpoint is called on a thread, with a client in the user's name (see `endpoints`).

`texts` are values as a form gives them, to be read by their ports' types. `json_texts` are read as JSON.
"""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Annotated, Any, NotRequired, TypedDict, cast

import msgspec
from pydantic import Field

from chordal.client import answers
from chordal.client.run import Run
from chordal.history import event_log, worklists
from chordal.history.items import ItemRecord, read_items
from chordal.history.listing import Listed, list_runs
from chordal.rules import approvals
from chordal.rules.actions import Resolution
from chordal.rules.ports import input_ports
from chordal.web import cards, openapi, run_page
from chordal.web.drawing import drawn_plan
from chordal.web.endpoints import ENDPOINTS, ApiRequest, endpoint
from chordal.web.roles import Role
from chordal.web.submissions import SentDocuments
from chordal.web.timeline import timeline
from chordal_shared.errors import Refused
from chordal_shared.ledger import indexes
from chordal_shared.model.logs import Log
from chordal_shared.model.plan import Port

__all__ = ["ENDPOINTS"]

Offset = Annotated[int, Field(ge=0, le=2**40)]
PageSize = Annotated[int, Field(ge=1, le=1000)]
OperationId = Annotated[str, Field(min_length=1)]
GraphPrefix = Annotated[str, Field(pattern="^(.*/)?$")]
"""The prefix of a subworkflow's operations. It is empty for the run's own graph."""


class Changed(TypedDict):
    run: str
    outcome: str
    operation: NotRequired[str]
    first: NotRequired[bool]
    warnings: NotRequired[list[str]]


class RunPage(TypedDict):
    runs: list[Listed]
    next: str | None


class ItemPage(TypedDict):
    items: list[ItemRecord]
    next: int | None


class LogPage(TypedDict):
    logs: list[Log]
    next: int | None


class EffectPage(TypedDict):
    effects: list[worklists.UnsettledEffect]
    next: int | None


@endpoint("GET", "/runs", Role.VIEWER)
def runs(
    request: ApiRequest,
    outcome: str = "",
    workflow: str | None = None,
    failed_items: bool = False,
    search: str = "",
    before: str | None = None,
    limit: PageSize = 50,
) -> RunPage:
    """Lists runs, newest first."""
    ledger, outcomes = request.client.engine.ledger, list(filter(None, outcome.split(",")))
    listed = list_runs(ledger, outcomes, workflow, before, failed_items=failed_items, search=search)
    page = _page("runs", listed, 0, limit)
    return {"runs": page["runs"], "next": page["next"] and page["runs"][-1].run}


@endpoint("POST", "/runs", Role.ADMIN)
def submit(
    request: ApiRequest,
    document: str,
    subworkflows: Mapping[str, str] = {},
    inputs: Mapping[str, Any] = {},
    texts: Mapping[str, str] = {},
    run_id: str | None = None,
    budget: dict[str, str] | None = None,
    group: str | None = None,
) -> Changed:
    """Starts a run of a document. With a `run_id`, it is safe to repeat."""
    client = request.client
    documents = SentDocuments(client.settings, subworkflows) if subworkflows else client.documents
    prepared = documents.prepare(document.encode())
    inputs = answers.merge_texts(input_ports(prepared.plan.graphs[0]), texts, inputs, "input")
    return _reply(
        client.submit(prepared, inputs, run_id, group=group, budget=budget), warnings=prepared.warnings
    )


@endpoint("GET", "/runs/ID", Role.VIEWER)
def status(request: ApiRequest) -> Any:
    """Gives a run's outcome, nodes, outputs and errors."""
    return request.run.status().to_json()


@endpoint("GET", "/runs/ID/overview", Role.VIEWER)
def overview(request: ApiRequest) -> Any:
    """Gives a run's outcome, counts and times, at the same cost for a run of any size."""
    return request.read(run_page.overview)


@endpoint("GET", "/runs/ID/waiting", Role.VIEWER)
def waiting(request: ApiRequest) -> Any:
    """Says what keeps a run from moving."""
    return {"waiting_for": request.run.waiting_for()}


@endpoint("GET", "/runs/ID/graph", Role.VIEWER, internal=True)
def graph(request: ApiRequest, within: GraphPrefix = "") -> Any:
    """Draws a run's graph, or a subworkflow's."""
    return request.read(drawn_plan).graph_at(within).drawing


@endpoint("GET", "/runs/ID/states", Role.VIEWER, internal=True)
def states(request: ApiRequest, within: GraphPrefix = "") -> Any:
    """Gives the state of each box of a graph."""
    return request.read(run_page.states, within)


@endpoint("GET", "/runs/ID/members", Role.VIEWER, internal=True)
def members(
    request: ApiRequest, of: str, state: str | None = None, start: Offset = 0, limit: PageSize = 100
) -> Any:
    """Lists the iterations of a loop, or the nodes of a group."""
    return request.read(run_page.members, of, state, start, limit)


@endpoint("GET", "/runs/ID/operation", Role.VIEWER, internal=True)
def one_operation(request: ApiRequest, operation: OperationId) -> Any:
    """Describes one operation."""
    return request.read(run_page.operation, operation)


@endpoint("GET", "/runs/ID/answer", Role.VIEWER, internal=True)
def answer(request: ApiRequest, operation: OperationId, attempt: int | None = None) -> Any:
    """Says who answered a question, or who resolved the effect of an attempt."""
    return request.read(cards.answer, operation, attempt)


@endpoint("GET", "/runs/ID/consequences", Role.VIEWER, internal=True)
def consequences(request: ApiRequest, operation: OperationId) -> Any:
    """Says what would follow from each resolution of an effect."""
    return request.read(cards.consequences, operation)


@endpoint("GET", "/runs/ID/timeline", Role.VIEWER, internal=True)
def slot_timeline(request: ApiRequest) -> Any:
    """Says what each slot did for a run, and when."""
    return request.read(timeline, request.client.engine.ledger.now())


@endpoint("GET", "/runs/ID/trace", Role.VIEWER)
def trace(request: ApiRequest, start: Offset = 0, limit: PageSize = 100) -> Any:
    """Lists a run's events, in order."""
    return request.run.read(lambda view: _page("events", event_log.events(view), start, limit))


@endpoint("GET", "/runs/ID/logs", Role.VIEWER)
def logs(request: ApiRequest, node: str | None = None, start: Offset = 0, limit: PageSize = 100) -> LogPage:
    """Lists what a run's attempts printed and logged."""
    return cast(LogPage, _page("logs", request.run.logs(node), start, limit))


@endpoint("GET", "/runs/ID/items", Role.VIEWER)
def items(
    request: ApiRequest, node: str, failed: bool = False, start: Offset = 0, limit: PageSize = 100
) -> ItemPage:
    """Lists a loop's items, with the value or the error of each."""
    found = read_items(request.client.engine, request.run_id, node, start, only_failed=failed)
    page = list(islice(found, limit + 1))
    following = page[limit][0] if len(page) > limit else None
    return {"items": [record.as_shown() for _, record in page[:limit]], "next": following}


@endpoint("POST", "/runs/ID/cancel", Role.OPERATOR)
def cancel(request: ApiRequest, reason: str | None = None, compensate: bool = False) -> Changed:
    """Stops a run for good."""
    (run := request.run).cancel(reason, compensate=compensate)
    return _reply(run)


@endpoint("POST", "/runs/ID/pause", Role.OPERATOR)
def pause(request: ApiRequest, reason: str | None = None) -> Changed:
    """Starts no more steps of a run."""
    (run := request.run).pause(reason)
    return _reply(run)


@endpoint("POST", "/runs/ID/budget", Role.OPERATOR)
def budget(request: ApiRequest, budget: dict[str, str] | None, reason: str | None = None) -> Changed:
    """Changes what a run may spend of these units, each a decimal as text. Null removes the budget."""
    (run := request.run).set_budget(budget, reason)
    return _reply(run)


@endpoint("POST", "/runs/ID/resume", Role.OPERATOR)
def resume(request: ApiRequest, reason: str | None = None, only_if_paused: bool = False) -> Changed:
    """Lets a paused run go on, or carries an ended one on as a new run."""
    run = request.run
    if not only_if_paused:
        return _reply(run.resume(reason))
    if not run.unpause(reason):
        raise Refused(f"run {run.id!r} is no longer paused, so nothing was changed", code="CH-1614")
    return _reply(run)


@endpoint("POST", "/runs/ID/signal", Role.OPERATOR)
def signal(
    request: ApiRequest, event: str, outputs: Mapping[str, Any] = {}, texts: Mapping[str, str] = {}
) -> Changed:
    """Sends a run an event."""
    run = request.run
    return _reply(run, first=answers.signal(run, event, texts, outputs))


@endpoint("POST", "/runs/ID/decide", Role.APPROVER)
def decide(
    request: ApiRequest,
    operation: OperationId,
    outputs: Mapping[str, Any] = {},
    texts: Mapping[str, str] = {},
    json_texts: Mapping[str, str] = {},
    shown: str | None = None,
) -> Changed:
    """Answers a human node."""
    run = request.run
    operation = run.find_question(operation)
    outputs = answers.outputs_of(run, operation, texts, _with_json(outputs, json_texts))
    return _reply(run, operation=run.decide(operation, outputs, shown=shown))


@endpoint("POST", "/runs/ID/resolve", Role.OPERATOR)
def resolve(
    request: ApiRequest,
    operation: OperationId,
    resolution: Resolution,
    reason: str,
    outputs: Mapping[str, Any] = {},
    texts: Mapping[str, str] = {},
    json_texts: Mapping[str, str] = {},
    attempt: int | None = None,
) -> Changed:
    """Says what became of an unknown effect."""
    run = request.run
    operation = run.find_effect(operation)
    outputs = answers.outputs_of(run, operation, texts, _with_json(outputs, json_texts))
    return _reply(run, operation=run.resolve(operation, resolution, outputs, reason=reason, attempt=attempt))


@endpoint("POST", "/runs/ID/acknowledge", Role.OPERATOR)
def acknowledge(
    request: ApiRequest, operation: OperationId, reason: str, attempt: int | None = None
) -> Changed:
    """Takes a conflict off the list of effects."""
    run = request.run
    return _reply(run, operation=run.acknowledge(operation, reason=reason, attempt=attempt))


@endpoint("GET", "/effects", Role.VIEWER)
def effects(
    request: ApiRequest, run: str | None = None, start: Offset = 0, limit: PageSize = 100
) -> EffectPage:
    """Lists the effects that are unknown or in conflict."""
    found = worklists.unsettled_effects(request.client.engine, _existing(request, run))
    return cast(EffectPage, _page("effects", found, start, limit))


@endpoint("GET", "/inbox", Role.VIEWER)
def inbox(
    request: ApiRequest,
    run: str | None = None,
    approver: str | None = None,
    start: Offset = 0,
    limit: PageSize = 100,
) -> Any:
    """Lists the questions that wait for a person."""
    found = worklists.questions(request.client.engine, _existing(request, run), approver=approver)
    page = _page("questions", found, start, limit)
    page["questions"] = [
        {
            **msgspec.to_builtins(each),
            "texts": {name: _as_text(value) for name, value in each.inputs.items()},
            "may_answer": request.role >= Role.APPROVER
            and approvals.may_answer(request.client.by, each.approvers, each.barred),
        }
        for each in page["questions"]
    ]
    return page


@endpoint("GET", "/session", Role.VIEWER, internal=True)
def session(request: ApiRequest) -> Any:
    """Says who is asking, and how much waits for a person."""
    ledger = request.client.engine.ledger
    unsettled, conflicts, questions = indexes.sizes(ledger, "effects", "conflicts", "inbox")
    return {
        "user": request.client.by or None,
        "role": request.role.word,
        "namespace": ledger.settings.namespace,
        "effects": unsettled + conflicts,
        "questions": questions,
    }


@endpoint("GET", "/openapi.json", Role.VIEWER)
def description(request: ApiRequest) -> Any:
    """Gives this description of the API."""
    return openapi.document(ENDPOINTS, request.prefix)


def _with_json(outputs: Mapping[str, Any], json_texts: Mapping[str, str]) -> dict[str, Any]:
    ports = {name: Port(name, type="json") for name in json_texts}
    return answers.merge_texts(ports, json_texts, outputs, "output")


def _existing(request: ApiRequest, run_id: str | None) -> str | None:
    """Raises `NotFound` for a mistyped id, which must not look like a run with nothing to settle."""
    return None if run_id is None else request.client.run(run_id).id


def _reply(run: Run, **more: Any) -> Changed:
    return cast(Changed, {"run": run.id, "outcome": run.summary().outcome, **more})


def _page(name: str, entries: Iterable[Any], start: int, limit: int) -> dict[str, Any]:
    page = list(islice(entries, start, start + limit + 1))
    return {name: page[:limit], "next": start + limit if len(page) > limit else None}


def _as_text(value: Any) -> str:
    """Formats a value for the person who approves it. A browser would round a long number."""
    return value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value)).decode()
