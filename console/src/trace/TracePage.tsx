import { useEffect, useState } from "preact/hooks";
import { type ApiError, get, pause, sessionPath } from "../api";
import { CUTS } from "../chat/entries";
import { Remark, Tile, Tiles } from "../judge/figures";
import { amount } from "../judge/format";
import { go, links } from "../router";
import { type Link, watch } from "../stream";
import type { GetSessionResponse, GetTurnEventsResponse, LogEvent } from "../types";
import {
  Badge,
  Button,
  count,
  duration,
  ErrorNote,
  Loading,
  money,
  Page,
  roughly,
  sentence,
  StatusBadge,
  Time,
  useLoad,
} from "../ui";
import type { TurnRef } from "./Details";
import { TraceFold } from "./fold";
import { hasFailed, lengthOf, ofKind, type Trace, used } from "./spans";
import { Waterfall } from "./Waterfall";

const TICK_MS = 250;

async function load({ sessionId, turnId }: TurnRef) {
  const trace = new TraceFold(turnId);
  let page: GetTurnEventsResponse | undefined;
  do {
    const pageToken: string | undefined = page?.nextPageToken;
    page = await get<GetTurnEventsResponse>(sessionPath(sessionId, "turns", turnId, "events"), { pageToken });
    for (const event of page.events ?? []) trace.apply(event);
  } while (page.nextPageToken);
  const { watermark, number, previousTurnId } = page;
  trace.nextTurnId = page.nextTurnId;
  const { session } = await get<GetSessionResponse>(sessionPath(sessionId));
  return { trace, session, watermark, number, previousTurnId };
}

/** The turn as it stood, kept current by the events since. */
function useTrace(turn: TurnRef) {
  const { data, error: unread, reload } = useLoad(() => load(turn), [turn.sessionId, turn.turnId]);
  const [, redraw] = useState({});
  const [link, setLink] = useState<Link>();
  const [error, setError] = useState<ApiError>();
  useEffect(() => {
    setError(undefined);
    if (!data) return;
    return watch<LogEvent>(turn.sessionId, data.watermark, {
      onEvents(events) {
        for (const event of events) data.trace.apply(event);
        redraw({});
      },
      onLink: setLink,
      // The cursor is refused after a restore, and what is on the page is then no longer true.
      onError: (error) => (error.reason === "INVALID" ? void pause(250).then(reload) : setError(error)),
    });
  }, [data]);
  return { data, link, problem: error ?? unread, reload };
}

function useNow(ticking: boolean): number {
  const [, tick] = useState(0);
  useEffect(() => {
    const timer = ticking ? setInterval(() => tick(Date.now()), TICK_MS) : undefined;
    return () => clearInterval(timer);
  }, [ticking]);
  return Date.now();
}

export function TracePage(turn: TurnRef) {
  const { sessionId } = turn;
  const { data, link, problem, reload } = useTrace(turn);
  const trace = data?.trace;
  const now = useNow(!trace?.whole.end);
  const neighbour = (other: string | undefined, icon: "left" | "right", label: string) => (
    <Button icon={icon} label={label} disabled={!other} onClick={() => go(links.trace(sessionId, other!))} />
  );
  return (
    <Page
      title={data ? `Trace of turn ${data.number}` : "Trace"}
      back={{ href: links.chat(sessionId), label: "Back to the chat" }}
      subtitle={
        trace && (
          <>
            <span role="status">
              <StatusBadge status={trace.status} />
            </span>
            {link === "reconnecting" && <Badge tone="warn">Reconnecting</Badge>}
            <span>
              {data.session.agent} · <Time time={new Date(trace.whole.start).toISOString()} />
            </span>
          </>
        )
      }
      actions={
        <>
          {neighbour(data?.previousTurnId, "left", "Previous turn")}
          {neighbour(trace?.nextTurnId, "right", "Next turn")}
        </>
      }
    >
      <ErrorNote error={problem} onRetry={problem?.transient ? reload : undefined} />
      {trace ? (
        <>
          <Standing trace={trace} sessionId={sessionId} />
          <Totals trace={trace} now={now} />
          <Waterfall trace={trace} now={now} turn={turn} />
        </>
      ) : (
        !problem && <Loading />
      )}
    </Page>
  );
}

const STANDINGS: Partial<Record<Trace["status"], string>> = {
  TURN_STATUS_QUEUED: "This turn has not started. Its steps will appear as they happen.",
  TURN_STATUS_SUSPENDED: "This turn waits for an answer.",
  TURN_STATUS_INTERRUPTED: "This turn was stopped.",
  TURN_STATUS_FAILED: "This turn failed.",
  TURN_STATUS_CANCELLED: "This turn was cancelled.",
  TURN_STATUS_REJECTED: "A hook rejected this turn.",
};

function Standing({ trace: { status, stop, whole }, sessionId }: { trace: Trace; sessionId: string }) {
  if (stop?.answerCut) return <Remark tone="warn">{CUTS[stop.answerCut]}</Remark>;
  if (!STANDINGS[status]) return null;
  const held = stop && !whole.end;
  return (
    <Remark tone={stop?.failure ? "bad" : held ? "warn" : "neutral"}>
      <strong>{STANDINGS[status]}</strong> {sentence(stop?.failure?.message ?? stop?.reason ?? "")}{" "}
      {held && <a href={links.chat(sessionId)}>Continue it in the chat</a>}
    </Remark>
  );
}

function Totals({ trace: { whole, idle, spans }, now }: { trace: Trace; now: number }) {
  const waited = idle.reduce((sum, wait) => sum + lengthOf(wait, now), 0);
  const answers = ofKind(spans, "answer");
  const calls = ofKind(spans, "call");
  const decisions = ofKind(spans, "judgement").map((span) => span.decision);
  const failedCalls = calls.filter(hasFailed).length;
  // A choice has counted the requests for its parameters itself.
  const retries =
    answers.filter((span) => span.retryDelayMs !== undefined && span.apart?.purpose !== "parameters").length +
    decisions.reduce((sum, decision) => sum + (decision.choice?.retries ?? 0), 0);
  const { input, output, estimated, cost: ownCost } = used(spans);
  const ofChildren = calls.reduce((sum, { child }) => sum + Number(child?.spent?.cost ?? 0), 0);
  const cost = ownCost + ofChildren;
  return (
    <Tiles>
      <Tile
        label="Duration"
        value={duration(lengthOf(whole, now))}
        detail={waited > 0 && `${duration(waited)} waiting`}
      />
      <Tile
        label="Steps"
        value={amount(Math.max(answers.at(-1)?.step ?? 0, calls.at(-1)?.step ?? 0))}
        detail={`in ${count(ofKind(spans, "run").length, "run")}`}
      />
      <Tile
        label="Tokens"
        value={roughly(amount(input + output), estimated)}
        detail={`${amount(input)} in, ${amount(output)} out${estimated ? ", partly estimated" : ""}`}
      />
      {cost > 0 && (
        <Tile
          label="Cost"
          value={roughly(money(cost), estimated)}
          detail={ofChildren > 0 && `${money(ofChildren)} by children`}
        />
      )}
      <Tile
        label="Tool calls"
        value={amount(calls.length)}
        detail={failedCalls > 0 && `${failedCalls} did not succeed`}
      />
      <Tile label="Retries" value={amount(retries)} />
      <Tile
        label="Judgements"
        value={amount(decisions.length)}
        detail={decisions.length > 0 && `${decisions.filter((decision) => decision.applied).length} applied`}
      />
    </Tiles>
  );
}
