"""`chordal.smtp`. It has no probe, because SMTP has no way to ask."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import msgspec

from chordal_shared.model.attempt import Contract
from chordal_shared.steps.context import Context
from chordal_workers.adapters.options import StepOptions, builtin_step, refuse_unused, split_uri


class SmtpOptions(StepOptions, kw_only=True):
    sender: str | None = msgspec.field(default=None, name="from")
    to: str | None = None
    subject: str | None = None
    timeout: timedelta = timedelta(seconds=60)
    accept_timeout: timedelta = timedelta(minutes=10)

    @property
    def contract(self) -> Contract:
        return Contract(idempotent=False)

    def fields(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given = [("from", self.sender), ("to", self.to), ("subject", self.subject), *inputs.items()]
        return {name: value for name, value in given if value is not None}


@builtin_step("chordal.smtp", SmtpOptions, threaded=True)
def smtp_step(ctx: Context, **inputs: Any) -> dict[str, Any]:
    from chordal_workers.adapters.smtp import message, session

    options = SmtpOptions.for_attempt(ctx, outputs=("messageId", "reply"))
    refuse_unused(inputs, message.FIELDS)
    mail = message.compose(options.fields(inputs), ctx.idempotency_key)
    ctx.note(target=_target(ctx, inputs))
    timeouts = options.timeout.total_seconds(), options.accept_timeout.total_seconds()
    reply = session.deliver(mail, options.resource_in(ctx), *timeouts)
    return {"messageId": mail.message_id, "reply": reply}


@smtp_step.target
def _target(ctx: Context, inputs: Mapping[str, Any]) -> str:
    from chordal_workers.adapters.smtp import message

    options = SmtpOptions.read(ctx.config)
    host = split_uri(options.resource_in(ctx).uri, "smtp", "smtps").hostname
    return f"mail to {', '.join(message.recipients(options.fields(inputs))):.200} through {host}"
