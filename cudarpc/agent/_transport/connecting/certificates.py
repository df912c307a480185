"""Certificates that need no set-up: whoever has the token can be the group's certificate authority."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# Hosts' clocks need not agree. A new token is what revokes a certificate.
_VALID_FROM, _VALID_UNTIL = datetime.datetime(1960, 1, 1), datetime.datetime(9999, 12, 31, 23, 59, 59)
_BOTH_ENDS = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH])


def issue(seed: bytes, issuer: str, host: str) -> tuple[bytes, bytes, bytes]:
    """In PEM: a certificate for `host`, its new key, and that of the authority whose key is `seed`."""
    authority = ed25519.Ed25519PrivateKey.from_private_bytes(seed)
    key = ec.generate_private_key(ec.SECP256R1())  # gRPC cannot sign a handshake with Ed25519

    def signed(
        subject: x509.Name,
        public: ec.EllipticCurvePublicKey | ed25519.Ed25519PublicKey,
        *extensions: x509.ExtensionType,
    ) -> bytes:
        builder = x509.CertificateBuilder(
            _name(issuer), subject, public, x509.random_serial_number(), _VALID_FROM, _VALID_UNTIL
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority, None).public_bytes(serialization.Encoding.PEM)

    names = x509.SubjectAlternativeName([x509.DNSName(host)])
    return (
        signed(_name(host), key.public_key(), x509.BasicConstraints(False, None), names, _BOTH_ENDS),
        key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
        signed(_name(issuer), authority.public_key(), x509.BasicConstraints(True, 0)),
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
