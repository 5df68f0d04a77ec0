"""The reference turn as a DBOS workflow that is called directly, with a step for each call."""

from dbos import DBOS, SetWorkflowID

from bench.workload import CALLS, MESSAGE

Message = dict[str, str]


@DBOS.step()
def model(messages: list[Message]) -> Message:
    results = [message for message in messages if message["role"] == "tool"]
    if len(results) == CALLS:
        return {"role": "assistant", "text": results[-1]["text"]}
    return {"role": "assistant", "call": "read", "text": MESSAGE}


@DBOS.step()
def read(text: str) -> Message:
    return {"role": "tool", "text": text[::-1]}


@DBOS.workflow()
def agent(text: str) -> str:
    messages = [{"role": "user", "text": text}]
    while "call" in (reply := model(messages)):
        messages += [reply, read(reply["text"])]
    return reply["text"]


class Peer:
    def __init__(self, database_url: str) -> None:
        DBOS(config={"name": "bench", "system_database_url": database_url, "log_level": "ERROR"})
        DBOS.launch()

    def turn(self, session: str) -> str:
        with SetWorkflowID(session):
            return agent(MESSAGE)

    def stored_messages(self, session: str) -> int:
        """The workflow's input, and each step's output."""
        return 1 + len(DBOS.list_workflow_steps(session))

    def close(self) -> None:
        DBOS.destroy()
