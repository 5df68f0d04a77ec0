import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { ToolCard } from "../calls/ToolCard";
import type { Conversation } from "../log/conversation";
import { isWaiting } from "../log/transcript";
import type { Entry } from "../types";
import { Button, Empty } from "../ui";
import { AnswerView, EndView, HoldView } from "./entries";
import { InputView } from "./InputView";
import { MarkView } from "./marks";

// Above the calls that one step may make, so that none that waits is out of sight.
const WINDOW = 300;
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
    if (!(event.target as Element).closest("summary, [aria-expanded]")) return;
    following.current = false;
    requestAnimationFrame(onScroll);
  }

  return { props: { ref: scroller, onScroll, onClick }, behind, toEnd };
}

export function Thread({ conversation, sent }: { conversation: Conversation; sent: number }) {
  const { session, turn, actions, transcript } = conversation;
  const { sessionId } = session;
  const all = transcript.entries;
  const stepped = new Set(all.filter((entry) => entry.answer).map((entry) => entry.turnId));
  // Inputs that no model has seen yet stay in view, below what is happening now.
  const entries = [...all.filter((entry) => !isWaiting(entry)), ...all.filter(isWaiting)];
  const [hidden, setHidden] = useState(
    Math.max(0, entries.length - actions.size - all.filter(isWaiting).length - WINDOW),
  );
  const { props, behind, toEnd } = useFollowing(sent);

  function view(entry: Entry, place: number) {
    const key = entry.seq;
    if (entry.input) {
      const queued =
        isWaiting(entry) && entry.input.input.kind === "INPUT_KIND_REQUEST" && entry.turnId !== turn?.turnId;
      return <InputView key={key} sessionId={sessionId} entry={entry} queued={queued} />;
    }
    if (entry.answer) return <AnswerView key={key} answer={entry.answer} />;
    if (entry.call)
      return (
        <ToolCard
          key={key}
          sessionId={sessionId}
          entry={entry.call}
          action={actions.get(entry.call.call.callId)}
          child={conversation.children.get(entry.call.call.callId)}
          below={conversation.actionsBelow(entry.call.call.callId)}
        />
      );
    if (entry.hold) return <HoldView key={key} hold={entry.hold} />;
    if (!entry.end) return <MarkView key={key} entry={entry} />;
    const before = entries[hidden + place - 1];
    return (
      <EndView
        key={key}
        sessionId={sessionId}
        entry={entry}
        stepped={stepped.has(entry.turnId)}
        answer={before?.turnId === entry.turnId ? before?.answer?.text : undefined}
      />
    );
  }

  return (
    <div class="chat-view">
      <div class="chat-scroll" role="region" aria-label="Conversation" tabIndex={0} {...props}>
        <div class="thread">
          {hidden > 0 && (
            <Button onClick={() => setHidden(Math.max(0, hidden - WINDOW))}>Show earlier messages</Button>
          )}
          {entries.slice(hidden).map(view)}
          {entries.length === 0 && (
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
