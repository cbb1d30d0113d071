"""Describes the JSON API's endpoints as an OpenAPI document."""

import inspect
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NotRequired, TypedDict

import msgspec
from pydantic.json_schema import models_json_schema

from chordal.web.access import API
from chordal.web.endpoints import RUN_IN_PATH, Endpoint

Schema = dict[str, Any]
_RUN_ID = {"name": "run_id", "in": "path", "required": True, "schema": {"type": "string"}}


class Problem(TypedDict):
    code: str
    message: str
    findings: NotRequired[list[dict[str, Any]]]


class ErrorAnswer(TypedDict):
    error: Problem


def document(endpoints: Mapping[str, Mapping[str, Endpoint]], prefix: str) -> Schema:
    routes = [(path, method, one) for path, methods in endpoints.items() for method, one in methods.items()]
    models, defined = models_json_schema(
        [(one.model, "validation") for _, _, one in routes], ref_template="#/components/schemas/{model}"
    )
    (error, *answers), of_answers = msgspec.json.schema_components(
        [ErrorAnswer, *(Any if one.is_download else one.answer for _, _, one in routes)],
        ref_template="#/components/schemas/{name}",
    )
    schemas, paths = {**defined["$defs"], **of_answers}, dict[str, Schema]()
    for (path, method, one), answer in zip(routes, answers, strict=True):
        operation: Schema = {
            "operationId": one.function.__name__,
            "summary": inspect.getdoc(one.function),
            "description": f"It needs the role `{one.role.word}`, or a higher one.",
            "tags": ["internal" if one.is_internal else "stable"],
            "parameters": [_RUN_ID] if RUN_IN_PATH in path else [],
            "responses": {
                "200": {"description": "The answer.", **_as_json(answer or {"type": "object"})},
                "default": {"description": "What went wrong.", **_as_json(error)},
            },
        }
        if one.is_download:
            operation["responses"]["200"] = {"description": "The file.", "content": {"*/*": {}}}
        if method == "GET":
            operation["parameters"] += _in_query(schemas.pop(one.model.__name__))
        else:
            operation["requestBody"] = {"required": True, **_as_json(models[one.model, "validation"])}
        paths.setdefault(path.replace(RUN_IN_PATH, "{run_id}"), {})[method.lower()] = operation
    logins = {scheme: {"type": "http", "scheme": scheme} for scheme in ("basic", "bearer")}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Chordal", "version": metadata.version("chordal")},
        "servers": [{"url": prefix + API}],
        "security": [{scheme: []} for scheme in logins],
        "tags": [
            {"name": "stable", "description": "Keeps its arguments and fields in later versions."},
            {"name": "internal", "description": "For Flower's own pages. It may change."},
        ],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": logins},
    }


def _as_json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _in_query(model: Schema) -> list[Schema]:
    return [
        {"name": name, "in": "query", "required": name in model.get("required", ()), "schema": schema}
        for name, schema in model["properties"].items()
    ]
