"""Mail that is sent at most once."""

import base64
from collections.abc import Mapping, Sequence

from chordal_shared.steps.context import Context
from chordal_workers.adapters.calls import CallResult, OptionValue, ResultField, as_config
from chordal_workers.adapters.smtp.step import smtp_step

__all__ = ["Sent", "send", "smtp_step"]


class Sent(CallResult):
    message_id = ResultField[str]()
    reply = ResultField[str]()


def send(
    ctx: Context,
    name: str,
    *,
    sender: str,
    to: str | Sequence[str],
    subject: str,
    text: str | None = None,
    html: str | None = None,
    cc: str | Sequence[str] | None = None,
    bcc: str | Sequence[str] | None = None,
    reply_to: str | None = None,
    attachments: Mapping[str, bytes] | None = None,
    resource: str | None = None,
    **more: OptionValue,
) -> Sent:
    """Send a mail, as the step's call `name`. `attachments` maps file names to their contents."""
    lists = {"to": to, "cc": cc, "bcc": bcc}
    inputs = {
        **{field: [value] if isinstance(value, str) else list(value or ()) for field, value in lists.items()},
        "from": sender,
        "replyTo": reply_to,
        "subject": subject,
        "text": text,
        "html": html,
        "attachments": [
            {"name": file, "base64": base64.b64encode(data).decode()}
            for file, data in (attachments or {}).items()
        ],
    }
    return Sent(ctx.call(smtp_step, name, inputs, as_config(resource=resource, **more)))
