"""Every use of Flower's own classes, templates and state, none of which it promises to keep."""

import hashlib
import json
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import flower
from celery import Celery, states
from flower.app import Flower
from flower.events import EventsState, PrometheusMetrics
from flower.inspector import Inspector
from flower.options import options
from flower.urls import handlers as flower_routes
from flower.urls import settings as flower_settings
from flower.utils import template
from flower.utils.authentication import authenticate, validate_auth_option
from flower.views import BaseHandler, auth
from flower.views.workers import WorkersView
from tornado.httpclient import AsyncHTTPClient, HTTPResponse
from tornado.ioloop import IOLoop
from tornado.routing import URLSpec
from tornado.template import Loader, Template
from tornado.web import HTTPError, RequestHandler

from chordal.engine.dispatch.compatibility import Incompatible, require
from chordal.engine.dispatch.task_summary import NO_STEPS, TROUBLE_MARKS
from chordal.web.credentials import OAuth

_OUR_TEMPLATES = Path(__file__).with_name("templates")
_FLOWERS_TEMPLATES = Path(flower.__file__).with_name("templates")
_DEPARTED_AFTER = 5
_TASK_LISTS_KEPT_FOR = 2
_EVENTS_OVERTAKE_BY = 5
"""Seconds, at most. A worker sends its heartbeats at once, and its tasks' events in batches."""
_UNHEARD, _LOST = "ENDED", "LOST with its worker"
_COUNTED_AS = {states.SUCCESS: "task-succeeded", states.FAILURE: "task-failed"}
_MOST_TASKS = 50_000
_MOST_NAMES_IN_METRICS = 200
_OAUTH_HANDLERS = {
    "github": "GithubLoginHandler",
    "gitlab": "GitLabLoginHandler",
    "google": "GoogleAuth2LoginHandler",
    "okta": "OktaLoginHandler",
}
# What is put into Flower's templates: its name, the place for it, and what takes that place.
_INSERTED = {
    "base.html": (
        ("end of the head", "</head>", r'{% include "chordal-head.html" %}\g<0>'),
        ("body", "<body ", r'\g<0>data-prefix="{{ handler.application.access.prefix }}" '),
    ),
    "navbar.html": (
        ("list of tabs", r"<ul [^>]*>", r'\g<0>{% include "chordal-tabs.html" %}'),
        (
            "link to log out",
            r"(?s){% if [\w.]*options.auth .*?{% end %}",
            '{% include "chordal-user.html" %}',
        ),
    ),
    "worker.html": (("header", "</header>", r'\g<0>{% include "chordal-live.html" %}'),),
}


class _Admitted(RequestHandler):
    """Turns off Flower's own checks of the login and the origin, since `Access` has made ours."""

    def get_current_user(self) -> bool:
        return True

    def check_xsrf_cookie(self) -> None:
        return None


class FlowerHandler(_Admitted, BaseHandler):  # type: ignore[misc]
    """A handler that can render Flower's templates."""

    application: Any
    request: Any


class FlowersWorkers(FlowerHandler, WorkersView):  # type: ignore[misc]
    async def give_task_counts(self) -> None:
        """Answers `/workers?json=1`."""
        await WorkersView.get(self)


def flowers_route(pattern: str) -> tuple[type[RequestHandler], dict[str, Any]]:
    """The handler that Flower has for a pattern, and its arguments."""
    for route in flower_routes:
        spec = route if isinstance(route, URLSpec) else URLSpec(*route)
        if spec.regex.pattern == f"{pattern}$":
            return type(spec.handler_class.__name__, (_Admitted, spec.handler_class), {}), spec.kwargs or {}
    raise Incompatible("flower", f"route {pattern}")


def oauth_provider(name: str) -> type:
    require("flower", auth, _OAUTH_HANDLERS[name])
    provider: type = getattr(auth, _OAUTH_HANDLERS[name])
    return provider


def is_email_pattern(pattern: str) -> bool:
    return bool(validate_auth_option(pattern))


def allows_email(pattern: str, email: str) -> bool:
    """Ignores case, as the provider for GitHub gives the address in lower case."""
    return bool(authenticate(pattern.lower(), email.lower()))


class OAuthFlow(FlowerHandler):
    """Goes before an `oauth_provider` in a class, and takes the address that it would keep in a cookie."""

    _email: str | None = None
    _is_asking = False
    _said: list[bytes]

    async def ask_provider(self) -> str | None:
        """The address of an allowed user whom the provider has sent back. None once one is sent there."""
        self._is_asking, self._said = True, []
        try:
            await oauth_provider(self.application.access.oauth.provider).get(self)  # type: ignore[attr-defined]
        finally:
            self._is_asking = False
        return self._email and self._proven(self._email)

    def get_auth_http_client(self) -> Any:
        """Keeps the provider's answers, of which Flower reads too little."""

        async def fetch(*arguments: Any, **options: Any) -> HTTPResponse:
            reply = await AsyncHTTPClient().fetch(*arguments, **options)
            self._said.append(reply.body)
            return reply

        return SimpleNamespace(fetch=fetch)

    def _proven(self, email: str) -> str:
        """Flower takes an address that Google or GitLab has not verified, and any one of GitHub's."""
        account = json.loads(self._said[1])  # The first answer gave the access token.
        if isinstance(account, list):
            primary = (each["email"].lower() for each in account if each.get("primary") and each["verified"])
            return next((each for each in primary if allows_email(options.auth, each)), email)
        if not all(account.get(proof, True) for proof in ("verified_email", "confirmed_at")):
            raise HTTPError(403, "the provider has not verified the address")
        return email

    def set_secure_cookie(self, name: str, value: Any, *more: Any, **options: Any) -> None:
        if name == "user":
            self._email = value
        else:
            super().set_secure_cookie(name, value, *more, **options)

    def redirect(self, url: str, *more: Any, **options: Any) -> None:
        if not (self._is_asking and self._email):
            super().redirect(url, *more, **options)


class ReadOnlyFlower(Flower):  # type: ignore[misc]
    """Flower, with its links under `prefix`. Raises `Incompatible` if it lacks something that we use."""

    max_workers = 24

    def __init__(self, app: Celery, prefix: str, oauth: OAuth | None) -> None:
        require("flower", Flower, "max_workers", "workers", "update_workers", "purge_offline_worker_metrics")
        require("flower", PrometheusMetrics, "observe_task", "observe_worker", "remove_workers")
        require("flower", Inspector, "task_inspect_methods")
        require("flower", template, "current_app")
        require("tornado", Loader, "_create_template")
        # Celery's current app would be made from the user's CELERY_* variables.
        template.current_app = app
        # Nobody knows this login, so a handler that did not come through `flowers_route` admits nobody.
        options.basic_auth, options.read_only = [f"chordal:{secrets.token_hex(16)}"], True
        options.url_prefix, options.auth = prefix, oauth.emails if oauth else ""
        settings = {**flower_settings, "static_url_prefix": f"{prefix}/static/"}
        if oauth:
            settings["oauth"] = {"key": oauth.key, "secret": oauth.secret, "redirect_uri": oauth.redirect_uri}
            # The provider may send a browser back to another Flower, which must read this one's cookies.
            settings["cookie_secret"] = hashlib.sha256(f"cookies {oauth.secret}".encode()).hexdigest()
        options.enable_events = False  # Our workers always send them.
        options.purge_offline_workers, options.max_tasks = _DEPARTED_AFTER, _MOST_TASKS
        options.tasks_columns = "name,uuid,state,args,result,received,runtime,worker"
        templates = _Templates()
        super().__init__(options, app, io_loop=IOLoop.current(), template_loader=templates, **settings)
        for name in _INSERTED:
            templates.load(name)
        require("flower", self.events, "state")
        self.events.state = TaskStates(
            max_tasks_in_memory=_MOST_TASKS, max_workers_in_memory=options.max_workers
        )

    def start_events(self) -> None:
        self.events.start()

    def follow_workers(self) -> None:
        """Inspects new workers and forgets departed ones. Flower itself looks only when it starts."""
        alive = {name for name, worker in self.events.state.workers.items() if worker.alive}
        for name in self.workers.keys() - alive:
            del self.workers[name]
        if alive - self.workers.keys():
            self.update_workers()
        for inspected in self.workers.values():
            if inspected["timestamp"] < time.time() - _TASK_LISTS_KEPT_FOR:
                for name in Inspector.task_inspect_methods:
                    inspected.pop(name, None)

    async def inspect(self, worker: str) -> dict[str, Any] | None:
        """What `worker.html` shows, if the worker answers. Flower would show what it said last time."""
        await self.update_workers(worker)
        inspected = self.workers.get(worker, {})
        return {**inspected, "name": worker} if {"stats", "active"} <= inspected.keys() else None

    def is_silent(self, worker: str) -> bool:
        """Whether the worker's heartbeats were heard, and have stopped."""
        state = self.events.state
        return worker in state.counter and not (worker in state.workers and state.workers[worker].alive)

    def silent_with_tasks(self) -> set[str]:
        return set(filter(self.is_silent, self.events.state.busy_workers()))

    def give_up_on(self, workers: Iterable[str]) -> None:
        self.events.state.fail_tasks_of(workers)

    def drop_series_of_departed_workers(self) -> None:
        self.purge_offline_worker_metrics()


class _Templates(Loader):
    """Flower's templates, with our parts put in, and ours."""

    def __init__(self) -> None:
        super().__init__(str(_FLOWERS_TEMPLATES))

    def _create_template(self, name: str) -> Template:
        folder = _OUR_TEMPLATES if (_OUR_TEMPLATES / name).exists() else _FLOWERS_TEMPLATES
        text = (folder / name).read_text(encoding="utf-8")
        for what, place, ours in _INSERTED.get(name, ()):
            text, found = re.subn(place, ours, text, count=1)
            if not found:
                raise Incompatible("flower", f"{what} in {name}")
        return Template(text, name, self)


class TaskStates(EventsState):  # type: ignore[misc]
    """Shows a task whose step failed or was held as a failure, though it returned normally to Celery.

    It also ends the tasks whose end will never be heard, and counts each task once, by its present state.
    """

    def __init__(self, **limits: int) -> None:
        super().__init__(**limits)
        require("flower", self, "counter", "search_engine")
        self.metrics: PrometheusMetrics = _BoundedMetrics(self.metrics)
        self._unfinished: dict[str, Any] = {}
        self._lost: dict[str, list[str]] = {}

    def event(self, event: dict[str, Any]) -> None:
        if event["type"].startswith("task-"):
            self._task_event(event)
            return
        super().event(event)
        # A worker may only have been suspended, or cut off from Redis.
        for task in filter(None, map(self.tasks.get, self._lost.pop(event["hostname"], ()))):
            if task.exception == _LOST:
                self._set_state(task, states.STARTED, exception=None, result=None)
        if event.get("active") == 0:
            for task in self._unfinished_of({event["hostname"]}):
                if task.timestamp < event["timestamp"] - _EVENTS_OVERTAKE_BY:
                    self._set_state(task, _UNHEARD, result="Flower did not hear how it ended")

    def busy_workers(self) -> set[str]:
        return {task.worker.hostname for task in self._unfinished.values()}

    def fail_tasks_of(self, workers: Iterable[str]) -> None:
        for task in self._unfinished_of(set(workers)):
            self._lost.setdefault(task.worker.hostname, []).append(task.uuid)
            self._set_state(task, states.FAILURE, exception=_LOST, result=_LOST)

    def _task_event(self, event: dict[str, Any]) -> None:
        known = self.tasks.get(event["uuid"])
        if event["type"] == "task-succeeded":
            text = str(event.get("result"))[1:-1].replace("\\'", "'")
            if text == NO_STEPS and known and known.runtime is not None:
                return  # A second copy of its message.
            event = {**event, "result": text, "exception": None}
            if text.startswith(TROUBLE_MARKS):
                event.update(type="task-failed", exception=text.partition(" | ")[0])
        if known:
            self._count(known, -1)
        super().event(event)
        if event["type"] in ("task-received", *_COUNTED_AS.values()):
            self.counter[event["hostname"]][event["type"]] -= 1
        self._count(self.tasks[event["uuid"]], 1)

    def _unfinished_of(self, workers: set[str]) -> list[Any]:
        return [task for task in self._unfinished.values() if task.worker.hostname in workers]

    def _set_state(self, task: Any, state: str, **fields: str | None) -> None:
        """An event would count as a sign of life from the worker."""
        self._count(task, -1)
        vars(task).update(state=state, **fields)
        self._count(task, 1)
        if task.uuid in self.tasks:
            self.search_engine.upsert(task)

    def _count(self, task: Any, change: int) -> None:
        if task.worker is None or task.state == _UNHEARD:
            return
        counts = self.counter[task.worker.hostname]
        counts["task-received"] += change
        if task.state in _COUNTED_AS:
            counts[_COUNTED_AS[task.state]] += change
        if change > 0 and task.state in (states.RECEIVED, states.STARTED):
            self._unfinished[task.uuid] = task
        else:
            self._unfinished.pop(task.uuid, None)


class _BoundedMetrics:
    """Limits the task names that label Flower's metrics, since a workflow may have any number of nodes."""

    def __init__(self, metrics: PrometheusMetrics) -> None:
        self._metrics = metrics
        self._names: set[str] = set()
        self.observe_worker, self.remove_workers = metrics.observe_worker, metrics.remove_workers

    def observe_task(self, worker: str, event: dict[str, Any], task: Any) -> None:
        name = event.get("name") or task.name or "other"
        if len(self._names) < _MOST_NAMES_IN_METRICS:
            self._names.add(name)
        self._metrics.observe_task(worker, {**event, "name": name if name in self._names else "other"}, task)
