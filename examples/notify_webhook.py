"""Post a run's events to a webhook, such as that of a chat channel.

    export WEBHOOK_URL=https://...
    python examples/pretrain_sagpt.py ... --notify "python examples/notify_webhook.py"

The address is a secret, so it comes from the environment, where `ps` does not show it.
"""

import json
import os
import sys
import urllib.request
from pathlib import Path

QUIET = {"save", "recovery"}  # too frequent for a channel that people read


def main() -> None:
    event = json.load(sys.stdin)
    if event["event"] in QUIET:
        return
    if not (url := os.environ.get("WEBHOOK_URL", "")).startswith(("https://", "http://")):
        sys.exit("set WEBHOOK_URL to the webhook's address, beginning with https://")
    step = "" if event["step"] is None else f" at step {event['step']}"
    text = f"{Path(event['run']).name}: {event['event']}{step}: {event['message']}"
    body = json.dumps({"text": text, **event}).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        urllib.request.urlopen(request, timeout=30).close()
    except OSError as error:
        sys.exit(f"the webhook did not take the event: {error}")


if __name__ == "__main__":
    main()
