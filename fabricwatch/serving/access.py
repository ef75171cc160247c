"""Who may read the daemon's endpoint, and how much of a log they get to see."""

import hmac
import ipaddress
import ssl

from msgspec import structs

from fabricwatch.config import RunConfig, Secret, Tls, split_address
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.verdict import Report

WITHHELD = "(withheld: set run.serve_evidence)"


def read_token(secret: Secret, setting: str) -> str:
    token = secret.read().strip()
    if not token or not all("!" <= char <= "~" for char in token):
        raise FabricwatchError(f"{setting}: should be one word of printable ASCII")
    return token


def load_certificate(context: ssl.SSLContext, tls: Tls, setting: str) -> None:
    """The CA, and our own certificate, as far as they are given."""
    if tls.key_file and not tls.cert_file:
        raise FabricwatchError(f"{setting}: key_file needs cert_file")
    try:
        path = tls.ca_file
        if path:
            context.load_verify_locations(path)
        if path := tls.cert_file:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(path, tls.key_file, password="")
    except OSError as error:
        why = "not PEM, or not its key" if isinstance(error, ssl.SSLError) else reason(error)
        key = f" with {tls.key_file}" if path == tls.cert_file and tls.key_file else ""
        raise FabricwatchError(f"{setting}: cannot use {path}{key}: {why}") from None


class Access:
    def __init__(self, run: RunConfig) -> None:
        self._expected = f"bearer {read_token(run.token, 'run.token')}".encode() if run.token else None
        self.tls: ssl.SSLContext | None = None
        if run.tls != Tls():
            if not run.tls.cert_file:
                raise FabricwatchError("run.tls: needs cert_file")
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            load_certificate(self.tls, run.tls, "run.tls")
            self.tls.verify_mode = ssl.CERT_REQUIRED if run.tls.ca_file else ssl.CERT_NONE

    def allows(self, path: str, authorization: str) -> bool:
        """A kubelet's probe has no token."""
        scheme, _, token = authorization.partition(" ")
        given = f"{scheme.lower()} {token.strip()}".encode(errors="replace")
        return not self._expected or path == "/healthz" or hmac.compare_digest(given, self._expected)


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the host. A name is not looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def servable(report: Report, run: RunConfig) -> Report:
    """Beyond loopback, a quoted line keeps its file and number and loses its text."""
    if run.serve_evidence or is_loopback(split_address(run.listen)[0]):
        return report
    incidents = [
        structs.replace(
            i.without_message(), evidence=[structs.replace(item, text=WITHHELD) for item in i.evidence]
        )
        for i in report.incidents
    ]
    spots = [spot.partition(": ")[0] if spot.startswith("skipped ") else spot for spot in report.blind_spots]
    return structs.replace(report, incidents=incidents, blind_spots=spots)
