"""The JSON API. Each endpoint is a plain function, called on a thread with a client in the user's name."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from chordal.client import typed_outputs
from chordal.client.client import Client
from chordal.client.run import Run
from chordal.history import event_log, worklists
from chordal.history.listing import list_runs
from chordal.history.view import RunView
from chordal.rules.ports import BAD_VALUE, input_ports, read_texts
from chordal.web import run_page
from chordal.web.outline import Outline, Outlines
from chordal.web.submissions import SentDocuments
from chordal.web.timeline import timeline
from chordal_shared.errors import Refused

Limit = Annotated[int, Meta(ge=1, le=1000)]
Offset = Annotated[int, Meta(ge=0, le=2**40)]


class Request(NamedTuple):
    client: Client
    outlines: Outlines
    run_id: str

    @property
    def run(self) -> Run:
        return self.client.run(self.run_id)

    def read(self, reader: Callable[[RunView, Outline], Any]) -> Any:
        return Run(self.client, self.run_id).read(lambda view: reader(view, self.outlines.of(view)))


class Arguments(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A GET's query, or a POST's body."""


Endpoint = TypeVar("Endpoint", bound=Callable[[Request, Any], Any])
ENDPOINTS: dict[str, dict[str, Callable[[Request, Any], Any]]] = {}
"""By path and method. The annotation of `given` says what an endpoint takes."""


def endpoint(method: str, path: str) -> Callable[[Endpoint], Endpoint]:
    def register(function: Endpoint) -> Endpoint:
        ENDPOINTS.setdefault(path, {})[method] = function
        return function

    return register


class Listing(Arguments):
    outcome: str = ""
    workflow: str | None = None
    failed_items: bool = False
    search: str = ""
    before: str | None = None
    limit: Limit = 50


class Submission(Arguments):
    document: str
    subworkflows: dict[str, str] = {}
    inputs: dict[str, Any] = {}
    texts: dict[str, str] = {}
    run_id: str | None = None


class Page(Arguments):
    start: Offset = 0
    limit: Limit = 100


class Queue(Page):
    run: str | None = None


class Logs(Page):
    node: str | None = None


class Members(Page, kw_only=True):
    of: str
    state: str | None = None


class Within(Arguments):
    within: Annotated[str, Meta(pattern=r"\A(.*/)?\Z")] = ""


class Named(Arguments):
    operation: Annotated[str, Meta(min_length=1)]


class Reason(Arguments):
    reason: str | None = None


class Cancellation(Reason):
    compensate: bool = False


class Signal(Arguments):
    event: str
    outputs: dict[str, Any] = {}
    texts: dict[str, str] = {}


class Answer(Named):
    """`texts` are outputs as a form or a command line gives them, to be read by their ports' types."""

    outputs: dict[str, Any] = {}
    texts: dict[str, str] = {}


class Decision(Answer):
    shown: str | None = None


class Resolution(Answer, kw_only=True):
    resolution: Literal["committed", "absent", "failed"]
    reason: str
    attempt: int | None = None


class Acknowledgement(Named):
    reason: str
    attempt: int | None = None


@endpoint("GET", "/runs")
def runs(request: Request, given: Listing) -> Any:
    outcomes = list(filter(None, given.outcome.split(",")))
    listed = list_runs(
        request.client.engine.ledger, outcomes, given.workflow, given.before, failed_items=given.failed_items
    )
    wanted = given.search.casefold()
    matches = (each for each in listed if wanted in each.run.casefold() or wanted in each.workflow.casefold())
    page = list(islice(matches, given.limit + 1))
    return {"runs": page[: given.limit], "next": page[-2].run if len(page) > given.limit else None}


@endpoint("POST", "/runs")
def submit(request: Request, given: Submission) -> Any:
    client = request.client
    documents = SentDocuments(client.settings, given.subworkflows) if given.subworkflows else client.documents
    prepared = documents.prepare(given.document.encode())
    typed = read_texts(input_ports(prepared.plan.graphs[0]), given.texts, "input")
    run = client.submit(prepared, _together(given.inputs, typed, "input"), given.run_id)
    return {**_standing(run), "warnings": prepared.warnings}


@endpoint("GET", "/runs/ID")
def status(request: Request, given: Arguments) -> Any:
    return request.run.status().to_json()


@endpoint("GET", "/runs/ID/overview")
def overview(request: Request, given: Arguments) -> Any:
    return Run(request.client, request.run_id).read(run_page.overview)


@endpoint("GET", "/runs/ID/waiting")
def waiting(request: Request, given: Arguments) -> Any:
    return {"waiting_for": request.run.waiting_for()}


@endpoint("GET", "/runs/ID/graph")
def graph(request: Request, given: Within) -> Any:
    return request.read(lambda view, outline: outline.shape(given.within).drawing)


@endpoint("GET", "/runs/ID/states")
def states(request: Request, given: Within) -> Any:
    return request.read(lambda view, outline: run_page.states(view, outline, given.within))


@endpoint("GET", "/runs/ID/members")
def members(request: Request, given: Members) -> Any:
    wanted = given.of, given.state, given.start, given.limit
    return request.read(lambda view, outline: run_page.members(view, outline, *wanted))


@endpoint("GET", "/runs/ID/operation")
def operation(request: Request, given: Named) -> Any:
    return request.read(lambda view, outline: run_page.operation(view, outline, given.operation))


@endpoint("GET", "/runs/ID/timeline")
def by_worker(request: Request, given: Arguments) -> Any:
    return request.read(lambda view, outline: timeline(view, outline, request.client.engine.ledger.now()))


@endpoint("GET", "/runs/ID/trace")
def trace(request: Request, given: Page) -> Any:
    return request.run.read(lambda view: _page("events", event_log.events(view), given))


@endpoint("GET", "/runs/ID/logs")
def logs(request: Request, given: Logs) -> Any:
    return _page("logs", iter(request.run.logs(given.node)), given)


@endpoint("POST", "/runs/ID/cancel")
def cancel(request: Request, given: Cancellation) -> Any:
    (run := request.run).cancel(given.reason, compensate=given.compensate)
    return _standing(run)


@endpoint("POST", "/runs/ID/pause")
def pause(request: Request, given: Reason) -> Any:
    (run := request.run).pause(given.reason)
    return _standing(run)


@endpoint("POST", "/runs/ID/resume")
def resume(request: Request, given: Reason) -> Any:
    return _standing(request.run.resume(given.reason))


@endpoint("POST", "/runs/ID/signal")
def signal(request: Request, given: Signal) -> Any:
    typed = typed_outputs.for_event(run := request.run, given.event, given.texts)
    first = run.signal(given.event, _together(given.outputs, typed, "output"))
    return {**_standing(run), "first": first}


@endpoint("POST", "/runs/ID/decide")
def decide(request: Request, given: Decision) -> Any:
    name = (run := request.run).find_question(given.operation)
    run.decide(name, _outputs(run, name, given), shown=given.shown)
    return {**_standing(run), "operation": name}


@endpoint("POST", "/runs/ID/resolve")
def resolve(request: Request, given: Resolution) -> Any:
    name = (run := request.run).find_effect(given.operation)
    run.resolve(
        name, given.resolution, _outputs(run, name, given), reason=given.reason, attempt=given.attempt
    )
    return {**_standing(run), "operation": name}


@endpoint("POST", "/runs/ID/acknowledge")
def acknowledge(request: Request, given: Acknowledgement) -> Any:
    name = (run := request.run).acknowledge(given.operation, reason=given.reason, attempt=given.attempt)
    return {**_standing(run), "operation": name}


@endpoint("GET", "/effects")
def effects(request: Request, given: Queue) -> Any:
    found = worklists.unsettled_effects(request.client.engine, _existing(request, given.run))
    return _page("effects", found, given)


@endpoint("GET", "/inbox")
def inbox(request: Request, given: Queue) -> Any:
    page = _page(
        "questions", worklists.questions(request.client.engine, _existing(request, given.run)), given
    )
    page["questions"] = [
        {**msgspec.to_builtins(each), "texts": {name: _as_text(value) for name, value in each.inputs.items()}}
        for each in page["questions"]
    ]
    return page


@endpoint("GET", "/session")
def session(request: Request, given: Arguments) -> Any:
    ledger = request.client.engine.ledger
    sizes = ledger.connection.batch(
        [("ZCARD", ledger.keys.index(name)) for name in ("effects", "conflicts", "inbox")]
    )
    return {
        "user": request.client.by or None,
        "namespace": ledger.settings.namespace,
        "effects": sizes[0] + sizes[1],
        "questions": sizes[2],
    }


def _existing(request: Request, run_id: str | None) -> str | None:
    """A mistyped id must not look like a run with nothing to settle."""
    return None if run_id is None else request.client.run(run_id).id


def _standing(run: Run) -> dict[str, Any]:
    return {"run": run.id, "outcome": run.summary().outcome}


def _page(name: str, items: Iterator[Any], given: Page) -> dict[str, Any]:
    end = given.start + given.limit
    page = list(islice(items, given.start, end + 1))
    return {name: page[: given.limit], "next": end if len(page) > given.limit else None}


def _as_text(value: Any) -> str:
    """A browser would round a long number if it parsed one, and a person must see what they approve."""
    return value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value)).decode()


def _outputs(run: Run, name: str, given: Answer) -> dict[str, Any]:
    return _together(given.outputs, typed_outputs.for_operation(run, name, given.texts), "output")


def _together(sent: dict[str, Any], typed: dict[str, Any], noun: str) -> dict[str, Any]:
    if both := sent.keys() & typed.keys():
        raise Refused(f"{noun} {min(both)!r} is given twice, in {noun}s and in texts", code=BAD_VALUE)
    return sent | typed
