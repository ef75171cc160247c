"""The manual agrees with the product."""

import re
from pathlib import Path

import pytest

from fabricwatch.config import Config, load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("alerts/runbooks/*.md"))]
ON_OTHER_PAGES = ("acceptance", "run", "prometheus", "fleet")


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_every_setting_is_documented_with_its_default():
    defaults = {}
    for name, value in Config().model_dump(by_alias=True).items():
        if name not in ON_OTHER_PAGES:
            defaults |= (
                {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
            )
    rows = re.findall(r"(?m)^\| `([\w.]+)` \|([^|]*)\|", (ROOT / "docs/configuration.md").read_text())
    assert {name: text.strip(" `") for name, text in rows} == {
        name: str(v or "") for name, v in defaults.items()
    }


def test_the_example_settings_load(tmp_path):
    (example,) = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text())
    (tmp_path / "example.toml").write_text(example)
    assert load_config(tmp_path / "example.toml").ecn.ratio == 0.005
