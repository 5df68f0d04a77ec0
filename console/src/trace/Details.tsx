import { Fragment } from "preact";
import { useState } from "preact/hooks";
import { get, sessionPath } from "../api";
import { quantities } from "../budgets/format";
import { CUTS } from "../chat/entries";
import { Attachments } from "../content/Attachments";
import { ResultView } from "../content/ResultView";
import { Facts, Odds, Remark } from "../judge/figures";
import { amount, engineName, gist, likeliestFirst, percent, verdict } from "../judge/format";
import { Judged, LoggedLabel } from "../judge/LabelForm";
import { links } from "../router";
import type { Attachment, JudgeDecision, ToolCall, Usage } from "../types";
import {
  asText,
  Button,
  capitalised,
  Code,
  count,
  duration,
  enumWord,
  ErrorNote,
  Loading,
  moment,
  money,
  Segments,
  sentence,
  useLoad,
} from "../ui";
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
  const trigger = span.kind === "input" ? span.input.trigger : undefined;
  switch (span.kind) {
    case "input":
      return (
        <>
          <Facts
            facts={{
              Schedule: trigger?.schedule && (
                <a href={links.schedules(trigger.schedule)}>{trigger.schedule}</a>
              ),
              [trigger?.byAgent ? "Set by the agent" : "Set"]: trigger?.setTime && moment(trigger.setTime),
              Due: trigger?.dueTime && moment(trigger.dueTime),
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
      {span.rejection && (
        <Remark tone="warn">This answer was rejected, and is not in the chat: {span.rejection}</Remark>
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

function Call({ span: { call, history, result, late, start, child, changed } }: { span: CallSpan }) {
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
      <Code
        label={changed === undefined ? "Arguments" : "The model's arguments"}
        text={asText(call.arguments ?? "")}
      />
      {changed !== undefined && <Code label="Approved arguments" text={asText(changed)} />}
      {result && <ResultView result={result} />}
      {late && <Code label="Late result, which no model saw" text={late.text ?? ""} />}
    </>
  );
}

function threshold({ gate, threshold, denyThreshold }: JudgeDecision): string {
  if (gate === "GATE_GUARD")
    return `allow from ${percent(threshold)} safe, deny below ${percent(denyThreshold)}`;
  if (gate === "GATE_TOOL_SEARCH") return "";
  return percent(threshold) + (gate === "GATE_TOOL_SELECTION" ? " for the selected tools together" : "");
}

function applied({ mode, applied, gate }: JudgeDecision): string {
  if (applied) return "Yes";
  if (mode === "GATE_MODE_SHADOW") return "No, the gate is in shadow mode";
  return gate === "GATE_ACTION" ? "No, the fallback was taken" : "No";
}

function Judgement({ decision }: { decision: JudgeDecision }) {
  const { gate, choice, selected, reason, command, state } = decision;
  const outcomes = likeliestFirst(decision.probabilities).map(([name, probability], place) => {
    const chosen = selected?.includes(name) ?? (choice ? name === choice.picked : place === 0);
    const limits = [decision.threshold, decision.denyThreshold].filter((limit) => limit !== undefined);
    const held = gate === "GATE_GUARD" ? name === "safe" : chosen && !gate.startsWith("GATE_TOOL");
    return { name, probability, chosen, marks: held ? limits : [] };
  });
  const parameters = asText(choice?.parameters ?? {});
  return (
    <>
      {decision.failed && <Remark tone="bad">{sentence(reason ?? "the judge gave no answer")}</Remark>}
      {outcomes.length > 0 && <Odds outcomes={outcomes} />}
      <Facts
        facts={{
          Verdict: verdict(decision),
          Outcome: enumWord(choice?.outcome, "ACTION_OUTCOME"),
          Applied: applied(decision),
          Threshold: threshold(decision),
          Head: decision.headVersion,
          "Agent version": choice?.version,
          Engine: engineName(decision),
          Reason: !decision.failed && reason,
          "Asked for": choice?.proposal ? "a yes, before anything is done" : choice?.askedFor,
          Confirmed: choice?.confirmed && "by the user",
          "Not valid": choice?.invalid?.join(", "),
          "Left for later": choice?.later?.join(" / "),
          Retries: choice?.retries,
          Decision: <code>{decision.decisionId}</code>,
        }}
      />
      {command ? (
        <Judged item={{ text: gist(decision), command, state }} />
      ) : (
        state !== undefined && <Code label="What was judged" text={asText(state)} />
      )}
      {parameters !== "{}" && <Code label="Parameters" text={parameters} />}
      <LoggedLabel decision={decision} />
    </>
  );
}

interface Message {
  role: string;
  text?: string;
  calls?: ToolCall[];
  images?: Attachment[];
  attachments?: Attachment[];
  reasoning?: { text?: string }[];
}

interface Request {
  model?: string;
  providerModel?: string;
  system?: string;
  settings?: unknown;
  answerSchema?: unknown;
  textOnly?: boolean;
  tools: { name: string }[];
  messages: Message[];
}

const LATEST_MESSAGES = 8;

async function load({ sessionId, turnId }: TurnRef, step: number, beforeSeq?: number): Promise<Request> {
  const path = sessionPath(sessionId, "turns", turnId, "steps", step, "request");
  let messages: Message[] = [];
  for (let pageToken: string | undefined; ;) {
    const page: { request: Request; nextPageToken?: string } = await get(path, { pageToken, beforeSeq });
    messages = messages.concat(page.request.messages);
    pageToken = page.nextPageToken;
    if (!pageToken) return { ...page.request, messages };
  }
}

/** That of this attempt. Another in the same step may have gone to a fallback, or followed a compaction. */
function ModelRequest({ turn, span: { step, seq, endSeq, model } }: { turn: TurnRef; span: AnswerSpan }) {
  const { data, error, reload } = useLoad(() => load(turn, step, endSeq), [turn.turnId, seq, model]);
  if (data) return <RequestView request={data} />;
  return error ? <ErrorNote error={error} onRetry={reload} /> : <Loading label="Rebuilding the request" />;
}

function RequestView({ request }: { request: Request }) {
  const [view, setView] = useState("read");
  return (
    <div class="model-request stack tight" role="group" aria-label="What the model saw">
      <div class="model-request-bar">
        <div>
          <h3>What the model saw</h3>
          <p class="muted">Rebuilt from the log, before it was put into the provider's format.</p>
        </div>
        <Segments
          label="View"
          value={view}
          options={[
            { value: "read", label: "Messages" },
            { value: "json", label: "JSON" },
          ]}
          onChange={setView}
        />
      </div>
      {view === "json" ? <Code label="Request" text={asText(request)} /> : <Messages request={request} />}
    </div>
  );
}

function Messages({ request }: { request: Request }) {
  const { system, tools, messages } = request;
  const [first, setFirst] = useState(Math.max(0, messages.length - LATEST_MESSAGES));
  const settings = Object.entries(request.settings ?? {}).map(([name, value]) => [
    name,
    JSON.stringify(value),
  ]);
  return (
    <>
      <Facts facts={{ "Provider's model": request.providerModel, ...Object.fromEntries(settings) }} />
      {tools.length > 0 && (
        <details>
          <summary>
            {count(tools.length, "tool")}{" "}
            <span class="muted">{tools.map(({ name }) => name).join(", ")}</span>
          </summary>
          <Code label="Tool schemas" text={asText(tools)} />
        </details>
      )}
      {system && <Code label="System" text={system} />}
      {request.answerSchema !== undefined && (
        <Code label="Answer schema" text={asText(request.answerSchema)} />
      )}
      {first > 0 && (
        <Button small onClick={() => setFirst(0)}>
          Show {count(first, "earlier message")}
        </Button>
      )}
      {messages.slice(first).map((message, place) => (
        <Fragment key={first + place}>
          <Code label={capitalised(message.role)} text={written(message)} />
          {!request.textOnly && <Attachments parts={message.images ?? message.attachments} />}
        </Fragment>
      ))}
    </>
  );
}

function written({ text, calls = [], reasoning = [] }: Message): string {
  const thoughts = reasoning.map((part) => part.text && `(reasoning) ${part.text}`);
  const made = calls.map((call) => `→ ${call.name} ${JSON.stringify(call.arguments) ?? ""}`);
  return [...thoughts, text, ...made].filter(Boolean).join("\n");
}
