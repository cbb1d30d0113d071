"""Every path that is served, with its handler and the role that each method needs.

A request that no route allows is refused. So a route that a later Flower adds stays closed until it is here.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tornado.web import RequestHandler

from chordal.web import fleet_pages, handlers, sign_in
from chordal.web.access import API, HEALTH_CHECK, METRICS, Access
from chordal.web.api import ENDPOINTS
from chordal.web.endpoints import RUN_IN_PATH, Endpoint
from chordal.web.flower_internals import flowers_route
from chordal.web.roles import Role

_READ = {"GET": Role.VIEWER}
_OPEN = {"GET": Role.ANYONE, "POST": Role.ANYONE}
_FLOWERS: Mapping[str, Mapping[str, Role]] = {
    "/tasks": _READ,
    "/tasks/datatable": {"GET": Role.VIEWER, "POST": Role.VIEWER},
    "/task/(.+)": _READ,
    "/api/workers": _READ,
    "/api/tasks": _READ,
    "/api/task/types": _READ,
    "/api/task/info/(.*)": _READ,
    "/api/task/result/(.+)": _READ,
    "/static/(.*)": _READ,
    HEALTH_CHECK: {"GET": Role.ANYONE},
    ".*": _READ,  # Says that there is no such page.
}


class Route(NamedTuple):
    pattern: str
    roles: Mapping[str, Role]
    handler: type[RequestHandler]
    arguments: dict[str, Any]

    def role_for(self, method: str | None) -> Role | None:
        return self.roles.get("GET" if method == "HEAD" else str(method))


def routes(access: Access) -> list[Route]:
    """The first that matches serves a request. The last matches any path."""
    signing_in = sign_in.oauth_sign_in(access.oauth.provider) if access.oauth else sign_in.SignIn
    return [
        *(_api(re.escape(path).replace(RUN_IN_PATH, "([^/]+)"), found) for path, found in ENDPOINTS.items()),
        _api("/.*", {}),
        Route("/(runs|effects|inbox|schedules)", _READ, handlers.EmptyPage, {}),
        Route("/(runs)/[^/]+", _READ, handlers.EmptyPage, {}),
        Route("/chordal/(?:[0-9a-f]{12}/)?(.*)", _READ, handlers.Assets, {"path": str(handlers.STATIC)}),
        Route(METRICS, _READ, handlers.Metrics, {}),
        Route("/(?:workers)?", _READ, fleet_pages.WorkersPage, {}),
        Route("/worker/(.+)", _READ, fleet_pages.WorkerPage, {}),
        Route("/broker", _READ, fleet_pages.BrokerPage, {}),
        Route("/api/queues/length", _READ, fleet_pages.QueueLengths, {}),
        Route("/login/?", _OPEN, signing_in, {}),
        Route("/logout", _OPEN, sign_in.SignOut, {}),
        *(Route(pattern, roles, *flowers_route(pattern)) for pattern, roles in _FLOWERS.items()),
    ]


def _api(pattern: str, methods: dict[str, Endpoint]) -> Route:
    """A method that has no endpoint reaches the handler too, which says so."""
    roles = {
        name: methods[name].role if name in methods else Role.VIEWER
        for name in RequestHandler.SUPPORTED_METHODS
    }
    return Route(API + pattern, roles, handlers.Api, {"methods": methods})
