"""Logging in to a cluster: TLS, passwords, and tokens that expire."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from aiokafka import abc, helpers
from aiokafka.errors import KafkaConnectionError

from ..schemas.settings.environment import SetupError
from ..schemas.settings.kafka import Kafka

_helpers: Any = helpers


class _Tokens(abc.AbstractTokenProvider):
    """aiokafka asks for a token whenever it connects."""

    def __init__(self, fetch: Callable[[], str], extensions: dict[str, str]) -> None:
        self._fetch, self._extensions = fetch, extensions

    async def token(self) -> Any:
        return await asyncio.to_thread(for_connecting, self._fetch)

    def extensions(self) -> Any:
        return self._extensions


def for_connecting(fetch: Callable[[], str]) -> str:
    """The secret. If there is none just now, only this connection fails, and is tried again."""
    try:
        return fetch()
    except SetupError as error:
        raise KafkaConnectionError(str(error)) from None


def security_options(settings: Kafka) -> dict[str, Any]:
    """For any aiokafka client. Raises SetupError."""
    options: dict[str, Any] = {"security_protocol": settings.security_protocol}
    if settings.security_protocol.endswith("SSL"):
        try:
            options["ssl_context"] = _helpers.create_ssl_context(
                cafile=settings.ssl_ca_file,
                certfile=settings.ssl_cert_file,
                keyfile=settings.ssl_key_file,
            )
        except OSError as error:
            raise SetupError(f"kafka.ssl_*_file cannot be read: {error}") from error
    if not settings.security_protocol.startswith("SASL"):
        return options
    if settings.sasl_mechanism in ("OAUTHBEARER", "AWS_MSK_IAM"):
        tokens = _Tokens(_token_source(settings), settings.sasl_extensions)
        return options | {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": tokens}
    if not settings.sasl_username or not settings.sasl_password:
        raise SetupError("SASL needs kafka.sasl_username and kafka.sasl_password_env or _file")
    return options | {
        "sasl_mechanism": settings.sasl_mechanism,
        "sasl_plain_username": settings.sasl_username,
        "sasl_plain_password": settings.sasl_password.read(),
    }


def _token_source(settings: Kafka) -> Callable[[], str]:
    if settings.sasl_mechanism == "AWS_MSK_IAM":
        if not settings.aws_region:
            raise SetupError("AWS_MSK_IAM needs kafka.aws_region")
        try:
            signer = import_module("aws_msk_iam_sasl_signer.MSKAuthTokenProvider")
        except ImportError:
            why = "AWS_MSK_IAM needs AWS's signer: run pip install '.[aws]' in a clone of Carpool"
            raise SetupError(why) from None
        return partial(_signed_by_aws, signer, settings.aws_region)
    if not (token := settings.sasl_token):
        raise SetupError("OAUTHBEARER needs kafka.sasl_token_env or kafka.sasl_token_file")
    token.read()
    return token.read


def _signed_by_aws(signer: Any, region: str) -> str:
    try:
        token, _ = signer.generate_auth_token(region)
    except AttributeError:  # The signer does not check that it has found any credentials.
        raise SetupError("AWS's signer found no credentials") from None
    except Exception as error:  # Each of botocore's sources of credentials has its own errors.
        raise SetupError(f"AWS's signer failed: {error}") from None
    return token
