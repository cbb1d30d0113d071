import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from redis.connection import parse_url

from chordal_shared.settings import BadSetting, Settings, describe_settings, load_settings, mask_url
from support.servers import ROOT


@pytest.fixture(autouse=True)
def nothing_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("CHORDAL_")]:
        monkeypatch.delenv(name)


def test_local_mode_keeps_everything_under_the_home():
    settings, home = load_settings(), Path.cwd() / ".chordal"
    assert settings == Settings()
    assert (settings.url, settings.store, settings.witness) == (None, f"{home}/store", f"{home}/witness")


def test_a_fleet_has_no_store_unless_one_is_named():
    settings = load_settings(url="redis://fleet")
    assert settings.store is None
    assert settings.witness.endswith(f"chordal-{os.getuid()}")


def test_flags_override_the_environment_which_overrides_the_file(monkeypatch):
    Path("chordal.toml").write_text('lease = 1\nnamespace = "file"\nmax_depth = 9\nsweep = true')
    monkeypatch.setenv("CHORDAL_LEASE", "2")
    monkeypatch.setenv("CHORDAL_NAMESPACE", "environment")
    monkeypatch.setenv("CHORDAL_MAX_DEPTH", "")
    found = {each.name: each[1:] for each in describe_settings(lease=3, namespace=None, sweep=False)}
    assert found["lease"] == (3, "flag")
    assert found["sweep"] == (False, "flag")
    assert found["namespace"] == ("environment", "CHORDAL_NAMESPACE")
    assert found["max_depth"] == (9, "chordal.toml")
    assert found["max_losses"] == (3, "default")


def test_a_child_in_another_directory_gets_the_same_settings(monkeypatch, tmp_path):
    parent = load_settings(
        url="redis://fleet", redis_password="a/b", store="my störe", lease=2.5, sweep=False, allow=["a", "b"]
    )
    for name, value in parent.to_environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path.parent)
    assert load_settings() == parent


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LEASE", "0"),
        ("LEASE", "nan"),
        ("LEASE", "15s"),
        ("URL", "localhost:6379"),
        ("LEASE", "inf"),
        ("SEAL_AFTER", "-1"),
        ("URL", "redis://fleet/production"),
        ("URL", "redis://:6379"),
        ("STORE", "s3:/bucket"),
        ("HOME", "s3://bucket"),
        ("NAMESPACE", "a:b"),
        ("DURABILITY", "lax"),
        ("SWEEP", "maybe"),
        ("MAX_NODES", "-1"),
        ("MAX_NODES", "1.5"),
    ],
)
def test_a_bad_value_is_named_with_its_source(monkeypatch, name, value):
    monkeypatch.setenv(f"CHORDAL_{name}", value)
    with pytest.raises(BadSetting, match=f"^CHORDAL_{name}: .* '{value}'. Expected "):
        load_settings()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"leese = 2", "no setting called 'leese'. Did you mean 'lease'"),
        (b"[chordal]\nlease = 2", "no setting called 'chordal'"),
        (b"lease = true", "lease cannot be True"),
        (b'namespace = ""', "namespace cannot be ''"),
        (b'url = ""', "url cannot be ''"),
        (b'store = " "', "store cannot be ' '"),
        (b'store = "$HOME/store"', "not expanded"),
        (b'container_mounts = [""]', "container_mounts cannot be"),
        (b'allow = ["a,b"]', "no comma"),
        (b"seal_after = nan", "seal_after cannot be nan"),
        (b"\nlease = ", "line 2|end of document"),
        ("lease = 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(content, message):
    Path("chordal.toml").write_bytes(content)
    with pytest.raises(BadSetting, match=f"^chordal.toml.*({message})"):
        load_settings()


@pytest.mark.parametrize("name", ["url", "namespace"])
def test_an_empty_flag_is_refused(name):
    with pytest.raises(BadSetting, match=f"^flag: {name} cannot be ''"):
        load_settings(**{name: ""})


@pytest.mark.parametrize(
    "typo", ["NAMESPCE NAMESPACE", "namespace NAMESPACE", "ULR URL", "REDIS_URL URL", "WEBHOOK_URL WEBHOOK"]
)
def test_a_misspelt_variable_is_refused(monkeypatch, typo):
    written, meant = typo.split()
    monkeypatch.setenv(f"CHORDAL_{written}", "x")
    with pytest.raises(BadSetting, match=f"^CHORDAL_{written} .* Did you mean CHORDAL_{meant}"):
        load_settings()


def test_other_variables_with_the_prefix_are_left_alone(monkeypatch):
    for name in ("PORT", "REDIS_PORT", "FLOWER_PORT", "FLOWER_URL", "STORE_PORT", "VERSION", "TOKEN", "SLOT"):
        monkeypatch.setenv(f"CHORDAL_{name}", "x")
    assert load_settings() == Settings()


def test_a_link_to_a_missing_file_is_not_taken_for_no_file():
    Path("chordal.toml").symlink_to("production.toml")
    with pytest.raises(BadSetting, match="cannot be read"):
        load_settings()


def test_a_file_saved_on_windows_reads_the_same():
    Path("chordal.toml").write_bytes(b"\xef\xbb\xbflease = 2\r\nallow = ['a']\r\n")
    assert load_settings() == Settings(lease=2, allow=("a",))


@pytest.mark.parametrize(
    "flags",
    [
        {"url": "redis://user:hid@d/en@fleet/0"},
        {"url": "unix:///run/redis.sock?password=hidden"},
        {"url": "sentinel://:hidden@a;sentinel://:hidden@b"},
        {"url": "redis://fleet", "redis_password": "hidden"},
        {"store": "s3://key:hidden@bucket"},
        {"webhook": "https://chat.example/hooks/hidden"},
        {"flower_auth": "admin:hidden"},
    ],
)
def test_secrets_are_masked_wherever_settings_are_shown(flags):
    assert "hid" not in f"{describe_settings(**flags)} {load_settings(**flags)}".replace(os.getcwd(), "")


def test_a_refused_url_does_not_show_its_password():
    with pytest.raises(BadSetting, match=r"'reddis://:\*\*\*@fleet'"):
        load_settings(url="reddis://:hidden@fleet")


@pytest.mark.parametrize(
    "url", ["redis://fleet:6379/0", "unix:///a@b/redis.sock", "/srv/a@b", "s3://bucket/a"]
)
def test_a_url_with_no_secret_is_shown_whole(url):
    assert mask_url(url) == url


@examples(derandomize=True, database=None, deadline=None)
@given(
    st.text(min_size=1), st.sampled_from(["redis://fleet", "rediss://user@fleet:1/2?ssl_cert_reqs=required"])
)
def test_any_password_reaches_the_client_unchanged(password, url):
    assert parse_url(Settings(url=url, redis_password=password).url) == parse_url(url) | {
        "password": password
    }


def test_a_password_in_the_url_is_kept():
    assert Settings(url="redis://:own@fleet", redis_password="other").url == "redis://:own@fleet"


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "reference" / "settings.md").read_text()
    assert [name for name in Settings.__struct_fields__ if f"| `{name}` |" not in page] == []


def test_settings_and_a_folder_store_load_no_heavy_library():
    script = (
        "import sys; from chordal_shared.settings import load_settings;"
        "from chordal_shared.store.store import Store; Store(load_settings().store).put_blob(b'x');"
        "print(*{'fsspec', 'pydantic', 'redis', 'celery'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""
