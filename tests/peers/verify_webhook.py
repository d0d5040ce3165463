"""Verifies one signed request as a receiver would. Usage: verify_webhook.py TYPE SECRET HEADERS_JSON BODY"""

import json
import sys

from standardwebhooks import Webhook, WebhookVerificationError

kind, secret, headers, body = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), sys.argv[4]
payload = Webhook(secret).verify(body.encode(), headers)
assert (payload["type"], payload["data"]["user"]) == (kind, "Zoë")

try:
    Webhook(secret).verify(body.replace("Zoë", "Eve").encode(), headers)
except WebhookVerificationError:
    print("checked")
