"""Verifies one delivery as a receiver would. Usage: verify_webhook.py SECRET HEADERS_JSON BODY"""

import json
import sys

from standardwebhooks import Webhook, WebhookVerificationError

secret, headers, body = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
payload = Webhook(secret).verify(body.encode(), headers)
assert (payload["type"], payload["data"]["user"]) == ("action.required", "Zoë")

try:
    Webhook(secret).verify(body.replace("Zoë", "Eve").encode(), headers)
except WebhookVerificationError:
    print("checked")
