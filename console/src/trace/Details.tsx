import { quantities } from "../budgets/wording";
import { CUTS } from "../chat/entries";
import { Attachments } from "../content/Attachments";
import { ResultView } from "../content/ResultView";
import { Facts, Remark } from "../judge/figures";
import { amount } from "../judge/wording";
import { links } from "../router";
import type { Usage } from "../types";
import { asText, Code, duration, enumWord, money, sentence } from "../ui";
import { Judgement } from "./Judgement";
import { ModelRequest, RequestView } from "./ModelRequest";
import type { AnswerSpan, CallSpan, CompactionSpan, Span } from "./spans";

export interface TurnRef {
  sessionId: string;
  turnId: string;
}

const clock = (time?: number) =>
  time &&
  new Date(time).toLocaleTimeString(undefined, {
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    fractionalSecondDigits: 3,
  });

export function Details({ span, turn }: { span: Span; turn: TurnRef }) {
  const times = { Began: clock(span.start), Ended: clock(span.end) };
  switch (span.kind) {
    case "input":
      return (
        <>
          <Facts
            facts={{
              Accepted: times.Began,
              [span.dropped ?? "Applied"]: times.Ended,
              "Added by the plugin": span.input.plugin,
            }}
          />
          {span.input.text && <Code label="Text" text={span.input.text} />}
          <Attachments parts={span.input.images} />
          {span.input.request !== undefined && (
            <Code label="Typed request" text={asText(span.input.request)} />
          )}
          {span.input.answerSchema !== undefined && (
            <Code label="Answer schema" text={asText(span.input.answerSchema)} />
          )}
          {span.input.context !== undefined && <Code label="Context" text={asText(span.input.context)} />}
        </>
      );
    case "run":
      return (
        <Facts facts={{ ...times, Run: <code>{span.runId}</code>, Runner: <code>{span.workerId}</code> }} />
      );
    case "hold": {
      const { failure, source, reason } = span.hold;
      const cause = { Failure: enumWord(failure?.kind, "FAILURE_KIND"), Reason: failure?.message ?? reason };
      return (
        <Facts
          facts={{ ...times, By: enumWord(source, "STOP_SOURCE"), ...cause, ...usageFacts(span.usage) }}
        />
      );
    }
    case "learning":
      return (
        <p class="muted">
          The step waited while the judge learned this agent's examples. That happens once for each version.
        </p>
      );
    case "change":
      return <Facts facts={{ At: times.Began, [span.name]: span.text }} />;
    case "compaction":
      return <Compaction span={span} />;
    case "answer":
      return <Answer span={span} turn={turn} />;
    case "call":
      return <Call span={span} />;
    case "judgement":
      return <Judgement decision={span.decision} />;
  }
}

const some = (tokens?: string) => tokens && amount(tokens);

const usageFacts = (usage: Usage = {}) => ({
  "Tokens in": some(usage.inputTokens),
  "Of those, cached": some(usage.cachedTokens),
  "Written to the cache": some(usage.cacheWriteTokens),
  "Tokens out": some(usage.outputTokens),
  "Of those, reasoning": some(usage.reasoningTokens),
  Cost: usage.cost && money(usage.cost),
  Usage: usage.estimated && "Estimated from the size of the text",
});

const CAUSES: Record<string, string> = {
  COMPACTION_CAUSE_WINDOW: "The window was nearly full",
  COMPACTION_CAUSE_OVERFLOW: "The provider refused a request as too long",
  COMPACTION_CAUSE_REQUESTED: "A client asked",
};

function Compaction({ span }: { span: CompactionSpan }) {
  return (
    <>
      {span.failure && <Remark tone="bad">{sentence(span.failure.message ?? "it failed")}</Remark>}
      <Facts
        facts={{
          Began: clock(span.start),
          Cause: CAUSES[span.cause ?? ""],
          Model: span.model,
          Window: some(span.window),
          "Estimate before": some(span.tokensBefore),
          "Estimate after": some(span.tokensAfter),
          ...usageFacts(span.usage),
        }}
      />
      {span.summary && <Code label="Summary" text={span.summary} />}
    </>
  );
}

function Answer({ span, turn }: { span: AnswerSpan; turn: TurnRef }) {
  const { usage, failure, apart, retryDelayMs } = span;
  return (
    <>
      {failure && (
        <Remark tone="bad">
          {sentence(failure.message ?? "it failed")}{" "}
          {span.fallback
            ? `The model ${span.fallback} took over.`
            : retryDelayMs !== undefined && `It was sent again after ${duration(retryDelayMs)}.`}
        </Remark>
      )}
      {span.cut && <Remark tone="warn">{CUTS[span.cut]}</Remark>}
      {span.omittedTools?.map(({ name, reason }) => (
        <Remark key={name} tone="warn">
          The tool <code>{name}</code> was left out of the request. {sentence(reason ?? "")}
        </Remark>
      ))}
      <Facts
        facts={{
          Began: clock(span.start),
          Failure: enumWord(failure?.kind, "FAILURE_KIND"),
          "First text after": span.firstChunk && duration(Math.max(0, span.firstChunk - span.start)),
          ...usageFacts(usage),
          "Finish reason": span.finishReason,
        }}
      />
      {span.reasoning && <Code label="Reasoning" text={span.reasoning} />}
      {span.text && (
        <Code label={failure || span.unfinished ? "Text before it stopped" : "Answer"} text={span.text} />
      )}
      {apart ? (
        <RequestView request={{ ...apart, tools: [], messages: [{ role: "user", text: apart.text }] }} />
      ) : (
        span.model && <ModelRequest turn={turn} span={span} />
      )}
    </>
  );
}

function Call({ span: { call, history, result, late, start, child } }: { span: CallSpan }) {
  return (
    <>
      <ol class="call-history" aria-label="History">
        {history.map(({ time, text }, place) => (
          <li key={place}>
            <span class="muted">{place ? `+${duration(time - start)}` : clock(time)}</span>{" "}
            <span>{text}</span>
          </li>
        ))}
      </ol>
      {child && (
        <Facts
          facts={{
            "Child session": <a href={links.chat(child.sessionId)}>{child.agent}</a>,
            "It spent": quantities(child.spent),
          }}
        />
      )}
      <Code label="Arguments" text={asText(call.arguments ?? "")} />
      {result && <ResultView result={result} />}
      {late && <Code label="Late result, which no model saw" text={late.text ?? ""} />}
    </>
  );
}
