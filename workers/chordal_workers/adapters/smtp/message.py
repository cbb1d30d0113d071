"""Builds a mail and its envelope. No value can add a header or a recipient."""

import email.policy
import email.utils
import re
from collections.abc import Mapping
from email.errors import ObsoleteHeaderDefect
from email.header import Header
from email.headerregistry import Address, AddressHeader
from email.message import EmailMessage
from typing import Any, NamedTuple, cast

from chordal_workers.adapters import content
from chordal_workers.adapters.errors import bad_input

FIELDS = ("from", "to", "cc", "bcc", "replyTo", "subject", "text", "html", "attachments")
_POLICY = email.policy.SMTP.clone(cte_type="7bit", refold_source="none")
_LONGEST_ADDRESS = 980
_BREAK = re.compile(r"[\x00-\x08\n-\x1f\x7f\x85\u2028\u2029]")
_MEDIA_TYPE = re.compile(r"(?!multipart/|message/)([\w.+-]+)/([\w.+-]+)", re.ASCII | re.IGNORECASE)


class Mail(NamedTuple):
    sender: str
    recipients: list[str]
    message_id: str
    data: bytes


def compose(fields: Mapping[str, Any], key: str) -> Mail:
    senders, envelope = _addresses(fields, "from"), recipients(fields)
    if len(senders) != 1 or not envelope:
        raise bad_input("a mail needs one address in 'from', and at least one in 'to', 'cc' or 'bcc'")
    message_id = f"<{key}@{senders[0].domain}>"
    message = EmailMessage(_POLICY)
    for header, name in (("From", "from"), ("To", "to"), ("Cc", "cc"), ("Reply-To", "replyTo")):
        if addresses := _addresses(fields, name):
            # The library's own folding drops the quotes round a long name, which then reads as addresses.
            message.set_raw(header, ",\n ".join(map(_formatted, addresses)))
    subject = _line("subject", fields.get("subject", ""))
    if "=?" in subject:  # It would be read as an encoded word, which can hold a line break.
        message.set_raw("Subject", Header(subject, "utf-8", header_name="Subject").encode())
    else:
        message["Subject"] = subject
    message["Message-ID"] = message_id
    # The one part that differs between attempts, of which no two are ever delivered.
    message["Date"] = email.utils.formatdate(usegmt=True)
    _add_content(message, fields, key)
    return Mail(senders[0].addr_spec, envelope, message_id, message.as_bytes())


def recipients(fields: Mapping[str, Any]) -> list[str]:
    everyone = (address for name in ("to", "cc", "bcc") for address in _addresses(fields, name))
    return list(dict.fromkeys(address.addr_spec for address in everyone))


def _add_content(message: EmailMessage, fields: Mapping[str, Any], key: str) -> None:
    bodies = [(kind, fields[name]) for kind, name in (("plain", "text"), ("html", "html")) if name in fields]
    if not bodies or not all(isinstance(body, str) for _, body in bodies):
        raise bad_input("a mail needs 'text' or 'html', as a string")
    message.set_content(bodies[0][1], subtype=bodies[0][0])
    # "=_" cannot occur in encoded content, and no input can foresee the key.
    for kind, body in bodies[1:]:
        message.make_alternative(f"=_text_{key}")
        message.add_alternative(body, subtype=kind)
    if attachments := fields.get("attachments"):
        message.make_mixed(f"=_mixed_{key}")
        for attachment in attachments if isinstance(attachments, list) else [attachments]:
            _attach(message, attachment)


def _attach(message: EmailMessage, attachment: Any) -> None:
    if not isinstance(attachment, dict) or attachment.keys() - {"mediaType"} != {"name", "base64"}:
        raise bad_input(
            f"an attachment must have name, base64 and perhaps mediaType, not {attachment!r:.200}"
        )
    media_type = _line("mediaType", attachment.get("mediaType", "application/octet-stream"))
    if not (match := _MEDIA_TYPE.fullmatch(media_type)):
        raise bad_input(f"an attachment's mediaType must be like text/csv, not {media_type!r:.200}")
    data = content.to_bytes("base64", attachment["base64"], is_base64=True)
    name = _line("name", attachment["name"])
    if "=?" in name:
        raise bad_input(f"an attachment's name cannot hold '=?', as {name!r:.200} does")
    message.add_attachment(data, maintype=match[1], subtype=match[2], filename=name)


def _addresses(fields: Mapping[str, Any], name: str) -> list[Address]:
    value = fields.get(name) or []
    return [_address(name, _line(name, item)) for item in (value if isinstance(value, list) else [value])]


def _address(name: str, text: str) -> Address:
    """One address for each string, so that a comma in someone's name adds no recipient."""
    problem = bad_input(f"{name!r} has {text!r:.200}, which is not one ASCII address; give several as a list")
    try:
        header = cast(AddressHeader, _POLICY.header_factory("To", text))
        (address,) = header.addresses
        domain = address.domain.encode("idna").decode()
    except Exception:  # The parser meets some malformed text with IndexError or AttributeError.
        raise problem from None
    defects = [defect for defect in cast(Any, header).defects if not isinstance(defect, ObsoleteHeaderDefect)]
    if defects or "=?" in text or not (address.username and domain and address.username.isascii()):
        raise problem
    return Address(address.display_name, address.username, domain)


def _formatted(address: Address) -> str:
    text = email.utils.formataddr((address.display_name, address.addr_spec))
    if len(text) > _LONGEST_ADDRESS:
        raise bad_input(f"the address {str(address)!r:.200} is too long for a mail's header")
    return text


def _line(name: str, value: object) -> str:
    if not isinstance(value, str) or _BREAK.search(value):
        raise bad_input(f"{name!r} must be one line of text, not {value!r:.200}")
    return value
