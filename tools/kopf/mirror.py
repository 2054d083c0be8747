"""The benchmark's kopf peer of `mirror`, with async handlers."""

import asyncio
import json
import os
import ssl
from pathlib import Path
from typing import Any

import aiohttp
import kopf

OWNER = "example.com/owner-uid"
CONFIG = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
CLUSTER = CONFIG["clusters"][0]["cluster"]
TOKEN = CONFIG["users"][0]["user"]["token"]


@kopf.on.login()
def login(**_: Any) -> kopf.ConnectionInfo:
    return kopf.ConnectionInfo(server=CLUSTER["server"], ca_path=CLUSTER["certificate-authority"], token=TOKEN)


@kopf.on.startup()
async def start(settings: kopf.OperatorSettings, memo: kopf.Memo, **_: Any) -> None:
    settings.posting.enabled = False
    trust = ssl.create_default_context(cafile=CLUSTER["certificate-authority"])
    memo.session = aiohttp.ClientSession(
        CLUSTER["server"],
        headers={"Authorization": f"Bearer {TOKEN}"},
        connector=aiohttp.TCPConnector(ssl=trust, limit=48),
        raise_for_status=True,
    )


async def call(memo: kopf.Memo, method: str, path: str, **options: Any) -> Any:
    async with memo.session.request(method, path, **options) as response:
        return await response.json()


@kopf.on.create("examples.reconcilia.dev", "mirrors")
@kopf.on.update("examples.reconcilia.dev", "mirrors")
async def apply(body: kopf.Body, patch: kopf.Patch, memo: kopf.Memo, **_: Any) -> None:
    name, generation = body.meta.name, body.meta["generation"]
    metadata = {"name": name, "labels": {OWNER: body.meta.uid}}
    copy = json.dumps({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": body.spec["data"]})
    headers = {"Content-Type": "application/apply-patch+yaml"}
    paths = [f"/api/v1/namespaces/{to}/configmaps/{name}?fieldManager=peer&force=true" for to in body.spec["targets"]]
    await asyncio.gather(*(call(memo, "PATCH", path, data=copy, headers=headers) for path in paths))
    patch.status["observedGeneration"] = generation
    patch.status["conditions"] = [{"type": "Ready", "status": "True", "observedGeneration": generation}]


@kopf.on.delete("examples.reconcilia.dev", "mirrors")
async def clean_up(body: kopf.Body, memo: kopf.Memo, **_: Any) -> None:
    found = await call(memo, "GET", "/api/v1/configmaps", params={"labelSelector": f"{OWNER}={body.meta.uid}"})
    places = [copy["metadata"] for copy in found["items"]]
    paths = [f"/api/v1/namespaces/{place['namespace']}/configmaps/{place['name']}" for place in places]
    await asyncio.gather(*(call(memo, "DELETE", path) for path in paths))
