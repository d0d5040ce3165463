"""Uses Toolway through the packages that generate_clients.py has made.

Usage: use_clients.py FOLDER URL KEY
"""

import importlib
import io
import json
import sys
import typing
from pathlib import Path

from openapi_python_client.strings import snake_case

folder, url, key = Path(sys.argv[1]), *sys.argv[2:]
sys.path.insert(0, str(folder))


def use_gateway():
    from gateway import AuthenticatedClient, models
    from gateway.api.calls import get_call
    from gateway.api.resources import download_resource
    from gateway.api.runs import create_run
    from gateway.api.servers import import_servers, put_server
    from gateway.api.tools import call_tool, describe_tools, list_tools
    from gateway.types import File

    client = AuthenticatedClient(url, key)
    assert put_server.sync("demo", client=client, body=models.Server(builtin="demo")).name == "demo"
    assert "demo__now" in [tool.alias for tool in list_tools.sync(client=client).data]
    described = describe_tools.sync(client=client, servers=["demo", "shop"])
    assert len(described["paths"]) == 4, described
    assert call_tool.sync("demo", "now", client=client).content[0].type_ == "text"

    numbers = models.CallToolBody.from_dict({"a": 2, "b": 40})
    assert "42" in call_tool.sync("everything", "get-sum", client=client, body=numbers).content[0].text
    begun = call_tool.sync("everything", "get-sum", client=client, body=numbers, prefer="respond-async")
    assert get_call.sync(begun.id, client=client, wait=30).status == "succeeded"
    missing = call_tool.sync("everything", "nothing", client=client)
    assert (missing.status, missing.code) == (404, "not_found"), missing

    downloaded = download_resource.sync("everything", client=client, uri="demo://resource/dynamic/text/1")
    assert downloaded.payload.read().startswith(b"Resource 1")
    run = create_run.sync(client=client, body=models.RunRequest(model="p/m", input_="Hi.", servers=["demo"]))
    assert (run.status, run.output_text) == ("completed", "Hello."), run
    config = json.dumps({"mcpServers": {"imported": {"url": f"{url}/unused", "disabled": True}}})
    imported = import_servers.sync(client=client, body=File(io.BytesIO(f"// A comment.\n{config}".encode())))
    assert [server.name for server in imported.data] == ["imported"], imported


def use_real_tools(client):
    from gateway import AuthenticatedClient
    from gateway.api.actions import answer_action
    from gateway.models import ActionAnswer
    from tools import models
    from tools.api.everything import everything_get_structured_content, everything_get_tiny_image
    from tools.api.files import files_read_text_file
    from tools.api.shop import shop_order, shop_refund

    chicago = models.EverythingGetStructuredContentInputLocation.CHICAGO
    asked = models.EverythingGetStructuredContentInput(location=chicago)
    assert everything_get_structured_content.sync(client=client, body=asked).structured_content.humidity == 82
    assert "image/png" in [block.mime_type for block in everything_get_tiny_image.sync(client=client).content]
    read = files_read_text_file.sync(client=client, body=models.FilesReadTextFileInput(path=f"{folder}/cases.json"))
    assert read.structured_content.content == (folder / "cases.json").read_text()
    failed = files_read_text_file.sync(client=client, body=models.FilesReadTextFileInput(path=f"{folder}/nothing"))
    assert failed.is_error and "ENOENT" in failed.content[0].text, failed

    bell = models.ShopOrderInputItem(name="bell", cents=1)
    bicycle = models.ShopOrderInputItem(name="bicycle", cents=2**53, parts=[bell])
    order = models.ShopOrderInput(items=[bicycle], payment=models.ShopOrderInputVoucher(kind="voucher", code="x"))
    first, again = (shop_order.sync_detailed(client=client, body=order, idempotency_key="once") for _ in range(2))
    assert first.headers["Toolway-Call-Id"] == again.headers["Toolway-Call-Id"]
    receipt = first.parsed.structured_content
    assert (receipt.cents, receipt.items[0].parts[0].name, receipt.note) == (2**53 + 1, "bell", None), receipt
    assert (receipt.paid_by, receipt.speed) == ("voucher", models.ShopOrderOutputSpeed.STANDARD), receipt

    bell.cents = -1
    assert shop_order.sync(client=client, body=order).errors[0].pointer == "/items/0/parts/0/cents"
    waiting = shop_refund.sync(client=client, body=models.ShopRefundInput(cents=5), toolway_user="ada")
    assert (waiting.code, waiting.actions[0].user) == ("action_required", "ada"), waiting
    answer = answer_action.sync(waiting.actions[0].id, client=AuthenticatedClient(url, key), body=ActionAnswer(True))
    assert answer.status == "approved", answer


def body_of(operation, arguments):
    """The arguments as the first of the operation's body classes that takes them."""
    body = typing.get_type_hints(operation.sync)["body"]
    for kind in typing.get_args(body) or [body]:
        try:
            return kind.from_dict(arguments)
        except KeyError:
            continue
    raise AssertionError(f"{operation.__name__} has no class for {arguments}")


def use_awkward_tools(client):
    for case in json.loads((folder / "cases.json").read_bytes()):
        operation = importlib.import_module(f"tools.api.odd.{snake_case(case['operation_id'])}")
        for arguments in case["good"]:
            result = operation.sync(client=client, body=body_of(operation, arguments))
            assert result.to_dict().get("structuredContent") == arguments, (case["name"], result)


use_gateway()
tools_client = importlib.import_module("tools").AuthenticatedClient(url, key)
use_real_tools(tools_client)
use_awkward_tools(tools_client)
print("checked")
