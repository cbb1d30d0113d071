import re

from chordal import Expr, Workflow
from chordal.evidence.sealing import seal
from chordal.web.api import ENDPOINTS

API = "/api/v1"


def test_the_description_has_every_route_and_each_of_its_operations_is_served(site):
    document = site.get(f"{API}/openapi.json")
    schemas = document["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/([^']+)'", str(document))) <= schemas.keys()
    assert {path.replace("{run_id}", "ID") for path in document["paths"]} == ENDPOINTS.keys()

    for path, operations in document["paths"].items():
        url = API + path.format(run_id="none")
        for method in ("get", "post"):
            given = {"params" if method == "get" else "json": {"surplus": "1"}}
            reply = site.http.request(method, url, **given)
            if method not in operations:
                assert reply.status_code == 405, (method, path)
                continue
            operation, message = operations[method], reply.json()["error"]["message"]
            required = [
                one["name"] for one in operation["parameters"] if one["required"] and one["in"] == "query"
            ]
            if body := operation.get("requestBody"):
                name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                required = schemas[name].get("required", [])
            assert operation["summary"]
            assert (reply.status_code, "unknown field `surplus`" in message) == (400, True), path
            assert re.findall(r"missing field `(\w+)`", message) == required


def test_a_body_is_not_coerced(site):
    error = site.post(f"{API}/runs/none/cancel", 400, compensate="false")["error"]
    assert "$.compensate" in error["message"]


def test_items_come_in_pages_live_or_sealed(site, fleet, run_id):
    flow = Workflow("sellers")
    body = flow.wait("rest", 0, when=Expr("1 / item.n > 0"))
    rows = [{"id": f"s/{number}", "n": number % 2} for number in range(5)]
    rows_in = flow.source("start", outputs={"rows": "array"})["rows"]
    flow.for_each("each", rows_in, body, max_iterations=9, key="id", ordered_by="n", max_failures=9)
    assert fleet.client.submit(flow, {"rows": rows}, run_id).wait(30).outcome == "succeeded"
    at = f"{API}/runs/{run_id}"

    for _ in ("live", "sealed"):
        first = site.get(f"{at}/items", node="rest", failed="true", limit=2)
        rest = site.get(f"{at}/items", node="rest", failed="true", start=first["next"])
        assert ([item["item"] for item in first["items"] + rest["items"]], rest["next"]) == (rows[::2], None)
        assert site.get(f"{at}/states")["each"]["counts"] == {"FAILED": 3, "SUCCEEDED": 2}
        assert site.get(f"{at}/members", of="each")["operations"][1]["operation"] == "each[=s%2F1]/rest"
        seal(fleet.client.engine, run_id)
    assert site.http.get(f"{at}/items", params={"node": "start"}).status_code == 404

    fleet.client.run(run_id).erase("asked to")
    assert site.http.get(f"{at}/items", params={"node": "rest"}).json()["error"]["code"] == "CH-1171"
    assert site.get(f"{at}/states")["each"]["counts"] == {"FAILED": 3, "SUCCEEDED": 2}
