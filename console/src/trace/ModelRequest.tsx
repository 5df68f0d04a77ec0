import { Fragment } from "preact";
import { useState } from "preact/hooks";
import { get, sessionPath } from "../api";
import { Attachments } from "../content/Attachments";
import { Facts } from "../judge/figures";
import type { Attachment, ToolCall } from "../types";
import { asText, Button, capitalised, Code, count, ErrorNote, Loading, Segments, useLoad } from "../ui";
import type { TurnRef } from "./Details";
import type { AnswerSpan } from "./spans";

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
export function ModelRequest({
  turn,
  span: { step, seq, endSeq, model },
}: {
  turn: TurnRef;
  span: AnswerSpan;
}) {
  const { data, error, reload } = useLoad(() => load(turn, step, endSeq), [turn.turnId, seq, model]);
  if (data) return <RequestView request={data} />;
  return error ? <ErrorNote error={error} onRetry={reload} /> : <Loading label="Rebuilding the request" />;
}

export function RequestView({ request }: { request: Request }) {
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
