import os
from pathlib import Path

import pytest

from chordal import Client
from chordal_shared.settings import BadSetting, describe_settings, load_settings

PROJECT = """
lease = 5
[profiles.prod]
url = "redis://prod"
namespace = "payments"
[profiles.dev]
lease = 1
"""


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("CHORDAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/chordal").mkdir(parents=True)
    Path("chordal.toml").write_text(PROJECT)
    return tmp_path / "config/chordal/chordal.toml"


def test_a_profile_counts_only_when_it_is_named(monkeypatch):
    assert load_settings().url is None
    prod = Client(profile="prod").settings
    assert (prod.url, prod.namespace, prod.lease) == ("redis://prod", "payments", 5)
    Path("chordal.toml").write_text('profile = "dev"' + PROJECT)
    assert load_settings().lease == 1
    monkeypatch.setenv("CHORDAL_PROFILE", "prod")
    assert (load_settings().url, load_settings().lease) == ("redis://prod", 5)
    assert load_settings(profile="dev").url is None


def test_a_stray_variable_cannot_lead_a_flagged_profile_to_another_fleet(monkeypatch):
    monkeypatch.setenv("CHORDAL_URL", "redis://staging")
    flagged = load_settings(profile="prod")
    assert flagged.url == "redis://prod"
    assert load_settings(profile="prod", url="redis://other").url == "redis://other"
    for name, value in flagged.to_environment().items():
        monkeypatch.setenv(name, value)
    assert load_settings() == flagged


def test_the_users_own_file_is_laid_over_the_projects(own_file):
    own_file.write_text('\ufeff[profiles.prod]\r\nredis_password = "sesame"\r\n[profiles.mine]\r\nlease = 2')
    assert load_settings(profile="prod").url == "redis://:sesame@prod"
    assert load_settings(profile="mine").lease == 2
    described = describe_settings(profile="prod")
    assert "sesame" not in repr(described)
    assert {each.name: each.origin for each in described}["namespace"] == "profile prod in chordal.toml"


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("", "prd", "there is no profile 'prd' .* There are: dev, prod"),
        ("", "", "profile cannot be ''"),
        ('url = "redis://x"', "prod", r"go in a table, such as \[profiles.prod\]"),
        ('[profiles.prod]\nuri = "x"', "prod", "profile prod in .*: there is no setting called 'uri'"),
        ('[profiles.prod]\nprofile = "dev"', "prod", "cannot name another"),
    ],
)
def test_a_mistake_is_refused_with_its_place(own_file, content, name, words):
    own_file.write_text(content)
    with pytest.raises(BadSetting, match=words):
        load_settings(profile=name)
