"""The webhook's certificates: when to make one, and which to serve. Each signs itself."""

from datetime import datetime, timedelta
from typing import ClassVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from msgspec import Struct

LIFETIME = timedelta(days=365)
_RENEW_WITH = LIFETIME / 3
_BACKDATE = timedelta(hours=1)  # for an API server whose clock is behind
_SETTLE = timedelta(minutes=10)  # for every API server to trust a new one


class Pair(Struct, frozen=True, kw_only=True):
    """A certificate and its key, in PEM. The field names are part of the stored formats."""

    certificate: str
    key: str

    def parsed(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate.encode())


class Pairs(Struct, frozen=True, kw_only=True):
    VERSION: ClassVar[int] = 1
    pairs: tuple[Pair, ...] = ()  # the oldest first

    def renewed(self, host: str, now: datetime) -> "Pairs":
        """Adds a new pair if one is due. Old ones stay until they expire, for other replicas."""
        kept = [pair for pair in self.pairs if _is_usable(pair, host, now)]
        if not kept or kept[-1].parsed().not_valid_after_utc - now < _RENEW_WITH:
            kept.append(_issue(host, now))
        return Pairs(pairs=tuple(kept))

    def served(self, now: datetime) -> Pair:
        made_before = now - _SETTLE - _BACKDATE
        settled = [p for p in self.pairs if p.parsed().not_valid_before_utc < made_before]
        return settled[-1] if settled else self.pairs[0]

    def bundle(self) -> bytes:
        return "".join(pair.certificate for pair in self.pairs).encode()


def _is_usable(pair: Pair, host: str, now: datetime) -> bool:
    try:
        certificate = pair.parsed()
        key = serialization.load_pem_private_key(pair.key.encode(), None)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.ExtensionNotFound):
        return False
    return (
        key.public_key() == certificate.public_key()
        and host in names.get_values_for_type(x509.DNSName)
        and certificate.not_valid_before_utc <= now < certificate.not_valid_after_utc
    )


def _issue(host: str, now: datetime) -> Pair:
    key, serial = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number()
    # A name of its own, or a verifier may take one in the bundle for another's issuer.
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"gpuslice-{serial:x}")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(serial)
        .not_valid_before(now - _BACKDATE)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Pair(certificate=certificate.public_bytes(pem).decode(), key=private.decode())
