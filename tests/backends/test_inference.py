"""Against loopback stand-ins that answer as the providers document. No real model is asked."""

import base64
import json

import pytest

from chordal import File, Folder, Workflow
from chordal_shared.errors import StepError
from chordal_shared.model.plan import Artifact, Resource
from chordal_shared.steps.registry import Registry
from chordal_workers.backends.inference.apis import api_of
from support.performing import outputs_of, perform
from support.remotes import http_server
from support.typed import Stage

KEY = "open sesame, model"
PORTS = {"category": "string", "confidence": "number", "due?": "date"}
GOOD = {"category": "bill", "confidence": 0.9}
STRICT = {
    "type": "object",
    "properties": {
        "category": {"type": "string"},
        "confidence": {"type": "number"},
        "due": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    },
    "required": ["category", "confidence", "due"],
    "additionalProperties": False,
}
PDF = base64.b64encode(b"%PDF-1.7").decode()
both = pytest.mark.parametrize("provider", ["openai", "anthropic"])


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("MODEL_KEY", KEY)


def saying(provider, text, *, cut=False):
    if provider == "openai":
        choice = {
            "message": {"role": "assistant", "content": text},
            "finish_reason": "length" if cut else "stop",
        }
        return 200, {
            "model": "m-2027",
            "choices": [choice],
            "usage": {"prompt_tokens": 9, "completion_tokens": 4},
        }
    content = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": text}]
    usage = {"input_tokens": 9, "output_tokens": 4}
    return 200, {
        "model": "m-2027",
        "content": content,
        "stop_reason": "max_tokens" if cut else "end_turn",
        "usage": usage,
    }


def model(provider, uri, **more):
    properties = {"model": "m", "maxTokens": "50", "temperature": "0", **more}
    return Resource(
        "brain", "model", provider=provider, uri=uri, properties=properties, credential_ref="MODEL_KEY"
    )


def ask(provider, reply, inputs=None, *, path="/v1", properties=None, **options):
    with http_server(reply if callable(reply) else lambda _: reply) as server:
        resources = [model(provider, server.url + path, **(properties or {}))]
        report = perform(
            "chordal.inference",
            inputs or {"text": "pay me"},
            resources=resources,
            **{"outputs": PORTS, **options},
        )
    return report, server.requests


@both
@pytest.mark.parametrize("wrapper", ["{}", "```json\n{}\n```"])
def test_the_answer_fills_the_ports_and_the_answering_model_is_recorded(provider, wrapper):
    report, _ = ask(
        provider, saying(provider, wrapper.format(json.dumps({**GOOD, "due": None, "unasked": 1})))
    )
    assert outputs_of(report) == GOOD
    assert (report.facts["model"], report.facts["requested_model"]) == ("m-2027", "m")
    assert report.facts["usage"] == {"input_tokens": 9, "output_tokens": 4}
    assert report.charges == {"input_tokens": 9, "output_tokens": 4, "tokens": 13}


def test_the_openai_request_has_the_documented_shape():
    _, [request] = ask("openai", saying("openai", "{}"), config={"systemPrompt": "Sort it."})
    body = json.loads(request.body)
    system, user = body.pop("messages")
    assert (request.path, request.headers["authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert body == {
        "model": "m",
        "max_completion_tokens": 50,
        "temperature": 0,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": STRICT, "strict": True},
        },
    }
    assert (
        system["content"].startswith("Sort it.")
        and '"required":["category","confidence"]' in system["content"]
    )
    assert user == {"role": "user", "content": '{"text":"pay me"}'}


def test_the_anthropic_request_has_the_documented_shape_with_files_and_artifacts(tmp_path):
    (tmp_path / "kinds.txt").write_text("bill")
    artifacts = [(Artifact("kinds", "config", uri=str(tmp_path / "kinds.txt")), "in")]
    _, [request] = ask(
        "anthropic", saying("anthropic", "{}"), {"scan": PDF}, ports={"scan": "binary"}, artifacts=artifacts
    )
    body, headers = json.loads(request.body), request.headers
    assert (request.path, headers["x-api-key"], headers["anthropic-version"]) == (
        "/v1/messages",
        KEY,
        "2023-06-01",
    )
    assert (body["max_tokens"], "schema" in body["system"]) == (50, True)
    assert body["system"].split("\n\n")[-1].startswith("Answer with one JSON object")
    assert body["output_config"] == {"format": {"type": "json_schema", "schema": STRICT}}
    assert body["messages"][0]["content"] == [
        {"type": "text", "text": "scan:"},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}},
        {"type": "text", "text": '{"kinds":"bill"}'},
    ]


@both
def test_one_string_port_takes_plain_text_unless_it_was_cut_short(provider):
    whole, _ = ask(provider, saying(provider, "A bill."), outputs={"summary": "string"})
    cut, _ = ask(provider, saying(provider, "A bi", cut=True), outputs={"summary": "string"})
    assert (outputs_of(whole), cut.ending) == ({"summary": "A bill."}, "unusable")


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (saying("openai", "Sure!"), "'Sure!' is not JSON"),
        (saying("openai", '{"category": "bill"}'), "no value for the output 'confidence'"),
        (
            saying("openai", '{"category": "bill", "confidence": null}'),
            "no value for the output 'confidence'",
        ),
        (saying("openai", '{"category": "bill", "confidence": "high"}'), "'high' is not a number"),
        ((200, b"<html>Sign in</html>"), "not a model's answer"),
    ],
)
def test_an_answer_that_does_not_fit_the_ports_is_unusable(reply, words):
    report, _ = ask("openai", reply)
    assert report.ending == "unusable" and words in report.failure.message


@pytest.mark.parametrize(
    ("status", "ending", "error_class"),
    [
        (307, "declined", "internal"),
        (401, "declined", "unauthorized"),
        (429, "declined", "rate_limit"),
        (529, "declined", "unavailable"),
        (500, "raised", "internal"),
    ],
)
def test_an_error_status_is_classed_and_does_not_repeat_the_key(status, ending, error_class):
    reply = status, {"error": {"message": f"bad key {KEY}"}}, {"retry-after": "7", "location": "/elsewhere"}
    report, requests = ask("anthropic", reply)
    failure = report.failure
    assert (report.ending, failure.error_class, failure.retry_after, len(requests)) == (
        ending,
        error_class,
        7,
        1,
    )
    assert "bad key ***" in failure.message


def ending_with(provider, reason):
    _, reply = saying(provider, "A bill.")
    if provider == "openai":
        reply["choices"][0]["finish_reason"] = reason
    else:
        reply["stop_reason"] = reason
    return ask(provider, (200, reply), outputs={"summary": "string"})[0]


@both
@pytest.mark.parametrize(
    "reason", ["error", "abort", "repetition", "model_length", "function_call", "pause_turn", "new", "", None]
)
def test_an_answer_is_whole_only_with_a_known_good_ending(provider, reason):
    report = ending_with(provider, reason)
    assert report.ending == "unusable" and "did not finish" in report.failure.message


@pytest.mark.parametrize("reason", ["stop", "STOP", "eos", "eos_token", "stop_sequence"])
def test_compatible_servers_have_their_own_good_endings(reason):
    assert outputs_of(ending_with("openai", reason)) == {"summary": "A bill."}


def test_content_may_be_a_list_of_parts():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    parts = [thinking, {"type": "text", "text": "A "}, {"type": "text", "text": "bill."}]
    said, refused = (
        ask("mistral", saying("openai", content), outputs={"summary": "string"})[0]
        for content in (parts, [*parts, {"type": "refusal", "refusal": "No."}])
    )
    assert (outputs_of(said), refused.ending) == ({"summary": "A bill."}, "unusable")


NEW, OLD = "?api-version=2024-10-21", "?api-version=2024-06-01"


@pytest.mark.parametrize(
    ("provider", "path", "sent_to", "limit"),
    [
        ("azure", "", "/openai/v1/chat/completions", "max_completion_tokens"),
        ("azure-openai", "/openai/v1/", "/openai/v1/chat/completions", "max_completion_tokens"),
        ("azure", f"/{NEW}", f"/openai/deployments/m/chat/completions{NEW}", "max_completion_tokens"),
        (
            "openai",
            f"/openai/deployments/d{OLD}",
            f"/openai/deployments/d/chat/completions{OLD}",
            "max_tokens",
        ),
        (
            "azure",
            f"/openai/deployments/d/chat/completions{NEW}",
            f"/openai/deployments/d/chat/completions{NEW}",
            "max_completion_tokens",
        ),
    ],
)
def test_azure_is_asked_at_its_own_paths_with_its_own_header(provider, path, sent_to, limit):
    _, [request] = ask(provider, saying("openai", "{}"), path=path)
    assert (request.path, request.headers["api-key"], request.headers["authorization"]) == (
        sent_to,
        KEY,
        None,
    )
    assert [name for name in json.loads(request.body) if name.startswith("max_")] == [limit]


def test_azure_gets_a_bearer_token_from_entra_or_where_the_resource_says_so(monkeypatch):
    _, [stated] = ask("azure", saying("openai", "{}"), properties={"auth": "bearer"})
    token = ".".join([base64.urlsafe_b64encode(b'{"a": 12}').decode()] * 3)
    monkeypatch.setenv("MODEL_KEY", token)
    _, [entra] = ask("azure", saying("openai", "{}"))
    assert [each.headers["authorization"] for each in (stated, entra)] == [f"Bearer {KEY}", f"Bearer {token}"]


def test_a_query_stays_after_the_path():
    _, [request] = ask("anthropic", saying("anthropic", "{}"), path="/gateway?team=a")
    assert request.path == "/gateway/v1/messages?team=a"


def structure_of(request):
    body = json.loads(request.body)
    return (body.get("response_format") or body.get("output_config", {}).get("format") or {}).get("type")


@pytest.mark.parametrize(
    ("api", "takes", "complaint", "asked"),
    [
        ("openai", "json_schema", "'response_format.type' must be 'json_schema' or 'text'", ["json_schema"]),
        (
            "openai",
            "json_object",
            "This response_format type is unavailable now",
            ["json_schema", "json_object"],
        ),
        ("openai", None, "Invalid parameter: 'response_format'", ["json_schema", "json_object", None]),
        ("anthropic", None, "output_config: Extra inputs are not permitted", ["json_schema", None]),
    ],
)
def test_a_model_gets_the_strongest_structure_that_it_takes(api, takes, complaint, asked):
    def server(request):
        if structure_of(request) in (takes, None):
            return saying(api, json.dumps(GOOD))
        return 400, {"error": {"message": complaint}}

    report, requests = ask(api, server)
    assert (outputs_of(report), list(map(structure_of, requests))) == (GOOD, asked)


@pytest.mark.parametrize(("setting", "asked"), [("json", "json_object"), ("none", None)])
def test_a_resource_can_name_the_structure_and_another_refusal_is_final(setting, asked):
    report, [request] = ask("openai", (400, {"error": "too long"}), properties={"structuredOutput": setting})
    assert (report.ending, structure_of(request)) == ("declined", asked)


@pytest.mark.parametrize("kind", ["json", "map<string,number>", "array<json>", "Invoice", "binary"])
def test_a_port_that_a_strict_schema_cannot_describe_is_not_forced_into_one(kind):
    options = {"outputs": {"found": kind}}
    _, [openai], _, [anthropic] = *ask("openai", 401, **options), *ask("anthropic", 401, **options)
    assert json.loads(openai.body)["response_format"]["json_schema"]["strict"] is False
    assert structure_of(anthropic) is None


@pytest.mark.parametrize(
    ("headers", "delay"),
    [({"retry-after-ms": "250", "retry-after": "1"}, 0.25), ({"retry-after": "999999999"}, 86_400)],
)
def test_the_wait_that_a_provider_asks_for_is_exact_and_bounded(headers, delay):
    failure = ask("openai", (429, {"error": {"code": "rate_limit_exceeded"}}, headers))[0].failure
    assert (failure.error_class, failure.retry_after) == ("rate_limit", delay)


@pytest.mark.parametrize(("status", "kind"), [(429, "insufficient_quota"), (402, "billing_error")])
def test_an_account_with_no_credit_is_not_a_rate_limit(status, kind):
    failure = ask("openai", (status, {"error": {"type": kind}}, {"retry-after": "1"}))[0].failure
    assert (failure.error_class, failure.retry_after, failure.structural) == ("unauthorized", None, True)


def test_a_dropped_connection_leaves_the_effect_unknown():
    report, _ = ask("openai", None)
    assert (report.ending, report.failure.error_class) == ("raised", "unavailable")


def test_a_key_for_another_provider_has_no_default_address():
    with pytest.raises(StepError, match="needs a uri"):
        api_of(model("mistral", None))


def test_a_node_without_a_model_is_declined():
    assert perform("chordal.inference", {"text": "hi"}).failure.code == "HX-4102"


def ask_about(tmp_path, kind, value):
    """Runs a node whose one input has this type, and returns the run and the requests."""

    class Serving(Stage):
        def serve(self, flow):
            self.registry = Registry(allow=["*"])

    with http_server(lambda _: saying("openai", "Yes.")) as server:
        flow = Workflow("files")
        brain = flow.resource("brain", "model", uri=server.url, properties={"model": "m"})
        given = flow.source("start", outputs={"given": kind})["given"]
        flow.inference("ask", model=brain, inputs={"given": given}, outputs=["text"])
        return Serving(store=str(tmp_path / "store")).submit(flow, given=value), server.requests


@pytest.mark.parametrize("kind", ["file", "array<file>"])
def test_a_model_is_sent_a_file_s_content_and_not_its_place(tmp_path, kind):
    (path := tmp_path / "bill.txt").write_text("pay me")
    run, [request] = ask_about(tmp_path, kind, File(path) if kind == "file" else [File(path)])
    sent = json.loads(json.loads(request.body)["messages"][0]["content"])
    assert sent == {"given" if kind == "file" else "given/bill.txt": "pay me"}
    assert run.status().outcome == "succeeded"


def test_a_folder_is_not_sent_to_a_model(tmp_path):
    (path := tmp_path / "bills").mkdir()
    run, requests = ask_about(tmp_path, "folder", Folder(path))
    assert ("a model takes a file" in run.status().errors[0]["message"], requests) == (True, [])
