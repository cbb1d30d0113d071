"""`chordal.postgres` and its probe. psycopg is imported only when one of them runs."""

from collections.abc import Mapping
from typing import Any

from chordal_shared.steps.context import Context
from chordal_shared.steps.verdicts import ProbeResult
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import builtin_step, refuse_unused, require_extra, split_uri
from chordal_workers.adapters.postgres.options import PostgresOptions
from chordal_workers.adapters.postgres.statements import parse


@builtin_step("chordal.postgres", PostgresOptions, threaded=True)
def postgres_step(ctx: Context, **inputs: Any) -> dict[str, Any]:
    options = PostgresOptions.for_attempt(ctx, outputs=("rows", "rowCount"))
    statements = parse(options.sql)
    names = {name for statement in statements for name in statement.names}
    if missing := sorted(names - inputs.keys()):
        raise bad_input(f"'sql' has the parameter :{missing[0]}, but no input of that name has a value")
    refuse_unused(inputs, names)
    ctx.note(target=_target(ctx, inputs))
    require_extra("psycopg", "postgres")
    from chordal_workers.adapters.postgres import transaction

    request = transaction.SqlRequest(ctx, options, inputs)
    return request.read(statements) if options.read_only else request.write(statements)


@postgres_step.probe(fences=True)
def find_receipt(ctx: Context, **inputs: Any) -> ProbeResult:
    require_extra("psycopg", "postgres")
    from chordal_workers.adapters.postgres import transaction

    return transaction.SqlRequest(ctx, PostgresOptions.read(ctx.config), inputs).probe()


@postgres_step.target
def _target(ctx: Context, inputs: Mapping[str, Any]) -> str:
    resource = PostgresOptions.read(ctx.config).resource_in(ctx)
    if resource.uri is None:
        return f"PostgreSQL resource {resource.id}"
    uri = split_uri(resource.uri, "postgresql", "postgres", one_host=False)
    return f"{uri.scheme}://{uri.netloc}{uri.path}"
