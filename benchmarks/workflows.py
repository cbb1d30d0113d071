"""The benchmarks' workflows, as HarnessXML. Each has one output, `result`."""


def _document(name: str, nodes: list[str], edges: list[str], last: str) -> bytes:
    sink = '<node id="end" type="sink"><inputs><input name="result" type="integer"/></inputs></node>'
    edges = [*edges, _data(last, "end", "result")]
    return (
        f'<harness xmlns="https://harnessxml.com/spec/1.0" id="{name}" specVersion="1.0">'
        f"<nodes>{''.join(nodes)}{sink}</nodes><edges>{''.join(edges)}</edges></harness>"
    ).encode()


def _port(name: str, value: object = None, kind: str = "integer") -> str:
    return f'<input name="{name}" type="{kind}"' + ("/>" if value is None else f' value="{value}"/>')


def _task(name: str, impl: str, inputs: str, idempotent: bool = True, extension: str = "") -> str:
    return (
        f'<node id="{name}" type="task" impl="{impl}" idempotent="{str(idempotent).lower()}">'
        f'<inputs>{inputs}</inputs><outputs><output name="sum" type="integer"/></outputs>{extension}</node>'
    )


def _add(name: str, x: object, y: object, idempotent: bool = True) -> str:
    return _task(name, "bench.add", _port("x", x) + _port("y", y), idempotent)


def _data(source: str, target: str, port: str, output: str = "sum") -> str:
    return f'<edge from="{source}" to="{target}" type="data" fromPort="{output}" toPort="{port}"/>'


def _source(port: str, kind: str) -> str:
    return f'<node id="start" type="source"><outputs><output name="{port}" type="{kind}"/></outputs></node>'


def chain(n: int) -> bytes:
    nodes = [_add(f"n{i}", None if i else 0, 1) for i in range(n)]
    return _document("chain", nodes, [_data(f"n{i}", f"n{i + 1}", "x") for i in range(n - 1)], f"n{n - 1}")


def fan_of_nodes(n: int) -> bytes:
    nodes = [_add("root", 0, 1), *(_add(f"n{i}", None, i) for i in range(n))]
    nodes.append(_task("total", "bench.total", "".join(_port(f"v{i}") for i in range(n))))
    edges = [_data("root", f"n{i}", "x") + _data(f"n{i}", "total", f"v{i}") for i in range(n)]
    return _document("fan", nodes, edges, "total")


def fan_as_loop(
    n: int, *, idempotent: bool = True, impl: str = "bench.add", limit: int | None = None
) -> bytes:
    """Takes the input `items`. `impl` is the loop's step, and `limit` how many of those may run at once."""
    limited = f'<c:limit name="bank" concurrency="{limit}"/>'
    extension = f'<extension namespace="urn:chordal:1" xmlns:c="urn:chordal:1">{limited}</extension>'
    array = "array&lt;integer&gt;"
    loop = (
        f'<node id="each" type="loop"><outputs><output name="sum" type="{array}"/></outputs>'
        f'<loop kind="forEach" over="${{start.items}}" maxIterations="{n + 1}" maxConcurrency="{n + 1}">'
        '<body ref="add"/></loop></node>'
    )
    total = _task("total", "bench.total", _port("values", kind=array), idempotent)
    nodes = [
        _source("items", array),
        _add("root", 0, 1, idempotent),
        loop,
        _task("add", impl, _port("x") + _port("y", "${item}"), idempotent, extension if limit else ""),
        total,
    ]
    return _document("fan", nodes, [_data("root", "add", "x"), _data("each", "total", "values")], "total")


def diamond() -> bytes:
    """Takes the input `x`."""
    nodes = [_source("x", "integer"), _add("a", None, 1), _add("b", None, 1), _add("c", None, 2)]
    nodes.append(_task("total", "bench.total", _port("b") + _port("c")))
    edges = [_data("start", "a", "x", "x"), _data("a", "b", "x"), _data("a", "c", "x")]
    return _document("diamond", nodes, [*edges, _data("b", "total", "b"), _data("c", "total", "c")], "total")
