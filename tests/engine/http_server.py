"""A loopback HTTP server of files, with range requests and configurable faults."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

SIGNATURE = "sv=1&sig=hidden/SECRET%3D"  # Azure's signatures have unescaped slashes


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = server.directory / unquote(url.path).lstrip("/")
        server.requests.append((self.command, self.path, self.headers))
        if server.is_stalled:
            server.stopped.wait()
        elif server.required_query not in url.query:
            self.send_error(403)
        elif not path.is_file():
            self.send_error(404)
        else:
            self.send_file(path)

    do_HEAD = do_GET

    def send_file(self, path):
        size, status = path.stat().st_size, 200
        start, stop = 0, size
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if match and self.server.supports_ranges:
            start, stop, status = int(match[1]), min(int(match[2]) + 1, size), 206
        self.send_response(status)
        if status == 206:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        if self.command == "GET":
            self.server.transfers.append((path.name, stop - start))
            with path.open("rb") as file, suppress(ConnectionError):
                file.seek(start)
                self.wfile.write(file.read(stop - start))

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_directory(directory):
    """Yield a server of `directory`, whose attributes record its traffic and select its faults."""
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.directory, server.url = directory, f"http://127.0.0.1:{server.server_port}"
        server.requests, server.transfers, server.stopped = [], [], threading.Event()
        server.required_query, server.supports_ranges, server.is_stalled = "", True, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()
