"""How an endpoint of the JSON API is declared, and how its requests are read.

An endpoint is a plain function under `@endpoint(METHOD, PATH, ROLE)`. Its parameters after `request` become
a pydantic model, which checks a GET's query or a POST's body. That model, the function's docstring and its
return annotation are all that the route and the OpenAPI document are made from.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic_core import ErrorDetails

from chordal.client.client import Client
from chordal.client.run import Run
from chordal.rules.ports import BAD_VALUE
from chordal.web.downloads import Download
from chordal.web.roles import Role
from chordal_shared import values
from chordal_shared.errors import ChordalError, Refused

F = TypeVar("F", bound=Callable[..., Any])
Method = Literal["GET", "POST"]
RUN_IN_PATH = "ID"


class BadRequest(ChordalError):
    """A request does not fit its endpoint."""

    code = "CH-1608"

    def __init__(self, why: object) -> None:
        super().__init__(f"the request cannot be read: {why}")


class BadFields(Refused):
    """What was typed into some of a form's fields cannot be used. `fields` has the problem with each."""

    def __init__(self, fields: dict[str, str]) -> None:
        super().__init__("; ".join(fields.values()), code=BAD_VALUE)
        self.fields = fields


class ApiRequest(NamedTuple):
    """Who asks, and about which run. `run_id` is empty if the path names none."""

    client: Client
    run_id: str
    role: Role
    prefix: str
    """The path under which Flower is served."""

    @property
    def run(self) -> Run:
        return self.client.run(self.run_id)

    def read(self, reader: Callable[..., Any], *arguments: Any) -> Any:
        return Run(self.client, self.run_id).read(lambda view: reader(view, *arguments))


class Endpoint(NamedTuple):
    function: Callable[..., Any]
    model: type[BaseModel]
    role: Role
    """The least that may call it."""
    is_internal: bool
    """Whether it is for Flower's own pages, so that its answer may change between versions."""
    is_slow: bool
    """Whether it may compute for seconds, so that it must not take the threads that the others share."""

    @property
    def answer(self) -> Any:
        """The type of what it returns."""
        return inspect.signature(self.function).return_annotation

    @property
    def is_download(self) -> bool:
        return self.answer is Download

    def arguments(self, given: object, *, is_text: bool) -> dict[str, Any]:
        """Checks a request. A query `is_text`, so there alone `"3"` is a number. Raises `BadRequest`."""
        try:
            return dict(self.model.model_validate(given, strict=not is_text))
        except ValidationError as error:
            raise BadRequest("; ".join(map(_describe, error.errors()[:5]))) from None


def _describe(error: ErrorDetails) -> str:
    """Quotes only a value that was to be one of a few words, since any other may be a secret."""
    place = ".".join(map(str, error["loc"]))[:200]
    if error["type"] in ("extra_forbidden", "missing"):
        return f"{'missing' if error['type'] == 'missing' else 'unknown'} field `{place}`"
    if not place:
        return "it must be a JSON object"
    found = f", not {values.describe(error['input'])}" if error["type"] == "literal_error" else ""
    return f"`$.{place}`: {error['msg']}{found}"


ENDPOINTS: dict[str, dict[str, Endpoint]] = {}
"""By path and method."""


def endpoint(
    method: Method, path: str, role: Role, *, internal: bool = False, slow: bool = False
) -> Callable[[F], F]:
    def register(function: F) -> F:
        _, *parameters = inspect.signature(function).parameters.values()
        fields: dict[str, Any] = {
            p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters
        }
        name = function.__name__.title().replace("_", "") + "Request"
        model = create_model(name, __config__=ConfigDict(extra="forbid", defer_build=True), **fields)
        ENDPOINTS.setdefault(path, {})[method] = Endpoint(function, model, role, internal, slow)
        return function

    return register
