"""A small HTTP API over SQLite, whose tokens expire. Run it with RECORDS_PASSWORD set."""

import json
import os
import secrets
import sqlite3
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

# So few that you can watch a token expire.
USES_PER_TOKEN = 2
FIELDS = ("category", "year")
RECORDS = [
    ("Kind of Blue", "jazz", 1959),
    ("Time Out", "jazz", 1959),
    ("A Love Supreme", "jazz", 1965),
    ("Rubber Soul", "rock", 1965),
    ("Abbey Road", "rock", 1969),
    ("Clouds", "folk", 1969),
]


class Api(HTTPServer):
    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.password = os.environ["RECORDS_PASSWORD"]
        self.uses_left: dict[str, int] = {}
        self.database = sqlite3.connect(":memory:", check_same_thread=False)
        self.database.execute("CREATE TABLE records (title, category, year)")
        self.database.executemany("INSERT INTO records VALUES (?, ?, ?)", RECORDS)


class Handler(BaseHTTPRequestHandler):
    server: Api

    @property
    def credential(self) -> str:
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    def do_POST(self) -> None:
        """/login trades the password for a token."""
        if not secrets.compare_digest(self.credential.encode(), self.server.password.encode()):
            return self.answer(401, "The password is wrong.")
        token = secrets.token_urlsafe()
        self.server.uses_left[token] = USES_PER_TOKEN
        return self.answer(200, token)

    def do_GET(self) -> None:
        """/counts?by=FIELD counts the records that have each value of a field."""
        if not (uses := self.server.uses_left.pop(self.credential, 0)):
            return self.answer(401, "The token has expired.")
        self.server.uses_left[self.credential] = uses - 1
        field = parse_qs(urlsplit(self.path).query).get("by", [""])[0]
        if field not in FIELDS:
            return self.answer(400, f"Count by one of: {', '.join(FIELDS)}.")
        counts = self.server.database.execute(f"SELECT {field}, count(*) FROM records GROUP BY 1")
        return self.answer(200, dict(counts))

    def answer(self, status: int, value: object) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


if __name__ == "__main__":
    Api(int(sys.argv[1]) if sys.argv[1:] else 8750).serve_forever()
