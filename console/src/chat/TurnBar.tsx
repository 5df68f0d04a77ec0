import { useRef } from "preact/hooks";
import { command, sessionPath } from "../api";
import { ForRole } from "../caller";
import { stopCause, TurnControls } from "../calls/TurnControls";
import { type Conversation, isHeldByRestore } from "../log/conversation";
import { isWaiting } from "../log/transcript";
import type { Entry, ModelWait } from "../types";
import { Badge, Button, classes, count, ErrorNote, moment, StatusBadge, useAction } from "../ui";
import { TraceLink } from "./entries";

function waitingFor({
  models = [],
  tools,
  undeclared,
  busy,
  failure,
  retryTime,
  deadline,
}: ModelWait): string {
  if (tools) {
    const why = undeclared ? "None has connected yet" : busy ? "All are busy" : "None is connected";
    return `Waiting for a worker that serves ${tools.join(", ")}. ${why}`;
  }
  const model = models.join(" or ");
  if (!failure) return `In the queue for ${model}, which is at its max_concurrency`;
  const at = (time: string) => new Date(time).toLocaleTimeString();
  const next = retryTime ? `until ${at(retryTime)}, and ` : "";
  return `Waiting for ${model} ${next}at most until ${at(deadline!)}. ${stopCause({ failure })}`;
}

/** When the first of a workflow's open timers ends. */
const nextTimer = (entries: Entry[]) =>
  entries
    .flatMap(({ call }) => (call?.wait && !call.wait.forInput && !call.result ? [call.wait.expireTime!] : []))
    .sort((one, other) => Date.parse(one) - Date.parse(other))[0];

export function activity({
  turn,
  pending,
  retry,
  wait,
  learning,
  compacting,
  children,
  transcript,
  session,
}: Conversation): string {
  if (isHeldByRestore(turn) && !session.parent)
    return "Held by a restore: check it, then resume or cancel it";
  if (pending) return `${count(pending, "call")} ${pending === 1 ? "needs" : "need"} you`;
  if (!turn) return "";
  if (turn.status !== "TURN_STATUS_RUNNING")
    return session.parent ? "It goes on when its parent does" : "Resume it, or send something else";
  if (wait) return waitingFor(wait);
  if (compacting) return "Compacting the history";
  if (retry?.fallback) return `Falling back to ${retry.fallback}`;
  if (retry) return `Retry ${retry.retry}. ${stopCause(retry)}`;
  if (learning) return `Learning its examples, which happens once: ${learning.stage}`;
  if (children.size) return `Waiting for ${count(children.size, "child session")}`;
  const calling = transcript.entries.findLast(({ call }) => call?.dispatched && !call.result && !call.wait);
  if (calling) return `Calling ${calling.call!.call.name}`;
  const wakeTime = nextTimer(transcript.entries);
  return wakeTime ? `Sleeping until ${moment(wakeTime)}` : "Working on it";
}

/** The live turn's state and commands. */
export function TurnBar({ conversation }: { conversation: Conversation }) {
  const { turn, pending, retry, wait, learning, compacting, transcript } = conversation;
  const { sessionId } = conversation.session;
  if (!turn) {
    return transcript.entries.some((entry) => isWaiting(entry) && entry.input!.input.manual) ? (
      <StartBar sessionId={sessionId} />
    ) : null;
  }
  const failed =
    turn.status === "TURN_STATUS_FAILED" ? transcript.entries.findLast(({ hold }) => hold) : undefined;
  return (
    <div class="turn-bar" role="group" aria-label="Current turn">
      <StatusBadge status={turn.status} />
      <span
        class={classes("turn-activity truncate", (retry || wait || learning || compacting) && "delayed")}
        title={wait && waitingFor(wait)}
      >
        {activity(conversation)}
      </span>
      <TraceLink sessionId={sessionId} turnId={turn.turnId} />
      <TurnControls
        key={turn.turnId}
        sessionId={sessionId}
        turn={turn}
        pending={pending > conversation.pendingInWorkflows}
        isChild={!!conversation.session.parent}
        worksOn={conversation.children.size > 0 || !!nextTimer(transcript.entries)}
        reached={failed?.hold!.failure?.budget}
      />
    </div>
  );
}

/** A parked call's card stays where the call was made, which may be far up. */
export function ParkedBar({ conversation: { parked } }: { conversation: Conversation }) {
  const shown = useRef(0);
  if (!parked.length) return null;
  function show() {
    const cards = document.querySelectorAll<HTMLElement>(".thread .tool.parked");
    const card = cards[shown.current++ % cards.length];
    card?.scrollIntoView({ block: "center" });
    card?.focus({ preventScroll: true });
  }
  return (
    <div class="turn-bar" role="group" aria-label="Parked calls">
      <Badge tone="warn" icon="shield">
        Parked
      </Badge>
      <span class="turn-activity truncate" role="status">
        {count(parked.length, "call")} {parked.length === 1 ? "needs" : "need"} approval:{" "}
        {parked.map(({ tool }) => tool).join(", ")}
      </span>
      <Button small label="Show a parked call" onClick={show}>
        Show
      </Button>
    </div>
  );
}

function StartBar({ sessionId }: { sessionId: string }) {
  const action = useAction();
  return (
    <div class="turn-bar">
      <StatusBadge status="TURN_STATUS_QUEUED" />
      <span class="turn-activity truncate">Turns here wait to be started</span>
      <ForRole least="ROLE_USER">
        <Button
          small
          icon="play"
          aim={{ verb: "start", subject: sessionId }}
          busy={action.busy}
          onClick={() => action.run(() => command(sessionPath(sessionId, "start")))}
        >
          Start
        </Button>
      </ForRole>
      <ErrorNote error={action.error} />
    </div>
  );
}
