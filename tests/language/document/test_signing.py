import base64
import codecs
import re

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from lxml import etree

from chordal.language.document.signing import (
    BadKey,
    BadSignature,
    check_signature,
    generate_key,
    read_trusted_keys,
    sign,
)
from chordal.language.planning.planner import plan_document
from chordal_shared.errors import Refused
from support.documents import document, node

KEY, OTHER = generate_key(), generate_key()
TRUSTED = {"release": KEY.public}
PLAIN = document(node("pay", impl="bank.pay", name="Größe > 1"))
SIGNED = sign(PLAIN, KEY.private, "release")


@pytest.mark.parametrize(
    "source",
    [
        PLAIN,
        codecs.BOM_UTF8 + b'<?xml version="1.0"?><!-- a -->' + PLAIN.replace(b"\n", b"\r\n"),
        re.sub(rb"<(/?)", rb"<\1hx:", PLAIN).replace(b"xmlns=", b"xmlns:hx="),
        document(node("a"), before="<metadata/>"),
        document(node("a"), before="<metadata><provenance /><title>é</title></metadata>"),
        document(node("a"), before='<metadata><provenance><generator name="/>"/>\n</provenance></metadata>'),
        sign(PLAIN, OTHER.private, "old"),
    ],
    ids=range(7),
)
def test_a_signed_document_verifies_and_means_the_same(source):
    signed = sign(source, KEY.private, "release")
    assert check_signature(signed, TRUSTED, True) == "release"
    assert plan_document(signed).plan == plan_document(source).plan
    assert signed.endswith(source[source.index(b"nodes>") :])


def test_the_signature_is_over_canonical_xml_as_another_library_writes_it():
    root = etree.fromstring(SIGNED)
    value = root.find(".//{*}signature").get("value")
    etree.strip_elements(root, "{*}signature", with_tail=False)
    canonical = etree.tostring(root, method="c14n", exclusive=True, with_comments=False)
    assert load_pem_public_key(KEY.public).verify(base64.b64decode(value), canonical) is None


def test_line_endings_comments_and_attribute_order_do_not_break_a_signature():
    resaved = SIGNED.replace(b"\n", b"\r\n").replace(b'id="pay" type="task"', b"type='task' id='pay'")
    assert check_signature(resaved.replace(b"<nodes>", b"<nodes><!-- x -->"), TRUSTED, True) == "release"


@pytest.mark.parametrize(
    ("source", "trusted"),
    [
        (SIGNED.replace(b"bank.pay", b"bank.paY"), TRUSTED),
        (SIGNED.replace(b"ed25519", b"rsa"), TRUSTED),
        (SIGNED.replace(b'value="', b'value="!'), TRUSTED),
        (SIGNED, {"release": OTHER.public}),
        (SIGNED, {"another": KEY.public}),
        (SIGNED, {}),
    ],
    ids=range(6),
)
def test_a_signature_that_cannot_be_verified_is_refused_even_when_none_is_required(source, trusted):
    with pytest.raises(BadSignature):
        check_signature(source, trusted, False)


def test_an_unsigned_document_is_refused_only_when_signatures_are_required():
    assert check_signature(PLAIN, {}, False) is None
    with pytest.raises(BadSignature, match="not signed"):
        check_signature(PLAIN, TRUSTED, True)


@pytest.mark.parametrize(
    "source", [b"", b"<other/>", PLAIN[:-5], b"<!DOCTYPE harness>" + PLAIN], ids=range(4)
)
def test_what_is_not_a_document_is_not_signed(source):
    with pytest.raises(Refused):
        sign(source, KEY.private, "release")


def test_keys_are_read_from_files_and_the_wrong_half_is_refused(tmp_path):
    (tmp_path / "release.pub").write_bytes(KEY.public)
    (tmp_path / "release.key").write_bytes(KEY.private)
    entries = [f"{tmp_path}/release.pub", f"ci={tmp_path}/release.pub"]
    assert read_trusted_keys(entries) == {"release": KEY.public, "ci": KEY.public}
    for name in ("release.key", "absent.pub"):
        with pytest.raises(BadKey):
            read_trusted_keys([f"{tmp_path}/{name}"])
    with pytest.raises(BadKey):
        sign(PLAIN, KEY.public, "release")
