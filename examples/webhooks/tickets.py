"""Plays both ends: GitHub, which reports five quick edits of a ticket and repeats one of them,
and your application, which receives the one summary."""

import argparse
import hmac
import json
import os
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import Request, urlopen

from standardwebhooks import Webhook


class Summaries(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        result = Webhook(os.environ["TICKETS_CALLBACK_SECRET"]).verify(body, dict(self.headers))
        if result["status"] == "ok":
            summary = result["body"]["choices"][0]["message"]["content"]
            print(f"Summary of ticket {result['source']['entity']}: {summary}")
        else:
            print(f"No summary: {result['error']['message']}")
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def edit(gateway, number):
    issue = {
        "id": 42,
        "title": f"Checkout fails (edit {number})",
        "body": "Paying by card shows a blank page since Tuesday's release.",
        "updated_at": datetime.now(UTC).isoformat(),
    }
    body = json.dumps({"action": "edited", "issue": issue}).encode()
    signature = hmac.new(os.environ["TICKETS_SECRET"].encode(), body, "sha256").hexdigest()
    headers = {
        "Content-Type": "application/json",
        "X-GitHub-Event": "issues",
        "X-GitHub-Delivery": str(uuid.uuid4()),
        "X-Hub-Signature-256": f"sha256={signature}",
    }
    return Request(f"{gateway}/webhooks/tickets", body, headers)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gateway", default="http://127.0.0.1:8400")
parser.add_argument("--port", type=int, default=9100, help="The one in callback_url.")
given = parser.parse_args()

with HTTPServer(("127.0.0.1", given.port), Summaries) as application:
    edits = [edit(given.gateway, number) for number in range(1, 6)]
    for delivery in [*edits, edits[1]]:
        with urlopen(delivery) as response:
            print(f"Delivery {delivery.get_header('X-github-delivery')}: {response.status}")
    application.handle_request()
