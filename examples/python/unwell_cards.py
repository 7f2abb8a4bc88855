"""Prints each card that has not passed, with its last figures.

FLEETCTL_VIEWER_TOKEN=... python3 unwell_cards.py https://head:7412 ca.pem
"""

import json
import os
import ssl
import sys
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen


def get(route: str) -> Any:
    """The JSON of one route under /api."""
    url, ca_file = sys.argv[1:]
    headers = {"Authorization": "Bearer " + os.environ["FLEETCTL_VIEWER_TOKEN"]}
    tls = ssl.create_default_context(cafile=ca_file)
    try:
        with urlopen(Request(f"{url}/api/{route}", headers=headers), context=tls, timeout=60) as answer:
            return json.load(answer)
    except HTTPError as refusal:
        sys.exit(json.load(refusal)["error"])


for device in get("fleet")["devices"]:
    if device["uuid"] and device["verdict"] != "pass":
        print(device["id"], device["verdict"], device["reason"])
        for run in get("cards/" + quote(device["uuid"]))["measurements"][-5:]:
            print(f"  {run['time']}: {run['memory_gb_per_s']} GB/s, {run['peak_temperature_c']} C")
