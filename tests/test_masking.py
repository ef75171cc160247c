import json

import pytest

from fabricwatch.masking import mask
from support.logs import command, job

TOKEN = "Zq7" * 12


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgres://ada:p@ss!w0rd@db:5432/x", "postgres://***@db:5432/x"),
        ("redis://:a/b+c@cache and https://t0ken@git/x", "redis://***@cache and https://***@git/x"),
        ("/x?X-Amz-Signature=ab12&part=1&sig=c%3D'", "/x?X-Amz-Signature=***&part=1&sig=***'"),
        ("PGPASSWORD=hunter2 AWS_SECRET_ACCESS_KEY=a/b+c", "PGPASSWORD=*** AWS_SECRET_ACCESS_KEY=***"),
        ("{'password': 'two words', \"api_key\": \"k\"}", "{'password': '***', \"api_key\": \"***\"}"),
        ("HF_TOKEN=letters, token=abc123def", "HF_TOKEN=***, token=***"),
        ("['run', '--hub-token', 'abc'] --password xyz", "['run', '--hub-token', '***'] --password ***"),
        ("Authorization: Basic YTpi", "Authorization: Basic ***"),
        (f"Bearer {TOKEN} is an invalid API key {TOKEN}", "Bearer *** is an invalid API key ***"),
        (f"bad hf_{TOKEN}, (ghp_{TOKEN}) sk-{TOKEN} AKIA{'A' * 16}", "bad ***, (***) *** ***"),
        *((f"bad gh{kind}_{TOKEN}", "bad ***") for kind in "pousr"),
        ("/x?sig=ab12", "/x?sig=***"),
        ("/x?X-Goog-Signature=ab12", "/x?X-Goog-Signature=***"),
        (f"eyJ{TOKEN}.{TOKEN}.{TOKEN} expired", "*** expired"),
    ],
)
def test_a_secret_is_masked_once(text, masked):
    assert mask(text) == mask(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=4096 tokens: 1.5e12 token: 128001 eos_token='</s>' pad_token=None PAD_TOKEN=<pad>",
        "KeyError: 'layers.0.weight'; unexpected key model.layers.10.mlp.up_proj.weight",
        "Unexpected token: assistant, password=None, task-0123456789012345678901",
        "http://store:8080/users/@ada lkey=0x1f2e3d4c rkey=0x1f2e3d4c",
    ],
)
def test_a_trainers_own_tokens_and_keys_are_left(text):
    assert mask(text) == text


def test_no_verdict_page_or_report_holds_a_secret(tmp_path):
    error = f"ValueError: cannot open https://ada:hunter2@store-7/a with hf_{TOKEN}, ask ada@acme.com"
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', error]
    (log := tmp_path / "job.log").write_text(job(late=None) + "".join(f"[rank1]: {line}\n" for line in lines))
    document = command("diagnose", "--json", log).stdout.decode()
    command("report", "--redact", "-o", page := tmp_path / "page.html", log)
    for shown in document, command("parse", "--format", "text", log).stdout.decode(), page.read_text():
        assert "cannot open https://***@" in shown
        assert "hunter2" not in shown
        assert TOKEN not in shown
    assert "cannot open" not in json.dumps(json.loads(document)["alerts"])
    assert "store-7" not in page.read_text()
    assert "acme.com" not in page.read_text()
