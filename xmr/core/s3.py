"""One endpoint and region for each S3 bucket, shared by Arrow, boto3 and Lance."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from pyarrow import fs as arrow_fs

CONFLICT_ATTEMPTS = 8


@dataclass(frozen=True, eq=False)
class Bucket:
    name: str
    endpoint: str | None  # None for Amazon S3
    region: str

    @functools.cached_property
    def filesystem(self) -> arrow_fs.S3FileSystem:
        return arrow_fs.S3FileSystem(endpoint_override=self.endpoint, region=self.region)

    @functools.cached_property
    def client(self) -> Any:
        import boto3

        return boto3.Session().client("s3", endpoint_url=self.endpoint, region_name=self.region)

    @property
    def lance_options(self) -> dict[str, str]:
        options = {"aws_region": self.region}
        return options | ({"aws_endpoint": self.endpoint, "allow_http": "true"} if self.endpoint else {})

    def put_if(self, key: str, content: bytes, etag: str | None) -> str | None:
        """Write the object if its ETag is `etag`, or if it is absent when `etag` is None.

        Returns the new ETag, or None if the precondition failed.
        """
        from botocore.exceptions import ClientError

        condition = {"IfNoneMatch": "*"} if etag is None else {"IfMatch": etag}
        for attempt in range(CONFLICT_ATTEMPTS):
            try:
                return str(
                    self.client.put_object(Bucket=self.name, Key=key, Body=content, **condition)["ETag"]
                )
            except ClientError as error:
                response = error.response["ResponseMetadata"]
                status = response["HTTPStatusCode"]
                if status == 412 and response.get("RetryAttempts"):
                    # An earlier attempt may have been stored although it was answered with an error.
                    stored = self.get_object(key)
                    return stored["ETag"] if stored and stored["Body"].read() == content else None
                if status == 412 or (status == 404 and etag):
                    return None
                # 409 reports a concurrent request, which may itself fail: the object need not exist.
                if status != 409:
                    raise
            time.sleep(0.02 * 2**attempt)
        raise OSError(f"s3://{self.name}/{key} answered 409 to {CONFLICT_ATTEMPTS} conditional writes.")

    def get_object(self, key: str) -> dict[str, Any] | None:
        try:
            return dict(self.client.get_object(Bucket=self.name, Key=key))
        except self.client.exceptions.NoSuchKey:
            return None


def resolve_bucket(name: str) -> Bucket:
    settings = tuple((key, os.environ[key]) for key in os.environ if key.startswith("AWS_"))
    return _resolve_bucket(name, settings)


@functools.cache
def _resolve_bucket(name: str, _settings: tuple[tuple[str, str], ...]) -> Bucket:
    """boto3 reads the environment and the AWS profile. The bucket itself reports its region."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import ClientError

    with translate_errors(f"Cannot reach the bucket {name}"):
        # The region header is also sent with 301 and 403, so the request needs no credentials.
        config = Config(signature_version=UNSIGNED, retries={"total_max_attempts": 2})
        session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
        client = session.client("s3", config=config)
        try:
            response = client.head_bucket(Bucket=name)
        except ClientError as error:
            response = error.response
    region = response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or session.region_name
    host = urlsplit(client.meta.endpoint_url).hostname or ""
    is_amazon = host.startswith("s3.") and host.endswith((".amazonaws.com", ".amazonaws.com.cn"))
    return Bucket(name, None if is_amazon else client.meta.endpoint_url, region or "us-east-1")


@contextlib.contextmanager
def translate_errors(context: str) -> Iterator[None]:
    """Raise boto3's errors as `OSError`, like those of a disk."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError) as error:
        is_denied = isinstance(error, ClientError) and error.response["Error"].get("Code") == "AccessDenied"
        raise (PermissionError if is_denied else OSError)(f"{context}: {error}") from error
