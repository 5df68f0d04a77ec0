import { useState } from "preact/hooks";
import { useAgents } from "../agents/useAgents";
import { useLacksRole } from "../caller";
import type { Conversation } from "../log/conversation";
import { isQueued, withdrawnTurns } from "../log/transcript";
import { links } from "../router";
import { sessionTitle } from "../sessions/title";
import { lastList } from "../shell/places";
import { TimerBar } from "../timers/TimerList";
import { Badge, Empty, enumWord, ErrorNote, Loading, Page, PageHeader } from "../ui";
import { Composer } from "./Composer";
import { CUTS } from "./entries";
import { SessionMenu } from "./SessionMenu";
import { SessionStatus } from "./SessionStatus";
import { Thread } from "./Thread";
import { activity, ParkedBar, TurnBar } from "./TurnBar";
import { useConversation } from "./useConversation";

/** For a screen reader: changes of state and whole answers, and not each chunk. */
function announcement(conversation: Conversation): string {
  const { turn, transcript } = conversation;
  if (turn) return `Turn ${enumWord(turn.status, "TURN_STATUS")}. ${activity(conversation)}`;
  const withdrawn = withdrawnTurns(transcript.entries);
  const ended = transcript.entries.findLast((entry) => entry.end && !withdrawn.has(entry.turnId));
  const said = transcript.entries.findLast((entry) => entry.answer && entry.turnId === ended?.turnId);
  const cut = ended?.end!.answerCut;
  return ended
    ? `Turn ${enumWord(ended.end!.status, "TURN_STATUS")}. ${cut ? `${CUTS[cut]} ` : ""}${said?.answer!.text?.slice(0, 500) ?? ""}`
    : "";
}

export function ChatPage({ sessionId, query }: { sessionId: string; query: URLSearchParams }) {
  const { conversation, link, error } = useConversation(sessionId);
  const agents = useAgents().data;
  const onlyReads = useLacksRole("ROLE_USER");
  const [sent, setSent] = useState(0);
  const list = lastList.value;

  if (error?.reason === "UNKNOWN_SESSION") {
    return (
      <Page title="Session" back={list}>
        <Empty icon="ban" title="There is no such session">
          <p>It was deleted, or the link is for another server.</p>
        </Empty>
      </Page>
    );
  }
  if (error || !conversation) {
    return (
      <Page title="Session" back={list} subtitle={!error && link === "reconnecting" && "Reconnecting…"}>
        {error ? <ErrorNote error={error} onRetry={() => location.reload()} /> : <Loading />}
      </Page>
    );
  }

  const { session, turn, pending, transcript } = conversation;
  const agent = agents?.find(({ name }) => name === session.agent);
  const first = transcript.entries.find(
    ({ input }) =>
      input?.input.kind === "INPUT_KIND_REQUEST" &&
      !input.input.compacts &&
      !input.input.approval &&
      !input.input.trigger &&
      input.state !== "INPUT_STATE_REPLACED",
  );
  const title = sessionTitle({ ...session, title: session.title ?? first?.input!.input.text?.slice(0, 120) });
  return (
    <div class="chat">
      <PageHeader
        title={title}
        back={session.parent ? { href: links.chat(session.parent.sessionId), label: "Parent session" } : list}
        subtitle={
          <span class="truncate">
            {session.agent} · {sessionId}
          </span>
        }
        actions={
          <>
            <span role="status" aria-label="Connection">
              {link === "live" ? (
                <span class="live">Live</span>
              ) : link === "reconnecting" ? (
                <Badge tone="warn" icon="spinner">
                  Reconnecting
                </Badge>
              ) : (
                <span class="live off">{link === "paused" ? "Paused" : "Connecting"}</span>
              )}
            </span>
            <SessionMenu conversation={conversation} agent={agent} title={title} />
          </>
        }
      />
      <SessionStatus conversation={conversation} />
      <Thread
        conversation={conversation}
        sent={sent}
        sought={{ text: query.get("find") ?? "", seq: Number(query.get("at")) }}
      />
      <div class="chat-foot">
        <TimerBar session={session} />
        <ParkedBar conversation={conversation} />
        <TurnBar conversation={conversation} />
        {onlyReads ? (
          <p class="muted">Sending a message needs the role user.</p>
        ) : agent?.isWorkflow && session.parent ? (
          <p class="muted">A workflow reads only the request that its parent gave it.</p>
        ) : (
          <Composer
            agent={agent}
            isChild={!!session.parent}
            sessionId={sessionId}
            turn={turn}
            pending={pending}
            queued={transcript.entries.filter((entry) => isQueued(entry, turn?.turnId)).length}
            onSent={() => setSent((before) => before + 1)}
          />
        )}
      </div>
      <p class="visually-hidden" role="status" aria-label="Progress">
        {announcement(conversation)}
      </p>
    </div>
  );
}
