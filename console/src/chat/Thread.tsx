import { Fragment } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useLacksRole } from "../caller";
import { ActionCard, ToolCard } from "../calls/ToolCard";
import type { Conversation } from "../log/conversation";
import { isQueued, isWaiting, withdrawnTurns } from "../log/transcript";
import type { Entry } from "../types";
import { Button, Clock, dayOf, Empty, ErrorNote, useAction } from "../ui";
import { AnswerView, EndView, HoldView, isBlank } from "./entries";
import { FindBar, type Sought, useFinding, useShowing } from "./find";
import { InputView } from "./InputView";
import { MarkView } from "./marks";
import { readEarlier } from "./useConversation";

const NEAR_END_PX = 48;

/** Keeps a growing box scrolled to its end, unless the reader has scrolled up. */
function useFollowing(sent: number) {
  const scroller = useRef<HTMLDivElement>(null);
  const following = useRef(true);
  const lastTop = useRef(0);
  const [behind, setBehind] = useState(false);

  function toEnd() {
    following.current = true;
    scroller.current!.scrollTop = scroller.current!.scrollHeight;
  }

  function onScroll() {
    // A scroll can be reported after the page has been left.
    if (!scroller.current) return;
    const { scrollTop, scrollHeight, clientHeight } = scroller.current;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) following.current = true;
    else if (scrollTop < lastTop.current) following.current = false;
    lastTop.current = scrollTop;
    setBehind(!following.current);
  }

  useLayoutEffect(toEnd, [sent]);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(() => following.current && toEnd());
    observer.observe(scroller.current!);
    observer.observe(scroller.current!.firstElementChild!);
    return () => observer.disconnect();
  }, []);

  // What a reader unfolds must stay where they can see it.
  function onClick(event: MouseEvent) {
    if ((event.target as Element).closest("summary, [aria-expanded]")) stay();
  }

  function stay() {
    following.current = false;
    requestAnimationFrame(onScroll);
  }

  return { props: { ref: scroller, onScroll, onClick }, behind, toEnd, stay };
}

/** A suspension is shown by the cards of the calls that wait. */
const isShown = ({ answer, hold }: Entry) =>
  !(answer && isBlank(answer)) && hold?.status !== "TURN_STATUS_SUSPENDED";

/** The date, where it differs from that of the entry before. Both are in the reader's time zone. */
function DayMark({ time, before }: { time?: string; before?: string }) {
  const [day, dayBefore] = [time, before].map((each) => dayOf(Date.parse(each ?? ""), false));
  if (!time || day === dayBefore) return null;
  return (
    <time class="day-mark" dateTime={day}>
      {new Date(time).toLocaleDateString(undefined, { dateStyle: "full" })}
    </time>
  );
}

interface Props {
  conversation: Conversation;
  /** How many messages the reader has sent. Each brings the end into view. */
  sent: number;
  /** Its text is empty unless a search led here. */
  sought: Sought;
}

export function Thread({ conversation, sent, sought }: Props) {
  const finding = useFinding(conversation, sought);
  const { session, turn, transcript } = conversation;
  const { sessionId } = session;
  const all = transcript.entries;
  const answers = new Map(all.filter((entry) => entry.answer).map((entry) => [entry.turnId, entry.answer!]));
  const ends = new Map(all.filter((entry) => entry.end).map((entry) => [entry.turnId, entry.end!]));
  // The end of such a turn is shown on its message. In the log's order, it would seem to end the running turn.
  const withdrawn = withdrawnTurns(all);
  const past = all.filter(
    (entry) => isShown(entry) && !isWaiting(entry) && !(entry.end && withdrawn.has(entry.turnId)),
  );
  const priority = ({ input, seq }: Entry) => (input!.input.goesFirst ? seq : 0);
  // Inputs that no model has seen yet stay in view, below what is happening now.
  const entries = [...past, ...all.filter(isWaiting).sort((one, other) => priority(other) - priority(one))];
  const earlier = useAction();
  const onlyReads = useLacksRole("ROLE_USER");
  const { props, behind, toEnd, stay } = useFollowing(sent);
  useShowing(finding, stay);
  const unread = conversation.parked.filter(
    ({ callId }) => !all.some(({ call }) => call?.call.callId === callId),
  );

  function view(entry: Entry) {
    const found = entry.seq === finding.current;
    if (entry.input)
      return (
        <InputView
          sessionId={sessionId}
          entry={entry}
          sought={found}
          queued={isQueued(entry, turn?.turnId)}
          withdrawal={withdrawn.has(entry.turnId) ? ends.get(entry.turnId) : undefined}
        />
      );
    if (entry.answer)
      return (
        <>
          <AnswerView answer={entry.answer} />
          {entry.answer.text && <Clock time={entry.time} />}
        </>
      );
    if (entry.call)
      return (
        <ToolCard
          sessionId={sessionId}
          sought={found}
          entry={entry.call}
          end={ends.get(entry.turnId)}
          action={conversation.action(entry.call.call.callId)}
          child={conversation.children.get(entry.call.call.callId)}
          below={conversation.actionsBelow(entry.call.call.callId)}
        />
      );
    if (entry.hold) return <HoldView hold={entry.hold} />;
    if (!entry.end) return <MarkView entry={entry} />;
    return (
      <EndView
        sessionId={sessionId}
        entry={entry}
        stepped={answers.has(entry.turnId)}
        answer={answers.get(entry.turnId)?.text}
      />
    );
  }

  return (
    <div class="chat-view">
      {sought.text && <FindBar {...finding} />}
      <div class="chat-scroll" role="region" aria-label="Conversation" tabIndex={0} {...props}>
        <div class="thread">
          {conversation.earlierPageToken && (
            <Button busy={earlier.busy} onClick={() => earlier.run(() => readEarlier(conversation))}>
              Show earlier messages
            </Button>
          )}
          <ErrorNote error={earlier.error} />
          {unread.map(({ requestId, callId }) => (
            <ActionCard key={requestId} sessionId={sessionId} action={conversation.action(callId)!} />
          ))}
          {entries.map((entry, place) => (
            <Fragment key={entry.seq}>
              <DayMark time={entry.time} before={entries[place - 1]?.time} />
              <div class="entry" aria-current={entry.seq === finding.current || undefined}>
                {view(entry)}
              </div>
            </Fragment>
          ))}
          {entries.length === 0 && onlyReads && <Empty icon="chat" title="No messages yet" />}
          {entries.length === 0 && !onlyReads && (
            <Empty icon="chat" title={`Start with a message to ${session.agent}`}>
              <p>
                You can steer or stop the agent while it works, and leave at any time: the turn goes on
                without you.
              </p>
            </Empty>
          )}
        </div>
      </div>
      {behind && (
        <Button small icon="down" onClick={toEnd}>
          Latest
        </Button>
      )}
    </div>
  );
}
