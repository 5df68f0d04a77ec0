from playwright.async_api import expect

from tests.console.chat import Chat
from tests.session.delivery.webhooks.conftest import receiver  # noqa: F401
from tests.session.delivery.webhooks.receiver import HANG, answer
from tests.support.model_server import say


async def test_a_failed_delivery_is_listed_and_sent_again(console, page, receiver):  # noqa: F811
    receiver.answers["/hook/"].append(answer(410))
    console.model.script(say("One."), say("Two."))
    await console.start(webhooks={"ops": receiver.config()})
    chat = await Chat.open(console)
    await chat.send("Go.")
    first = await receiver.next()
    await console.client.run("Elsewhere.")
    await receiver.next()
    deliveries = page.get_by_role("list", name="Deliveries").get_by_role("listitem")

    await page.get_by_role("link", name="Webhooks").click()
    await expect(deliveries).to_contain_text(["turn.completed to opsDelivered", "410"])
    await console.assert_accessible_anywhere()
    await page.get_by_role("radio", name="Failed").check()
    await expect(deliveries).to_contain_text([first.id])
    await expect(deliveries).to_have_count(1)
    await deliveries.get_by_role("link", name="Session").click()
    await expect(chat.box).to_be_focused()
    await page.go_back()
    await expect(page.get_by_role("radio", name="Failed")).to_be_checked()
    await expect(deliveries.get_by_role("link", name="Session")).to_be_focused()
    await page.go_forward()
    await chat.choose("Webhook deliveries")
    await chat.button("Redeliver").press("Enter")

    assert (await receiver.next()).id == first.id
    await expect(deliveries).to_contain_text("Delivered")


async def test_a_redelivery_to_a_slow_endpoint_shows_as_sending_and_goes_out_once(console, page, receiver):  # noqa: F811
    receiver.answers["/hook/"] += [answer(410), HANG]
    console.model.script(say("One."))
    await console.start(webhooks={"ops": receiver.config(timeout=60)})
    await console.client.run("Go.")
    await receiver.next()
    await console.open("/webhooks")
    delivery = page.get_by_role("list", name="Deliveries").get_by_role("listitem")
    redeliver = page.get_by_role("button", name="Redeliver")
    await expect(delivery.locator(".badge")).to_have_text("Failed")

    await redeliver.click()
    await expect(delivery.locator(".badge")).to_have_text("Sending")
    await redeliver.press("Enter")
    sent = await receiver.next()
    await page.reload()

    await expect(delivery.locator(".badge")).to_have_text("Sending")
    await expect(delivery).not_to_contain_text("the next at")
    await redeliver.press("Enter")
    # Nor does another tab, which has not heard of it yet, send it twice.
    assert (await console.client.redeliver(sent.id)).sending
    assert [each.attempts async for each in console.client.list_deliveries()] == [2]
    assert receiver.received["/hook/"].empty()
    await console.assert_accessible()
