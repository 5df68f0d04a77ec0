import "./trace.css";
import { useEffect, useMemo, useState } from "preact/hooks";
import { type ApiError, get, sessionPath } from "../api";
import { CUTS } from "../chat/entries";
import { Remark, Tile, Tiles } from "../judge/figures";
import { amount } from "../judge/wording";
import { go, links } from "../router";
import { type Link, watch } from "../stream";
import type { Session } from "../types";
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
import { lengthOf, ofKind, type Trace, type TraceEvent, used } from "./spans";
import { Waterfall } from "./Waterfall";

const TICK_MS = 250;

function useTrace({ sessionId, turnId }: TurnRef) {
  const trace = useMemo(() => new TraceFold(turnId), [sessionId, turnId]);
  const [, redraw] = useState({});
  const [link, setLink] = useState<Link>();
  const [error, setError] = useState<ApiError>();
  useEffect(() => {
    setError(undefined);
    // From the start, since a turn may read notes that were stored long before it.
    return watch<TraceEvent>(sessionId, 0, {
      onEvents(events) {
        for (const event of events) trace.apply(event);
        redraw({});
      },
      onLink: setLink,
      onError: setError,
    });
  }, [trace]);
  return { trace, link, error };
}

function useNow(ticking: boolean): number {
  const [, tick] = useState(0);
  useEffect(() => {
    const timer = ticking ? setInterval(() => tick(Date.now()), TICK_MS) : undefined;
    return () => clearInterval(timer);
  }, [ticking]);
  return Date.now();
}

async function loadSession({ sessionId, turnId }: TurnRef): Promise<Session> {
  // The turn is read only to be refused if there is none.
  await get(sessionPath(sessionId, "turns", turnId));
  return (await get<{ session: Session }>(sessionPath(sessionId))).session;
}

export function TracePage(turn: TurnRef) {
  const { sessionId, turnId } = turn;
  const session = useLoad(() => loadSession(turn), [sessionId, turnId]);
  const { trace, link, error } = useTrace(turn);
  const place = trace.turnIds.indexOf(turnId);
  const ready = session.data && place >= 0 && trace.seq >= (session.data.lastSeq ?? 0);
  const now = useNow(!trace.whole.end);
  const problem = error ?? session.error;
  const neighbour = (by: number, icon: "left" | "right", label: string) => {
    const other = trace.turnIds[place + by];
    return (
      <Button
        icon={icon}
        label={label}
        disabled={!ready || !other}
        onClick={() => go(links.trace(sessionId, other!))}
      />
    );
  };
  return (
    <Page
      title={ready ? `Trace of turn ${place + 1}` : "Trace"}
      back={{ href: links.chat(sessionId), label: "Back to the chat" }}
      subtitle={
        ready && (
          <>
            <span role="status">
              <StatusBadge status={trace.status} />
            </span>
            {link === "reconnecting" && <Badge tone="warn">Reconnecting</Badge>}
            <span>
              {session.data!.agent} · <Time time={new Date(trace.whole.start).toISOString()} />
            </span>
          </>
        )
      }
      actions={
        <>
          {neighbour(-1, "left", "Previous turn")}
          {neighbour(1, "right", "Next turn")}
        </>
      }
    >
      <ErrorNote error={problem} onRetry={problem?.transient ? session.reload : undefined} />
      {ready ? (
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
  const failedCalls = calls.filter(({ result }) => result && result.status !== "RESULT_STATUS_OK").length;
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
        value={amount(answers.at(-1)?.step)}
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
