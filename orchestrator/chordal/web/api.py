"""The JSON API. Each endpoint is a plain function, called on a thread with a client in the user's name.

Its parameters after `request` come from a GET's query or a POST's body, and are checked by their annotations.
`texts` are values as a form gives them, to be read by their ports' types.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from chordal.client import answers
from chordal.client.client import Client
from chordal.client.run import Run
from chordal.history import event_log, worklists
from chordal.history.listing import list_runs
from chordal.rules.actions import Resolution
from chordal.rules.ports import input_ports
from chordal.web import run_page
from chordal.web.drawing import drawn_plan
from chordal.web.submissions import SentDocuments
from chordal.web.timeline import timeline
from chordal_shared.ledger import indexes

F = TypeVar("F", bound=Callable[..., Any])
Offset = Annotated[int, Meta(ge=0, le=2**40)]
PageSize = Annotated[int, Meta(ge=1, le=1000)]
OperationId = Annotated[str, Meta(min_length=1)]
GraphPrefix = Annotated[str, Meta(pattern=r"\A(.*/)?\Z")]
"""The prefix of a subworkflow's operations. It is empty for the run's own graph."""


class ApiRequest(NamedTuple):
    """Who asks, and about which run. `run_id` is empty if the path names none."""

    client: Client
    run_id: str

    @property
    def run(self) -> Run:
        return self.client.run(self.run_id)

    def read(self, reader: Callable[..., Any], *arguments: Any) -> Any:
        return Run(self.client, self.run_id).read(lambda view: reader(view, *arguments))


class Endpoint(NamedTuple):
    function: Callable[..., Any]
    parameters: type[msgspec.Struct]


ENDPOINTS: dict[str, dict[str, Endpoint]] = {}
"""By path and method."""


def endpoint(method: str, path: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _, *parameters = inspect.signature(function).parameters.values()
        fields = [
            (p.name, p.annotation, msgspec.NODEFAULT if p.default is p.empty else p.default)
            for p in parameters
        ]
        struct = msgspec.defstruct("Parameters", fields, forbid_unknown_fields=True)
        ENDPOINTS.setdefault(path, {})[method] = Endpoint(function, struct)
        return function

    return register


@endpoint("GET", "/runs")
def runs(
    request: ApiRequest,
    outcome: str = "",
    workflow: str | None = None,
    failed_items: bool = False,
    search: str = "",
    before: str | None = None,
    limit: PageSize = 50,
) -> Any:
    outcomes, wanted = list(filter(None, outcome.split(","))), search.casefold()
    listed = list_runs(request.client.engine.ledger, outcomes, workflow, before, failed_items=failed_items)
    matches = (row for row in listed if wanted in row.run.casefold() or wanted in row.workflow.casefold())
    page = _page("runs", matches, 0, limit)
    return {**page, "next": page["next"] and page["runs"][-1].run}


@endpoint("POST", "/runs")
def submit(
    request: ApiRequest,
    document: str,
    subworkflows: Mapping[str, str] = {},
    inputs: Mapping[str, Any] = {},
    texts: Mapping[str, str] = {},
    run_id: str | None = None,
) -> Any:
    client = request.client
    documents = SentDocuments(client.settings, subworkflows) if subworkflows else client.documents
    prepared = documents.prepare(document.encode())
    inputs = answers.merge_texts(input_ports(prepared.plan.graphs[0]), texts, inputs, "input")
    return _reply(client.submit(prepared, inputs, run_id), warnings=prepared.warnings)


@endpoint("GET", "/runs/ID")
def status(request: ApiRequest) -> Any:
    return request.run.status().to_json()


@endpoint("GET", "/runs/ID/overview")
def overview(request: ApiRequest) -> Any:
    return request.read(run_page.overview)


@endpoint("GET", "/runs/ID/waiting")
def waiting(request: ApiRequest) -> Any:
    return {"waiting_for": request.run.waiting_for()}


@endpoint("GET", "/runs/ID/graph")
def graph(request: ApiRequest, within: GraphPrefix = "") -> Any:
    return request.read(drawn_plan).graph_at(within).drawing


@endpoint("GET", "/runs/ID/states")
def states(request: ApiRequest, within: GraphPrefix = "") -> Any:
    return request.read(run_page.states, within)


@endpoint("GET", "/runs/ID/members")
def members(
    request: ApiRequest, of: str, state: str | None = None, start: Offset = 0, limit: PageSize = 100
) -> Any:
    return request.read(run_page.members, of, state, start, limit)


@endpoint("GET", "/runs/ID/operation")
def one_operation(request: ApiRequest, operation: OperationId) -> Any:
    return request.read(run_page.operation, operation)


@endpoint("GET", "/runs/ID/timeline")
def slot_timeline(request: ApiRequest) -> Any:
    return request.read(timeline, request.client.engine.ledger.now())


@endpoint("GET", "/runs/ID/trace")
def trace(request: ApiRequest, start: Offset = 0, limit: PageSize = 100) -> Any:
    return request.run.read(lambda view: _page("events", event_log.events(view), start, limit))


@endpoint("GET", "/runs/ID/logs")
def logs(request: ApiRequest, node: str | None = None, start: Offset = 0, limit: PageSize = 100) -> Any:
    return _page("logs", request.run.logs(node), start, limit)


@endpoint("POST", "/runs/ID/cancel")
def cancel(request: ApiRequest, reason: str | None = None, compensate: bool = False) -> Any:
    (run := request.run).cancel(reason, compensate=compensate)
    return _reply(run)


@endpoint("POST", "/runs/ID/pause")
def pause(request: ApiRequest, reason: str | None = None) -> Any:
    (run := request.run).pause(reason)
    return _reply(run)


@endpoint("POST", "/runs/ID/resume")
def resume(request: ApiRequest, reason: str | None = None) -> Any:
    return _reply(request.run.resume(reason))


@endpoint("POST", "/runs/ID/signal")
def signal(
    request: ApiRequest, event: str, outputs: Mapping[str, Any] = {}, texts: Mapping[str, str] = {}
) -> Any:
    run = request.run
    return _reply(run, first=answers.signal(run, event, texts, outputs))


@endpoint("POST", "/runs/ID/decide")
def decide(
    request: ApiRequest,
    operation: OperationId,
    outputs: Mapping[str, Any] = {},
    texts: Mapping[str, str] = {},
    shown: str | None = None,
) -> Any:
    run = request.run
    operation = run.find_question(operation)
    outputs = answers.outputs_of(run, operation, texts, outputs)
    return _reply(run, operation=run.decide(operation, outputs, shown=shown))


@endpoint("POST", "/runs/ID/resolve")
def resolve(
    request: ApiRequest,
    operation: OperationId,
    resolution: Resolution,
    reason: str,
    outputs: Mapping[str, Any] = {},
    texts: Mapping[str, str] = {},
    attempt: int | None = None,
) -> Any:
    run = request.run
    operation = run.find_effect(operation)
    outputs = answers.outputs_of(run, operation, texts, outputs)
    return _reply(run, operation=run.resolve(operation, resolution, outputs, reason=reason, attempt=attempt))


@endpoint("POST", "/runs/ID/acknowledge")
def acknowledge(request: ApiRequest, operation: OperationId, reason: str, attempt: int | None = None) -> Any:
    run = request.run
    return _reply(run, operation=run.acknowledge(operation, reason=reason, attempt=attempt))


@endpoint("GET", "/effects")
def effects(request: ApiRequest, run: str | None = None, start: Offset = 0, limit: PageSize = 100) -> Any:
    found = worklists.unsettled_effects(request.client.engine, _existing(request, run))
    return _page("effects", found, start, limit)


@endpoint("GET", "/inbox")
def inbox(
    request: ApiRequest,
    run: str | None = None,
    approver: str | None = None,
    start: Offset = 0,
    limit: PageSize = 100,
) -> Any:
    found = worklists.questions(request.client.engine, _existing(request, run), approver=approver)
    page = _page("questions", found, start, limit)
    page["questions"] = [
        {**msgspec.to_builtins(each), "texts": {name: _as_text(value) for name, value in each.inputs.items()}}
        for each in page["questions"]
    ]
    return page


@endpoint("GET", "/session")
def session(request: ApiRequest) -> Any:
    ledger = request.client.engine.ledger
    unsettled, conflicts, questions = indexes.sizes(ledger, "effects", "conflicts", "inbox")
    return {
        "user": request.client.by or None,
        "namespace": ledger.settings.namespace,
        "effects": unsettled + conflicts,
        "questions": questions,
    }


def _existing(request: ApiRequest, run_id: str | None) -> str | None:
    """Raises `NotFound` for a mistyped id, which must not look like a run with nothing to settle."""
    return None if run_id is None else request.client.run(run_id).id


def _reply(run: Run, **more: Any) -> dict[str, Any]:
    return {"run": run.id, "outcome": run.summary().outcome, **more}


def _page(name: str, items: Iterable[Any], start: int, limit: int) -> dict[str, Any]:
    page = list(islice(items, start, start + limit + 1))
    return {name: page[:limit], "next": start + limit if len(page) > limit else None}


def _as_text(value: Any) -> str:
    """Formats a value for the person who approves it. A browser would round a long number."""
    return value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value)).decode()
