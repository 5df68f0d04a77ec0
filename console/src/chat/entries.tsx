// Answers, and the marks of a turn that stopped or ended.
import { stopCause } from "../calls/TurnControls";
import { jsonIn } from "../content/json";
import { Remark } from "../judge/figures";
import { links } from "../router";
import { ForkButton } from "../sessions/copies";
import type { TurnStop } from "../log/transcript";
import type { AnswerEntry, CutReason, Entry } from "../types";
import { asText, Badge, classes, Code, CopyButton, count, Icon, money, roughly, StatusBadge } from "../ui";
import { Markdown } from "./Markdown";

export const CUTS: Record<CutReason, string> = {
  CUT_REASON_LENGTH: "This answer is incomplete: the model reached its limit on tokens.",
  CUT_REASON_CONTENT_FILTER: "This answer is incomplete: the provider's content filter stopped it.",
};

export const isBlank = (answer: AnswerEntry) => !answer.text && !answer.reasoning && !answer.cut;

export function AnswerView({ answer }: { answer: AnswerEntry }) {
  const streaming = answer.state === "ANSWER_STATE_STREAMING";
  const json = streaming ? undefined : jsonIn(answer.text);
  return (
    <article class={classes("answer", streaming && "streaming")} aria-label="Answer" aria-busy={streaming}>
      {answer.reasoning && (
        <details class="aside">
          <summary>
            <Icon name="right" />
            {streaming && !answer.text ? "Reasoning…" : "Reasoning"}
          </summary>
          <p class="reasoning" dir="auto">
            {answer.reasoning}
          </p>
        </details>
      )}
      {json ? (
        <Code label="JSON" text={asText(json)} whole />
      ) : (
        answer.text && <Markdown text={answer.text} />
      )}
      {answer.state === "ANSWER_STATE_PARTIAL" && <Badge icon="pause">Partial answer</Badge>}
      {answer.cut && <Remark tone="warn">{CUTS[answer.cut]}</Remark>}
    </article>
  );
}

export function TraceLink({ sessionId, turnId }: { sessionId: string; turnId: string }) {
  return (
    <a class="button quiet small" href={links.trace(sessionId, turnId)}>
      <Icon name="trace" />
      Trace
    </a>
  );
}

export function HoldView({ hold }: { hold: TurnStop }) {
  return (
    <div class="turn-mark">
      <StatusBadge status={hold.status} />
      <span class="turn-cause">{stopCause(hold)}</span>
    </div>
  );
}

interface EndProps {
  sessionId: string;
  entry: Entry;
  answer?: string;
  /** The turn took a step, from which a fork can start. */
  stepped: boolean;
}

export function EndView({ sessionId, entry, answer, stepped }: EndProps) {
  const end = entry.end!;
  const tokens = Number(end.usage?.inputTokens ?? 0) + Number(end.usage?.outputTokens ?? 0);
  const estimated = end.usage?.estimated;
  const cost = end.usage?.cost ? ` · cost ${roughly(money(end.usage.cost), estimated)}` : "";
  return (
    <div class="turn-mark ended">
      <StatusBadge status={end.status} />
      {end.answerCut && <Badge tone="warn">Cut short</Badge>}
      <span class="turn-cause">
        {stopCause(end) ||
          (tokens > 0 &&
            roughly(count(tokens, "token"), estimated) + cost + (estimated ? " (estimated)" : ""))}
      </span>
      {answer && <CopyButton text={answer} label="Copy answer" />}
      {stepped && <ForkButton sessionId={sessionId} turnId={entry.turnId} label="Fork after this turn" />}
      <TraceLink sessionId={sessionId} turnId={entry.turnId!} />
    </div>
  );
}
