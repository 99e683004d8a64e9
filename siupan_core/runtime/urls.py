"""Names of remote files, which keep their credentials out of everything that is shown or stored."""

import os
import re
from typing import Self
from urllib.parse import parse_qs

from ..errors import redact_urls

# The prefix of GDAL's file system for each scheme.
VSI_PREFIXES = {
    "http": "/vsicurl/http://",
    "https": "/vsicurl/https://",
    "s3": "/vsis3/",
    "gs": "/vsigs/",
    "az": "/vsiaz/",
}
_REMOTE_NAME = re.compile(
    rf"(vrt://)?((?i:{'|'.join(VSI_PREFIXES)})://|"
    r"(/vsi\w+/?\{?)*/vsi(curl|s3|gs|az|adls|oss|swift|webhdfs)(_streaming)?[/?])"
)


class Url(str):
    """A remote name, whose text omits the query string and the password.

    Only `unredacted` has them, so messages, logs, tags and records cannot leak them.
    """

    unredacted: str

    def __new__(cls, name: str) -> Self:
        text = name
        if name.startswith("/vsicurl?"):
            text = "/vsicurl/" + parse_qs(name.partition("?")[2]).get("url", [""])[0]
        url = super().__new__(cls, redact_urls(text.partition("?")[0]))
        url.unredacted = getattr(name, "unredacted", name)
        return url

    def __eq__(self, other: object) -> bool:  # the query may select the file
        return self.unredacted == other.unredacted if isinstance(other, Url) else str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def is_gdal_name(self) -> bool:
        """Whether this is in GDAL's own syntax, such as /vsis3/bucket/key."""
        return self.startswith(("/vsi", "vrt://"))

    @property
    def gdal_path(self) -> str:
        prefix = "vrt://" if self.startswith("vrt://") else ""
        name = self.unredacted.removeprefix(prefix)
        scheme, _, rest = name.partition("://")
        if not (file_system := VSI_PREFIXES.get(scheme.lower())):
            return prefix + name
        return prefix + file_system + (rest.replace(" ", "%20") if "curl" in file_system else rest)


def to_dataset_name(path: str | os.PathLike[str]) -> str:
    """Return `path` as a string, which is a `Url` if it names a remote file."""
    name = os.fspath(path)
    return Url(name) if _REMOTE_NAME.match(name) else name
