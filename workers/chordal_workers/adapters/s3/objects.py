"""A conditional PUT that marks the object with its idempotency key, and the look-up that reads the mark."""

import base64
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakSet

import botocore.config
import botocore.session
from botocore import exceptions

from chordal_shared import identities
from chordal_shared.errors import EffectUnknown
from chordal_shared.steps.context import Context
from chordal_shared.steps.resources import ResolvedResource
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting
from chordal_workers.adapters.errors import bad_input, nothing_done
from chordal_workers.adapters.pool import Pool, key_of, most_connections

_NOT_SENT = (
    exceptions.EndpointConnectionError,
    exceptions.ConnectTimeoutError,
    exceptions.ProxyConnectionError,
)
_CLASSES = {401: "unauthorized", 403: "unauthorized", 404: "not_found", 429: "rate_limit"}
# By S3's error codes. Each says that the request was turned away, whatever its status.
_REFUSALS = {
    **dict.fromkeys(("ConditionalRequestConflict", "OperationAborted"), "transient"),
    **dict.fromkeys(("IncompleteBody", "BadDigest"), "transient"),
    **dict.fromkeys(("ExpiredToken", "InvalidToken", "TokenRefreshRequired"), "unauthorized"),
    "RequestTimeout": "timeout",
    "SlowDown": "rate_limit",
    "NotImplemented": "invalid_input",
}
_MOST_CONNECTIONS = 32
_session = functools.cache(botocore.session.get_session)
_making_client = threading.Lock()
_used = WeakSet[Any]()
_pool = Pool[Any](lambda client: client.close(), idle_seconds=4.0)


class Put(NamedTuple):
    bucket: str
    name: str
    data: bytes
    media_type: str
    key: str
    replaces: str | None
    """The ETag of the object to overwrite. With none, the name must be free."""

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.name}"

    @property
    def mark(self) -> dict[str, str]:
        return {"chordal-key": self.key, "chordal-digest": identities.digest(self.data)}

    def outputs(self, reply: dict[str, Any]) -> dict[str, Any]:
        digest = self.mark["chordal-digest"]
        return {"uri": self.uri, "etag": reply["ETag"].strip('"'), "digest": digest, "size": len(self.data)}


@contextmanager
def connect(ctx: Context, resource: ResolvedResource, timeout: float) -> Iterator[Any]:
    """Lends a client. Each has one connection, so a PUT goes where its look-up has just been answered."""
    key = key_of(resource, timeout)
    with _pool.turn(ctx, key, most_connections(resource, _MOST_CONNECTIONS)):
        with _making_client:
            client = _pool.take(key) or _new_client(resource, timeout)
        try:
            yield client
        except BaseException:
            _pool.close(client)
            raise
        _used.add(client)
        _pool.give_back(key, client)


def _new_client(resource: ResolvedResource, timeout: float) -> Any:
    config = botocore.config.Config(
        # A retry inside botocore would hide a lost reply behind a later refusal.
        retries={"total_max_attempts": 1},
        connect_timeout=timeout,
        read_timeout=timeout,
        request_checksum_calculation="when_required",
    )
    try:
        return _session().create_client(
            "s3",
            region_name=resource.properties.get("region"),
            endpoint_url=resource.properties.get("endpoint"),
            verify=resource.properties.get("caFile"),
            config=config,
            **_keys(resource),
        )
    except (ValueError, exceptions.BotoCoreError) as error:
        raise bad_input(f"resource {resource.id!r}: {error}") from None


def put(client: Any, request: Put, before_sending: Callable[[], None]) -> dict[str, Any]:
    # Some compatible stores ignore a PUT's condition. If the store refuses the look-up, the PUT will say why.
    with _not_sent(request, exceptions.BotoCoreError), suppress(exceptions.ClientError):
        if outputs := _unless_free(client, request):
            return outputs
    before_sending()
    try:
        return request.outputs(_send(client, request))
    except exceptions.ClientError as error:
        # The code alone, since the text of an authentication error can quote the access key.
        status, code = _status(error), error.response["Error"].get("Code")
    message = f"PUT {request.uri} answered {status} {code}"
    if status == 412:
        if outputs := _unless_free(client, request):
            return outputs
        raise nothing_done(f"{request.uri} changed while it was being written", "transient")
    if code not in _REFUSALS and (status >= 500 or status == 409):
        raise EffectUnknown(message, error_class="transient")
    raise nothing_done(message, _REFUSALS.get(code) or _CLASSES.get(status, "invalid_input"))


def look_up(client: Any, request: Put) -> Committed | Absent | Conflicting:
    try:
        found = _head(client, request)
    except exceptions.ClientError as error:
        if _status(error) != 404:
            raise
        return Absent() if request.replaces is None else Conflicting(f"{request.uri} has been deleted")
    metadata = {name.lower(): value for name, value in found["Metadata"].items()}
    if request.mark.items() <= metadata.items():
        return Committed(request.outputs(found))
    if found["ETag"].strip('"') == request.replaces:
        return Absent()
    return Conflicting(f"{request.uri} holds an object that this operation did not write")


def _head(client: Any, request: Put) -> Any:
    """Asks once more if the connection was closed, as a store does to one that has been idle."""
    if client in _used:
        with suppress(exceptions.ConnectionClosedError):
            return client.head_object(Bucket=request.bucket, Key=request.name)
    return client.head_object(Bucket=request.bucket, Key=request.name)


def _send(client: Any, request: Put) -> Any:
    condition = {"IfNoneMatch": "*"} if request.replaces is None else {"IfMatch": f'"{request.replaces}"'}
    md5 = hashlib.md5(request.data, usedforsecurity=False).digest()
    try:
        with _not_sent(request, *_NOT_SENT):
            return client.put_object(
                Bucket=request.bucket,
                Key=request.name,
                Body=request.data,
                ContentType=request.media_type,
                ContentMD5=base64.b64encode(md5).decode(),
                Metadata=request.mark,
                **condition,
            )
    except exceptions.BotoCoreError as error:
        raise EffectUnknown(f"PUT {request.uri} got no answer: {error}", error_class="transient") from None


@contextmanager
def _not_sent(request: Put, *errors: type[Exception]) -> Iterator[None]:
    """Turns these errors, and those of making a request ready, into failures that did nothing."""
    try:
        yield
    except exceptions.ParamValidationError as error:
        raise bad_input(f"{request.uri}: {error}") from None
    except exceptions.NoCredentialsError:
        raise nothing_done(
            "the resource has no credential, and the worker none for AWS", "unauthorized"
        ) from None
    except errors as error:
        raise nothing_done(f"PUT {request.uri} was not sent: {error}", "unavailable") from None


def _unless_free(client: Any, request: Put) -> dict[str, Any] | None:
    """The outputs if the object is ours, or None if it may be written. Raises if it is another's."""
    verdict = look_up(client, request)
    if isinstance(verdict, Conflicting):
        raise nothing_done(verdict.detail, "invalid_input")
    return dict(verdict.outputs) if isinstance(verdict, Committed) else None


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _keys(resource: ResolvedResource) -> dict[str, str]:
    if resource.credential is None:
        return {}
    secret = resource.credential.strip()
    parts = secret.split(":", 2)
    if len(parts) < 2 or not all(parts) or not (secret.isascii() and secret.isprintable()):
        raise bad_input(
            f"the credential of resource {resource.id!r} must be KEY_ID:SECRET or KEY_ID:SECRET:TOKEN"
        )
    return dict(zip(("aws_access_key_id", "aws_secret_access_key", "aws_session_token"), parts, strict=False))
