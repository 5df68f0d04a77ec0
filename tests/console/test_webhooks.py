from playwright.async_api import expect

from tests.console.chat import Chat
from tests.support.model_server import say
from tests.webhooks.conftest import receiver  # noqa: F401
from tests.webhooks.receiver import answer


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
    await chat.choose("Webhook deliveries")
    await chat.button("Redeliver").press("Enter")

    assert (await receiver.next()).id == first.id
    await expect(deliveries).to_contain_text("Delivered")
