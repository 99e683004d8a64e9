"""Parse XML, JSON and `KEY = value` (ODL) metadata into one tree type."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Any

# Expat fetches no external entity, and since 2.4.1 it limits the expansion of internal ones.
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring  # nosec B405

from ..validation import create_corrupt_file_error
from .listing import ProductFile

# The terminator is required, so that a truncated last line yields no value.
_ODL_STATEMENT = re.compile(r"^[ \t]*(\w+)[ \t]*=([^\r\n;]*)[\r\n;]", re.MULTILINE)


@dataclass(frozen=True)
class Node:
    """An element. Lookups match a regular expression against upper-case tags at any depth."""

    element: Element

    @property
    def tag(self) -> str:
        return self.element.tag.rpartition("}")[2].upper()

    @property
    def value(self) -> str:
        return (self.element.text or "").strip()

    def get_attribute(self, name: str) -> str:
        return self.element.get(name, "")

    def find_all(self, pattern: str) -> Iterator["Node"]:
        regex = re.compile(pattern)
        return (node for node in map(Node, self.element.iter()) if regex.fullmatch(node.tag))

    def find_first(self, pattern: str, **child_values: str) -> "Node":
        """Return the first matching node that has all `child_values`, or an empty node."""
        for node in self.find_all(pattern):
            if all(node.get_text(tag) == value for tag, value in child_values.items()):
                return node
        return Node(Element(""))

    def get_text(self, pattern: str) -> str:
        return self.find_first(pattern).value

    def get_number(self, pattern: str) -> float | None:
        return parse_number(self.get_text(pattern))


def parse_number(value: Any) -> float | None:
    """Return `value` as a finite float, or None."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def parse_time(text: str, default_zone: tzinfo = UTC) -> datetime | None:
    """Return an ISO 8601 time converted to UTC, or None."""
    try:
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or default_zone).astimezone(UTC)
    except (ValueError, OverflowError):
        return None


def read_json(file: ProductFile) -> Any:
    try:
        return json.loads(file.read_text())
    except (ValueError, RecursionError) as error:
        raise create_corrupt_file_error(file.path, str(error)) from error


def read_metadata(file: ProductFile) -> Node:
    """Parse `file` as XML, JSON or ODL, according to its suffix."""
    suffix = file.name.lower().rpartition(".")[2]
    try:
        if suffix in ("xml", "dim"):
            return Node(fromstring(file.read_text().lstrip()))  # nosec B314
        if suffix == "json":
            return Node(_convert_json("", read_json(file)))
    except (ParseError, ValueError, LookupError, RecursionError) as error:
        raise create_corrupt_file_error(file.path, str(error)) from error
    return Node(_parse_odl(file.read_text()))


def _convert_json(key: str, value: Any) -> Element:
    element = Element(key)
    if isinstance(value, dict):
        element.extend([_convert_json(*item) for item in value.items()])
    else:
        element.text = str(value)
    return element


def _parse_odl(text: str) -> Element:
    groups = [Element("")]
    for key, raw_value in _ODL_STATEMENT.findall(text.replace("\r", "\n")):
        value = raw_value.strip().strip('"')
        if key.upper() in ("GROUP", "BEGIN_GROUP"):
            groups.append(SubElement(groups[-1], value))
        elif key.upper() != "END_GROUP":
            SubElement(groups[-1], key).text = value
        elif len(groups) > 1:
            groups.pop()
    return groups[0]
