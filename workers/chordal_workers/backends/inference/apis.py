"""The two wire formats: OpenAI's chat completions and Anthropic's messages."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, get_args
from urllib.parse import SplitResult, parse_qs, quote

import msgspec

from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.http_client import credential_header, split_http_uri
from chordal_workers.backends.inference.prompt import Attachment, Prompt, Schema, strict

Structure = Literal["schema", "json", "none"]
"""What the server is asked to enforce: the answer's schema, only that it is JSON, or nothing."""

# Servers that speak OpenAI's format have their own words for an answer that ended by itself.
_WHOLE = {"stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete"}
_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_AZURE_SERVERLESS = ".models.ai.azure.com"
"""These endpoints are plain compatible servers."""
_JSON_WEB_TOKEN = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]+")


class ModelOptions(msgspec.Struct, rename="camel"):
    """What to ask the model for: the resource's properties, with the node's config laid over them."""

    model: str
    max_tokens: Annotated[int, msgspec.Meta(gt=0)] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    structured_output: Structure = "schema"


class ModelRequest(NamedTuple):
    url: str
    headers: dict[str, str]
    body: dict[str, Any]


class ModelAnswer(NamedTuple):
    model: str
    text: str
    stopped: str | None
    """Why the answer is not whole, if it is not."""
    usage: dict[str, Any]


class ModelApi(NamedTuple):
    request: Callable[[ResolvedResource, ModelOptions, Prompt], ModelRequest]
    structures: Callable[[Schema], dict[Structure, dict[str, Any]]]
    """What each structure that it has adds to the request's body."""
    answer: Callable[[dict[str, Any]], ModelAnswer]

    def requests(
        self, resource: ResolvedResource, options: ModelOptions, prompt: Prompt
    ) -> list[ModelRequest]:
        """The ways to ask, the best first. Which of them a server takes depends on the model."""
        plain = self.request(resource, options, prompt)
        added = self.structures(prompt.schema) if prompt.schema else {}
        names = get_args(Structure)
        allowed = names[names.index(options.structured_output) :]
        return [*(plain._replace(body=plain.body | added[name]) for name in allowed if name in added), plain]


def api_of(resource: ResolvedResource) -> ModelApi:
    provider = (resource.provider or "").lower()
    api = resource.properties.get("api", "anthropic" if provider == "anthropic" else "openai")
    if api not in _APIS:
        raise bad_input(f"resource {resource.id!r}: property 'api' must be openai or anthropic, not {api!r}")
    # Another provider's key must never go to a default address.
    if resource.uri is None and provider != api:
        raise bad_input(f"resource {resource.id!r} needs a uri, unless its provider is openai or anthropic")
    return _APIS[api]


def _openai_request(resource: ResolvedResource, options: ModelOptions, prompt: Prompt) -> ModelRequest:
    uri = split_http_uri(resource.uri or "https://api.openai.com/v1")
    provider, version = (resource.provider or "").lower(), parse_qs(uri.query).get("api-version", [""])[0]
    host = uri.hostname or ""
    azure = provider.startswith("azure") or bool(version) or host.endswith(_AZURE_HOSTS)
    azure = azure and not host.endswith(_AZURE_SERVERLESS)
    base = uri.path.rstrip("/").removesuffix("/chat/completions")
    if azure and base in ("", "/openai"):
        deployment = quote(options.model, safe="")
        base = f"/openai/deployments/{deployment}" if version[:1].isdigit() else "/openai/v1"
    texts = [part for part in prompt.parts if isinstance(part, str)]
    content = "\n\n".join(texts) if texts == prompt.parts else list(map(_openai_part, prompt.parts))
    system = [{"role": "system", "content": prompt.system}] if prompt.system else []
    # OpenAI's newer models refuse `max_tokens`, while many compatible servers know nothing else.
    if azure:
        is_newer = not version or version >= "2024-09"
    else:
        is_newer = provider == "openai" or host == "api.openai.com"
    body = {
        "model": options.model,
        "messages": [*system, {"role": "user", "content": content}],
        "max_completion_tokens" if is_newer else "max_tokens": options.max_tokens,
        "temperature": options.temperature,
    }
    # Azure takes its own keys in a header of their own, and Entra ID's tokens as bearer tokens.
    is_azure_key = azure and not _JSON_WEB_TOKEN.fullmatch((resource.credential or "").strip())
    headers = credential_header(resource, "header:api-key" if is_azure_key else "bearer")
    return _request(uri, f"{base}/chat/completions", headers, body)


def _openai_structures(schema: Schema) -> dict[Structure, dict[str, Any]]:
    enforced = strict(schema)
    named = {"name": "answer", "schema": enforced or schema, "strict": enforced is not None}
    return {
        "schema": {"response_format": {"type": "json_schema", "json_schema": named}},
        "json": {"response_format": {"type": "json_object"}},
    }


def _openai_part(part: str | Attachment) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:{part.media_type};base64,{part.base64}"
    if part.media_type == "application/pdf":
        return {"type": "file", "file": {"filename": f"{part.name}.pdf", "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


def _openai_answer(reply: dict[str, Any]) -> ModelAnswer:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    message = choice.get("message") or {}  # Azure leaves out one that it has filtered.
    content = message.get("content") or []
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    refused = message.get("refusal") or any(block["type"] == "refusal" for block in blocks)
    reason = "refusal" if refused else "error" if choice.get("error") else choice.get("finish_reason")
    tokens = {"input_tokens": usage.get("prompt_tokens"), "output_tokens": usage.get("completion_tokens")}
    return ModelAnswer(reply["model"], _text(blocks), _unless_whole(reason), tokens)


def _anthropic_request(resource: ResolvedResource, options: ModelOptions, prompt: Prompt) -> ModelRequest:
    uri = split_http_uri(resource.uri or "https://api.anthropic.com")
    base = uri.path.rstrip("/").removesuffix("/messages").removesuffix("/v1")
    body = {
        "model": options.model,
        "max_tokens": options.max_tokens or 4096,
        "system": prompt.system or None,
        "messages": [{"role": "user", "content": list(map(_anthropic_part, prompt.parts))}],
        "temperature": options.temperature,
    }
    headers = {"anthropic-version": "2023-06-01", **credential_header(resource, "header:x-api-key")}
    return _request(uri, f"{base}/v1/messages", headers, body)


def _anthropic_structures(schema: Schema) -> dict[Structure, dict[str, Any]]:
    if (enforced := strict(schema)) is None:
        return {}
    return {"schema": {"output_config": {"format": {"type": "json_schema", "schema": enforced}}}}


def _anthropic_part(part: str | Attachment) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = "document" if part.media_type == "application/pdf" else "image"
    return {"type": kind, "source": {"type": "base64", "media_type": part.media_type, "data": part.base64}}


def _anthropic_answer(reply: dict[str, Any]) -> ModelAnswer:
    usage = reply.get("usage") or {}
    tokens = {name: usage.get(name) for name in ("input_tokens", "output_tokens")}
    text = _text(reply["content"])
    return ModelAnswer(reply["model"], text, _unless_whole(reply.get("stop_reason")), tokens)


def _text(blocks: list[dict[str, Any]]) -> str:
    """The answer, without the model's thinking."""
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def _unless_whole(reason: str | None) -> str | None:
    if not reason:
        return "none was given"
    return None if reason.lower() in _WHOLE else reason


def _request(uri: SplitResult, path: str, headers: dict[str, str], body: dict[str, Any]) -> ModelRequest:
    given = {name: value for name, value in body.items() if value is not None}
    return ModelRequest(uri._replace(path=path, fragment="").geturl(), headers, given)


_APIS = {
    "openai": ModelApi(_openai_request, _openai_structures, _openai_answer),
    "anthropic": ModelApi(_anthropic_request, _anthropic_structures, _anthropic_answer),
}
