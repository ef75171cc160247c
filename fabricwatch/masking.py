"""Masks the secrets that a job's output can hold: passwords, tokens and keys.

A secret is known by its place (in a URL, after a telling name, in a header) or by its issuer's prefix. Training
logs are full of tokens and keys of other kinds, as in ``max_tokens=4096`` and ``KeyError: 'layers.0.weight'``, so
those two words need more than their name.
"""

import re

MASK = "***"

_NAME_STARTS = r"(?<![a-z0-9])"
_PASSWORD = (
    r"(?:pass(?:word|wd|phrase)|secret|credentials?|(?:api|access|account|private|secret|auth)[_ -]?key)"
)
_TOKEN = r"(?:token|(?-i:_KEY|_AUTH|_PASS))"
_GIVES = r"""\\?["']?(?: ?= ?|: ?)"""
_QUOTED = r"""(?<=")[^"\n]{1,4096}|(?<=')[^'\n]{1,4096}"""
_BARE = r"""(?!(?:None|null|True|False)\b)[^\s"',;&)\]}]+"""
_RANDOM = r"(?=[\w.~+/%-]{0,64}\d)(?=[\w.~+/%-]{0,64}[a-z])[\w.~+/=%-]"
_LEADS = (
    (r"://", r"(?:[^\s/?#]{1,512}|[^\s/:@]{0,128}:(?!\d{1,5}/)[^\s@]{1,512})(?=@)"),
    (r"[?&](?:key|code|sig|[\w-]{0,32}(?:signature|token|credential))=", r"""[^\s&"')]+"""),
    (r"(?:hooks\.slack\.com/services|/api/webhooks)/", r"[\w/-]+"),
    (rf"""{_PASSWORD}{_GIVES}["']?""", f"{_QUOTED}|{_BARE}"),
    (rf"""--[\w-]{{0,32}}(?:{_PASSWORD}|token)(?: +|["'], ?)["']?(?![-<])""", f"{_QUOTED}|{_BARE}"),
    (rf"""(?:(?-i:_TOKEN)|(?:auth|access|api|hub|hf|session)[_-]?token){_GIVES}["']?(?![<\[])""", _BARE),
    (rf"""{_TOKEN}{_GIVES}["']?""", rf"{_RANDOM}{{8,}}"),
    (rf"""authorization{_GIVES}["']?(?:basic|bearer|token) """, _BARE),
    (rf"""{_NAME_STARTS}(?:bearer|token|{_PASSWORD})(?: is| provided:)? ["']?""", rf"{_RANDOM}{{16,}}"),
    (r"-----BEGIN [A-Z ]{0,32}PRIVATE KEY-----", r"[^-]+"),
    (
        r"(?<![\w-])",
        r"(?-i:(?:hf|gh[pousr])_[A-Za-z0-9]{20,}|(?:github_pat_|wandb_v1_|glpat-|nvapi-|xox[abprs]-|AIza|sk-)"
        r"[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    ),
)
# Each alternative has one group, which holds the secret.
_SECRET = "|".join(f"{lead}({secret})" for lead, secret in _LEADS)
_SIGNS = (
    "://", "pass", "secret", "credential", "key", "token", "auth", "bearer", "sig=", "signature=", "code=", "hooks",
    "hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_", "wandb_", "glpat-", "nvapi-", "xox", "aiza", "sk-",
    "akia", "asia", "eyj",
)  # fmt: skip


def mask(text: str) -> str:
    """Returns the text with each secret replaced. Masking it again changes nothing."""
    lower = text.lower()
    # Most text has no sign of one, and is spared compiling and running the pattern.
    if not any(sign in lower for sign in _SIGNS):
        return text
    return re.sub(_SECRET, _masked, text, flags=re.IGNORECASE)


def _masked(match: re.Match[str]) -> str:
    return match[0][: match.start(match.lastindex or 0) - match.start()] + MASK
