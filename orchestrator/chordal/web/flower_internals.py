"""Every use of Flower's own classes, templates and state, none of which it promises to keep."""

import re
from pathlib import Path
from typing import Any

import flower
from celery import Celery
from flower.app import Flower
from flower.events import EventsState, PrometheusMetrics
from flower.options import options
from flower.urls import settings as flower_settings
from flower.utils import template
from flower.views import BaseHandler
from tornado.ioloop import IOLoop
from tornado.template import Loader, Template

from chordal.engine.dispatch.compatibility import Incompatible, require
from chordal.engine.dispatch.task_summary import TROUBLE_MARKS

_OUR_TEMPLATES = Path(__file__).with_name("templates")
_FLOWERS_TEMPLATES = Path(flower.__file__).with_name("templates")
_DEPARTED_AFTER = 5
_MOST_TASKS = 50_000
_MOST_NAMES_IN_METRICS = 200


class FlowerHandler(BaseHandler):  # type: ignore[misc]
    """A handler that can render Flower's templates. It checks no login."""


class ReadOnlyFlower(Flower):  # type: ignore[misc]
    """Flower, whose own pages ask for `login`. Raises `Incompatible` if it lacks something that we use."""

    max_workers = 24

    def __init__(self, app: Celery, login: str) -> None:
        require("flower", Flower, "max_workers", "workers", "update_workers", "purge_offline_worker_metrics")
        require("flower", PrometheusMetrics, "observe_task", "observe_worker", "remove_workers")
        require("flower", template, "current_app")
        require("tornado", Loader, "_create_template")
        # Celery's current app would be made from the user's CELERY_* variables.
        template.current_app = app
        options.basic_auth, options.read_only = [login], True
        options.enable_events = False  # Our workers always send them.
        options.purge_offline_workers, options.max_tasks = _DEPARTED_AFTER, _MOST_TASKS
        options.tasks_columns = "name,uuid,state,args,result,received,runtime,worker"
        templates = _Templates()
        super().__init__(options, app, io_loop=IOLoop.current(), template_loader=templates, **flower_settings)
        templates.load("navbar.html")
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

    def drop_series_of_departed_workers(self) -> None:
        self.purge_offline_worker_metrics()


class _Templates(Loader):
    """Flower's templates and ours, with our tabs added to its bar."""

    def __init__(self) -> None:
        super().__init__(str(_FLOWERS_TEMPLATES))

    def _create_template(self, name: str) -> Template:
        folder = _OUR_TEMPLATES if (_OUR_TEMPLATES / name).exists() else _FLOWERS_TEMPLATES
        text = (folder / name).read_text(encoding="utf-8")
        if name == "navbar.html":
            text, found = re.subn(r"<ul [^>]*>", r'\g<0>{% include "chordal-tabs.html" %}', text, count=1)
            if not found:
                raise Incompatible("flower", "list of tabs in navbar.html")
        return Template(text, name, self)


class TaskStates(EventsState):  # type: ignore[misc]
    """Shows a task whose step failed or was held as a failure, though it returned normally to Celery."""

    def __init__(self, **limits: int) -> None:
        super().__init__(**limits)
        self.metrics: PrometheusMetrics = _BoundedMetrics(self.metrics)

    def event(self, event: dict[str, Any]) -> None:
        if event["type"] == "task-succeeded":
            text = str(event.get("result"))[1:-1].replace("\\'", "'")
            event = {**event, "result": text}
            if text.startswith(TROUBLE_MARKS):
                event.update(type="task-failed", exception=text.partition(" | ")[0])
        super().event(event)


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
