"""`chordal.postgres` and its probe. psycopg is imported only when one of them runs."""

from collections.abc import Mapping
from typing import Any

from chordal_shared.model.plan import Node
from chordal_shared.steps.context import Context
from chordal_shared.steps.definition import step
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting, Indeterminate
from chordal_workers.adapters.options import check_outputs, refuse_unused, require_extra, split_uri
from chordal_workers.adapters.outcomes import bad_input
from chordal_workers.adapters.postgres.options import PostgresOptions
from chordal_workers.adapters.postgres.statements import parse


@step("chordal.postgres", contract=PostgresOptions.contract_for)
def postgres_step(ctx: Context, **inputs: Any) -> dict[str, Any]:
    options = PostgresOptions.read(ctx.config)
    check_outputs(ctx, "rows", "rowCount")
    statements = parse(options.sql)
    names = {name for statement in statements for name in statement.names}
    if missing := sorted(names - inputs.keys()):
        raise bad_input(f"'sql' has the parameter :{missing[0]}, but no input of that name has a value")
    refuse_unused(inputs, names)
    ctx.note(target=_target(ctx, inputs))
    require_extra("psycopg", "postgres")
    from chordal_workers.adapters.postgres import transaction

    return (transaction.read if options.read_only else transaction.write)(ctx, options, statements, inputs)


@postgres_step.probe(fences=True)
def find_receipt(ctx: Context, **inputs: Any) -> Committed | Absent | Conflicting | Indeterminate:
    require_extra("psycopg", "postgres")
    from chordal_workers.adapters.postgres import transaction

    return transaction.probe(ctx, PostgresOptions.read(ctx.config), inputs)


@postgres_step.target
def _target(ctx: Context, inputs: Mapping[str, Any]) -> str:
    resource = PostgresOptions.read(ctx.config).resource_in(ctx)
    if resource.uri is None:
        return f"PostgreSQL resource {resource.id}"
    uri = split_uri(resource.uri, "postgresql", "postgres", one_host=False)
    return f"{uri.scheme}://{uri.netloc}{uri.path}"


@postgres_step.check
def _check(node: Node) -> None:
    parse(PostgresOptions.read(node.config).sql)
