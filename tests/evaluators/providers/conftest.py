import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

pytest.register_assert_rewrite("tests.evaluators.providers.error_outcomes")


@pytest.fixture(scope="session")
def private_key():
    return rsa.generate_private_key(65537, 2048)


@pytest.fixture(scope="session")
def private_key_pem(private_key):
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return private_key.private_bytes(*formats, serialization.NoEncryption())
