"""Commands that make keys and sign documents."""

import os
import shutil
import tempfile
from pathlib import Path

import click

from chordal.cli.options import PATH, current_settings, key_id_option, offline_command
from chordal.cli.output import show
from chordal.cli.references import find_document
from chordal.cli.values import read_file
from chordal.engine.sources import draft_of, read_document
from chordal.language.document import signing
from chordal.language.document.limits import DocumentLimits
from chordal.language.findings import InvalidDocument, errors_in
from chordal.language.validation.validator import validate_documents
from chordal_shared.errors import Refused


@offline_command
@click.argument("name", type=click.Path(dir_okay=False))
def keygen(name: str) -> None:
    """Make an ed25519 key pair: NAME.key to sign with, and NAME.pub for CHORDAL_TRUSTED_KEYS."""
    private, public, pair = f"{name}.key", f"{name}.pub", signing.generate_key()
    if taken := [path for path in (private, public) if os.path.lexists(path)]:
        raise Refused(f"{taken[0]} exists, and a key is never overwritten")
    for path, mode, pem in ((private, 0o600, pair.private), (public, 0o644, pair.public)):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(pem)
    text = f"Wrote {private}, which must stay secret, and {public}, which goes in CHORDAL_TRUSTED_KEYS."
    show({"key_id": Path(private).stem, "private": private, "public": public}, text)


@offline_command
@click.argument("file", type=PATH)
@click.option("--key", type=PATH, help="The private key, as `chordal keygen` writes it.")
@key_id_option
@click.option("-o", "--out", type=click.Path(dir_okay=False), help="Write here, and leave FILE as it is.")
@click.option("--check", is_flag=True, help="Only check FILE's signature against CHORDAL_TRUSTED_KEYS.")
def sign(file: str, key: str | None, key_id: str | None, out: str | None, check: bool) -> None:
    """Sign a valid document with ed25519, in place of any signature that it has."""
    if bool(key) == check or (check and (key_id or out)):
        raise click.UsageError("give either --key, to sign, or --check alone; `chordal keygen` makes a key")
    settings = current_settings()
    draft = draft_of(document := find_document(file))
    if draft is not None and not out:
        raise click.UsageError(f"{file} has no document's file to sign or check; give --key and --out")
    source = read_document(document, settings.max_document_bytes)[0]
    if errors_in(findings := validate_documents({file: source}, DocumentLimits.of(settings))):
        raise InvalidDocument(findings)
    if key:
        key_id = key_id or Path(key).stem
        signed = signing.sign(source, read_file(key), key_id)
        if out and draft is not None:
            children = tuple(
                (name, signing.sign(child, read_file(key), key_id)) for name, child in draft.children
            )
            draft._replace(source=signed, children=children).save(out)
        elif out:
            Path(out).write_bytes(signed)
        else:
            _replace(Path(file).resolve(), signed)
    else:
        key_id = signing.check_signature(source, signing.read_trusted_keys(settings.trusted_keys), True)
    show({"file": out or file, "key_id": key_id}, f"{out or file} is signed with the key {key_id}.")


def _replace(path: Path, content: bytes) -> None:
    """Replaces the file atomically, so that a full disk cannot cost the only copy."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        shutil.copymode(path, draft)
        draft.replace(path)
