"""The chat page, as a person sees it."""

from playwright.async_api import expect


class Chat:
    def __init__(self, page, session_id):
        self.page = page
        self.session_id = session_id
        self.box = page.get_by_role("textbox", name="Message")
        self.inputs = page.get_by_role("article", name="Input")
        self.answers = page.get_by_role("article", name="Answer")
        self.connection = page.get_by_role("status", name="Connection")
        self.progress = page.get_by_role("status", name="Progress")
        self.dialog = page.get_by_role("dialog")
        self.standing = page.get_by_role("region", name="About this session")
        self.alert = page.get_by_role("alert")

    @classmethod
    async def open(cls, console, agent=""):
        """On a new session."""
        chat = cls(console.page, await console.client.create_session(agent))
        await console.open(f"/sessions/{chat.session_id}")
        await expect(chat.connection).to_have_text("Live")
        return chat

    async def send(self, text, mode=None):
        if mode:
            await self.page.get_by_role("radio", name=mode).check()
        await self.box.fill(text)
        await self.box.press("Enter")
        await expect(self.box).to_have_value("")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def choose(self, item):
        """From the session's menu."""
        await self.button("Session menu").click()
        await self.page.get_by_role("group", name="Session menu").get_by_text(item).click()

    async def confirm(self, name):
        await self.dialog.get_by_role("button", name=name, exact=True).click()
        await expect(self.dialog).to_have_count(0)

    def mark(self, name):
        return self.page.get_by_role("note", name=name)

    def card(self, tool):
        return self.page.get_by_role("group", name=f"Call to {tool}")

    def input(self, text):
        return self.inputs.filter(has_text=text)

    async def until_turn(self, status):
        await expect(self.progress).to_contain_text(f"Turn {status}.")
