"""Chordal runs HarnessXML workflows on a fleet of Celery workers."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chordal.authoring.builder import Node as Node
    from chordal.authoring.builder import Workflow as Workflow
    from chordal.authoring.operators import Expr as Expr
    from chordal.authoring.operators import Output as Output
    from chordal.authoring.parts import Environment as Environment
    from chordal.authoring.parts import Escalation as Escalation
    from chordal.authoring.parts import Limit as Limit
    from chordal.authoring.parts import Port as Port
    from chordal.authoring.parts import Resource as Resource
    from chordal.authoring.parts import Retry as Retry
    from chordal.authoring.parts import Security as Security
    from chordal.authoring.typed.constructs import approval as approval
    from chordal.authoring.typed.constructs import ask as ask
    from chordal.authoring.typed.constructs import choose as choose
    from chordal.authoring.typed.constructs import contains as contains
    from chordal.authoring.typed.constructs import either as either
    from chordal.authoring.typed.constructs import length as length
    from chordal.authoring.typed.constructs import otherwise as otherwise
    from chordal.authoring.typed.constructs import parallel as parallel
    from chordal.authoring.typed.constructs import sleep as sleep
    from chordal.authoring.typed.constructs import wait_for as wait_for
    from chordal.authoring.typed.constructs import when as when
    from chordal.authoring.typed.flows import Flow as Flow
    from chordal.authoring.typed.flows import workflow as workflow
    from chordal.client.asynchronous import AsyncClient as AsyncClient
    from chordal.client.client import Client as Client
    from chordal.client.results import RunFailed as RunFailed
    from chordal.client.run import Run as Run
    from chordal.history.status import Status as Status
    from chordal.maintenance.schedules.model import ScheduledTime as ScheduledTime
    from chordal_shared.errors import ChordalError as ChordalError
    from chordal_shared.errors import EffectUnknown as EffectUnknown
    from chordal_shared.errors import Failure as Failure
    from chordal_shared.errors import NotFound as NotFound
    from chordal_shared.errors import Refused as Refused
    from chordal_shared.errors import StepError as StepError
    from chordal_shared.errors import Unavailable as Unavailable
    from chordal_shared.files.value import File as File
    from chordal_shared.files.value import Folder as Folder
    from chordal_shared.steps.builtin_calls import command as command
    from chordal_shared.steps.builtin_calls import list_files as list_files
    from chordal_shared.steps.context import Context as Context
    from chordal_shared.steps.definition import step as step
    from chordal_shared.steps.error_classes import register_error_class as register_error_class
    from chordal_shared.steps.items import Item as Item
    from chordal_shared.steps.verdicts import Absent as Absent
    from chordal_shared.steps.verdicts import Committed as Committed
    from chordal_shared.steps.verdicts import Conflicting as Conflicting
    from chordal_shared.steps.verdicts import Indeterminate as Indeterminate

# Imported on first use, so that `chordal validate` does not wait for Redis's client to load.
_HOMES = {
    "chordal.client.asynchronous": ("AsyncClient",),
    "chordal.client.client": ("Client",),
    "chordal.client.run": ("Run",),
    "chordal.authoring.builder": ("Node", "Workflow"),
    "chordal.authoring.operators": ("Expr", "Output"),
    "chordal.authoring.parts": (
        "Environment",
        "Escalation",
        "Limit",
        "Port",
        "Resource",
        "Retry",
        "Security",
    ),
    "chordal.authoring.typed.constructs": (
        "approval",
        "ask",
        "choose",
        "contains",
        "either",
        "length",
        "otherwise",
        "parallel",
        "sleep",
        "wait_for",
        "when",
    ),
    "chordal.authoring.typed.flows": ("Flow", "workflow"),
    "chordal.client.results": ("RunFailed",),
    "chordal_shared.steps.items": ("Item",),
    "chordal.history.status": ("Status",),
    "chordal.maintenance.schedules.model": ("ScheduledTime",),
    "chordal_shared.errors": (
        "ChordalError",
        "EffectUnknown",
        "Failure",
        "NotFound",
        "Refused",
        "StepError",
        "Unavailable",
    ),
    "chordal_shared.files.value": ("File", "Folder"),
    "chordal_shared.steps.builtin_calls": ("command", "list_files"),
    "chordal_shared.steps.context": ("Context",),
    "chordal_shared.steps.definition": ("step",),
    "chordal_shared.steps.error_classes": ("register_error_class",),
    "chordal_shared.steps.verdicts": ("Absent", "Committed", "Conflicting", "Indeterminate"),
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'chordal' has no attribute {name!r}")
        return getattr(import_module(_HOME_OF[name]), name)
