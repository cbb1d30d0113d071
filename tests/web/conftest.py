import re
import secrets
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from support import drawn_steps, watched
from support.browser import chromium
from support.fleet import Fleet
from support.flower import flower

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def fleet(tmp_path_factory):
    """Its Redis has a password, and its worker a credential, which no page may show."""
    folder, password = tmp_path_factory.mktemp("web"), secrets.token_hex(8)
    settings = {"store": str(folder / "store"), "seal_after": 3600, "redis_password": password, "lease": 10}
    with Fleet(
        folder, [watched.STEPS, drawn_steps.STEPS], redis={"requirepass": password}, **settings
    ) as fleet:
        fleet.credential = secrets.token_hex(8)
        fleet.start_worker(2, BANK_KEY=fleet.credential)
        yield fleet


@pytest.fixture(scope="package")
def site(fleet):
    """With a login. Its `http` client is ana's."""
    logins = {"CHORDAL_FLOWER_AUTH": "ana:pass:wörd, bo:other"}
    with flower(fleet=fleet, login=("ana", "pass:wörd"), env=logins) as site:
        yield site


@pytest.fixture(scope="package")
def open_site(fleet):
    """With no login. Its `http` client has the token."""
    with flower(fleet=fleet) as site:
        yield site


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Gives each person a page. It must raise no error, break no policy, and reach no other host."""
    pages, faults = [], []

    def visit(login=None, **options):
        credentials = login and {"username": login[0], "password": login[1]}
        context = browser.new_context(http_credentials=credentials, ignore_https_errors=True, **options)
        page = contexts.enter_context(context).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "console",
            lambda said: re.search("Security Policy|Trusted", said.text) and faults.append(said.text),
        )
        page.on("request", lambda sent: re.match(r"https?://127.0.0.1:", sent.url) or faults.append(sent.url))
        pages.append(page)
        return page

    with ExitStack() as contexts:
        yield visit
        assert faults == []
        assert {page.evaluate("window.ran") for page in pages} == {None}


@pytest.fixture
def run_id():
    return f"run-{secrets.token_hex(4)}"
