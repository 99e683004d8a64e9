"""Exception and warning classes, whose messages omit the secrets in URLs."""

import re

# A URL that has passed through `Path` has one slash or backslash.
_USER_INFO = re.compile(r"(?i)(https?:[/\\]+)[^\s/?]*@")
# The lookahead keeps the punctuation that follows a URL in a sentence.
_QUERY = re.compile(r"""(?i)(https?:[^\s?]*|/vsicurl)\?\S*?(?=['"]?[.,;:)]*(\s|$))""")


def redact_urls(text: str) -> str:
    """Remove the password and the query string, which may be a signature, from each URL."""
    return _QUERY.sub(r"\1", _USER_INFO.sub(r"\1", text))


class _RedactedMessage(Exception):
    def __init__(self, *messages: object) -> None:
        super().__init__(*(redact_urls(str(message)) for message in messages))


class SiupanError(_RedactedMessage):
    """The job cannot proceed; the message states the cause and how to fix it."""


class MismatchError(SiupanError):
    """Both images have texture, but registration found no match."""


class SiupanWarning(_RedactedMessage, UserWarning):
    """The job continues, but under an assumption or with a result that needs checking."""


def require(condition: bool, message: str) -> None:
    """Raise `SiupanError(message)` if `condition` is false."""
    if not condition:
        raise SiupanError(message)
