from pathlib import Path

from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis


def test_evidence_from_json_is_put_into_words():
    (analysis := Analysis(Config())).read(
        [Path(__file__).parents[2] / "sample_logs/network_congestion"], lambda events: None
    )
    quoted = [item.text for item in analysis.report().incidents[0].evidence if ".json" in item.source]
    assert quoted
    assert all(text.startswith("leaf") and len(text) < 80 for text in quoted)
