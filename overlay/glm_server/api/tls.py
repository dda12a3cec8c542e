"""The server's certificate, which may be renewed while it runs."""

from __future__ import annotations

import logging
import ssl
from pathlib import Path

from glm_server.base.errors import Refusal

_log = logging.getLogger(__name__)


def check_certificate(certificate: Path | None, key: Path | None) -> None:
    if not (certificate and key):
        if certificate or key:
            raise Refusal("--tls-cert and --tls-key", "one is missing", "give both, or neither")
        return

    def no_password() -> str:
        raise Refusal(key, "is encrypted", f"decrypt it: openssl pkey -in {key} -out plain.key")

    subject = f"{certificate} and {key}"
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, no_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise Refusal(subject, "the key is another certificate's", "give a pair") from None
        remedy = "give the certificate and then its key, both as PEM text"
        raise Refusal(subject, "are not a certificate and a private key", remedy) from None
    except OSError as error:
        remedy = "check both paths, and that this user may read them"
        raise Refusal(subject, f"cannot be read: {error.strerror}", remedy) from None


class Renewal:
    def __init__(self, context: ssl.SSLContext, certificate: Path, key: Path) -> None:
        self._context, self._files = context, (certificate, key)
        self._seen = self._stamps()

    def reload(self) -> None:
        if (stamps := self._stamps()) == self._seen:
            return
        self._seen = stamps
        try:
            check_certificate(*self._files)  # first, since a bad pair would spoil the live context
            self._context.load_cert_chain(*self._files)
            _log.info("Read a new certificate from %s", self._files[0])
        except Refusal as refusal:
            _log.warning("The old certificate stays: %s: %s", refusal.subject, refusal.cause)

    def _stamps(self) -> list[int | None]:
        try:
            return [file.stat().st_ctime_ns for file in self._files]
        except OSError:
            return [None]
