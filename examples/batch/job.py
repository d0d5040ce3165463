"""The job of docs/guides/batch.md. However often it is run or cut short, each order's tool runs at most once."""

import os
import sys
import time

import httpx
from tools import AuthenticatedClient, models
from tools.api.demo import demo_calculate

ORDERS = {"A-1": (3, 19.5), "A-2": (12, 4.25), "A-3": (1, 250.0)}
ATTEMPTS = 8


def total(client: AuthenticatedClient, order: str, quantity: int, price: float) -> str:
    """Raises RuntimeError where trying again would not help."""
    body = models.DemoCalculateInput(operation=models.DemoCalculateInputOperation.MULTIPLY, x=quantity, y=price)
    for attempt in range(ATTEMPTS):
        pause = min(2**attempt, 30)
        try:
            # The key names the work, and not the attempt.
            response = demo_calculate.sync_detailed(client=client, body=body, idempotency_key=f"total-{order}")
        # The second is a proxy's error page, which is no JSON.
        except (httpx.TransportError, ValueError):
            time.sleep(pause)
            continue
        result = response.parsed
        if isinstance(result, models.Problem) and result.retryable:
            time.sleep(int(response.headers.get("Retry-After", pause)))
        elif isinstance(result, models.Problem):
            raise RuntimeError(f"{result.code}: {result.detail}")
        else:
            text = " ".join(block.text or "" for block in result.content or []) if result else ""
            if not result or result.is_error:
                raise RuntimeError(f"the tool has failed: {text}")
            return text
    raise RuntimeError(f"no answer in {ATTEMPTS} attempts; run the job again")


def main() -> int:
    client, failures = AuthenticatedClient(os.environ["URL"], os.environ["KEY"]), 0
    for order, (quantity, price) in ORDERS.items():
        try:
            print(order, total(client, order, quantity, price))
        except RuntimeError as error:
            print(order, error, file=sys.stderr)
            failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
