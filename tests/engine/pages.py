"""A parser for the HTML reports."""

import base64
import io
from html.parser import HTMLParser

from PIL import Image


class ReportPage(HTMLParser):
    """Collects the tag names, the URLs and the body text of the file at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "body":
            self.text = ""
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def decode_images(self):
        """Decode every URL as an embedded PNG; an external URL raises an error."""
        encoded = (url.removeprefix("data:image/png;base64,") for url in self.urls)
        return [Image.open(io.BytesIO(base64.b64decode(png, validate=True))) for png in encoded]

    @property
    def first_line(self):
        return self.text.strip().splitlines()[0]
