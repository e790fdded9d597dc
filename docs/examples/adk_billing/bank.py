"""A stand-in for a bank. It charges once for each idempotency key."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

UNPAID = {"ann": ["A-1"], "bob": ["B-1", "B-2"]}
CHARGES: dict[str, dict[str, str]] = {}


class Bank(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        (customer,) = parse_qs(urlsplit(self.path).query)["customer"]
        paid = {charge["invoice"] for charge in CHARGES.values()}
        self.reply({"open": [one for one in UNPAID.get(customer, []) if one not in paid]})

    def do_POST(self) -> None:
        charge = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(CHARGES.setdefault(self.headers["Idempotency-Key"], charge))

    def reply(self, body: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", 8900), Bank).serve_forever()
