"""A bundle's signature is plain ed25519 over its manifest, which holds the digest of every other file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from chordal.history.sealed.bundle import Bundle
from chordal.history.sealed.format import MANIFEST, SIGNATURE, Damaged, Signer

ALGORITHM = "ed25519"


def read_signer(
    key_file: str | os.PathLike[str], key_id: str | None
) -> tuple[Signer, Callable[[bytes], bytes]]:
    """Returns the signer to name in a manifest, and the function that signs the manifest's bytes."""
    from chordal.language.document.signing import BadKey, load_private_key

    path = Path(key_file).expanduser()
    try:
        key = load_private_key(path.read_bytes())
    except OSError as error:
        raise BadKey(f"cannot read the signing key {path}: {error.strerror}") from None
    return Signer(ALGORITHM, key_id or path.stem, key.public_key().public_bytes_raw().hex()), key.sign


def check_signer(bundle: Bundle, manifest: bytes, trusted: Mapping[str, bytes]) -> str | None:
    """Returns the id of the trusted key that signed it. With none trusted, it need only match its own."""
    signer = bundle.manifest.signer
    if signer is None:
        if SIGNATURE in bundle.names():
            raise Damaged(f"is there, but {MANIFEST} names no signer")
        if trusted:
            raise Damaged("is missing: the bundle is not signed, and a trusted key was given")
        return None
    if signer.algorithm != ALGORITHM:
        raise Damaged(f"is said to be {signer.algorithm!r}; only {ALGORITHM} can be verified")
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    from chordal.language.document.signing import load_public_key

    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(signer.public_key))
        key.verify(bundle.read(SIGNATURE), manifest)
    except (InvalidSignature, ValueError):
        raise Damaged(f"does not match {MANIFEST}; one of the two has changed since it was signed") from None
    known = next((name for name, pem in trusted.items() if load_public_key(pem, name) == key), None)
    if trusted and known is None:
        raise Damaged(f"was made with a key called {signer.key_id!r}, which is not a trusted key")
    return known
