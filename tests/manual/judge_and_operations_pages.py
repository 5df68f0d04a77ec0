"""The same as runtime_pages, for the pages on the judge and on operations."""

from tests.manual.reader import Page
from tests.support.model_server import say

SERVED = "tests/manual/test_served_examples.py"
BACKUP = "tests/session/transfer/restores/test_commands.py"

ENTRIES = {
    "docs/guides/judge.md": Page(
        replies=[say("Boil water and vinegar."), say("Mount Everest is 8,849 metres high.")],
        variables={"PILOTHOUSE_READER": "true"},
        run_by={"judge teach --question team.json": "tests/cli/commands/test_judge.py"},
    ),
    "docs/guides/decision-agents.md": Page(
        run_by={"agent teach desk": "tests/judge/versions/test_real_turns.py"}
    ),
    "docs/reference/judge.md": Page(run_by=dict.fromkeys(("serve judge", "TypeSafeClient"), SERVED)),
    "docs/operations/operations.md": Page(
        run_by={"serve session": SERVED, "lifespan": "tests/launcher/processes/test_application.py"}
    ),
    "docs/operations/backup.md": Page(
        run_by=dict.fromkeys(("backups/monday", "pilothouse waiting", "--mark"), BACKUP)
    ),
    "docs/operations/events-stream.md": Page(
        run_by={"consumer.py": "tests/end_to_end/replicas/test_consumer_example.py"}
    ),
    "docs/operations/deploy.md": Page(
        not_run={"docker ": "It needs Docker.", "kubectl ": "It needs a Kubernetes cluster with nodes."}
    ),
    "docs/operations/chaos.md": Page(
        not_run={"make chaos": "A full run takes about nine minutes. tests/chaos has short ones."}
    ),
}
