"""What the examples on the runtime's pages need, and which of them are not run with their page."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "README.md": Page(
        replies=[
            say(call("refund", {"order": "17", "cents": 500})),
            say(call("refund", {"order": "17", "cents": 300})),
            say("I refunded 300 cents."),
        ],
        files={"app.py": "from pydantic_ai import Agent\n\nagent = Agent('test')\n"},
        not_run={
            "pip install": "tests/end_to_end/test_install.py installs a wheel and a git URL",
            "make test": "it runs this test",
        },
    ),
    "docs/guides/goals.md": Page(
        replies=[say(call("finish_goal", {"status": "met", "reason": "They are."})), say("All in order.")]
    ),
    "docs/guides/history.md": Page(replies=[say("Teal.")]),
    "docs/guides/models.md": Page(replies=[say('{"age": 35}')]),
    "docs/guides/other-languages.md": Page(
        run_by=dict.fromkeys(["grpcurl", "call "], "tests/clients/test_grpcurl.py"),
        not_run={"make stubs-": "`make test-clients` builds both examples and runs them"},
    ),
    "docs/guides/plugins.md": Page(
        replies=[
            say(call("write_file", {"path": "LICENSE", "content": ""})),
            say("I may not change that file."),
        ]
    ),
    "docs/reference/cli.md": Page(replies=[say("Nothing yet.")]),
    "docs/reference/client.md": Page(replies=[say("The highest ", "of the month.")]),
    "docs/reference/http.md": Page(
        replies=[say(call("write_file", {"path": "note.txt", "content": "hello"})), say("Written.")]
    ),
}
