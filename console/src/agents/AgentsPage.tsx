import { get } from "../api";
import { Aside } from "../chat/marks";
import { Remark } from "../judge/figures";
import { go, links } from "../router";
import type { Agent } from "../types";
import {
  asText,
  Badge,
  Code,
  count,
  Empty,
  ErrorNote,
  Field,
  Loading,
  Page,
  sentence,
  type Tone,
  useLoad,
} from "../ui";
import { useAgents } from "./useAgents";

const REFRESH_MS = 10_000;

const ORIGINS = {
  TOOL_ORIGIN_BUILT_IN: "Built in",
  TOOL_ORIGIN_PYTHON: "Python",
  TOOL_ORIGIN_EXTERNAL: "External",
  TOOL_ORIGIN_MCP: "MCP",
  TOOL_ORIGIN_AGENT: "Another agent",
};
const POLICIES = {
  TOOL_POLICY_ALLOW: ["Allowed", "good"],
  TOOL_POLICY_ASK: ["Asks first", "warn"],
  TOOL_POLICY_DENY: ["Denied", "bad"],
} satisfies Record<string, [string, Tone]>;

interface Tool {
  schema: { name: string; description?: string; parameters?: unknown };
  origin: keyof typeof ORIGINS;
  server?: string;
  readOnly?: boolean;
  policy: keyof typeof POLICIES;
}

interface Server {
  name: string;
  connected?: boolean;
  error?: string;
  tools?: number;
  trusted?: boolean;
  problems?: string[];
}

function ServerItem({ name, connected, error, tools = 0, trusted, problems = [] }: Server) {
  return (
    <li>
      <div class="row">
        <strong>{name}</strong>

        <Badge tone={connected ? "good" : "bad"} icon={connected ? "check" : "alert"}>
          {connected ? "Connected" : "Not connected"}
        </Badge>
      </div>
      <p class="muted">
        {count(tools, "tool")} · its read-only hints {trusted ? "count" : "do not count"}
      </p>
      {error && <Remark tone="bad">{sentence(error)}</Remark>}
      {problems.map((problem) => (
        <Remark key={problem} tone="warn">
          {problem}
        </Remark>
      ))}
    </li>
  );
}

function ToolItem({ schema, origin, server, readOnly, policy }: Tool) {
  const [word, tone] = POLICIES[policy];
  return (
    <li>
      <div class="row">
        <strong>
          <code>{schema.name}</code>
        </strong>
        <span class="muted">
          {ORIGINS[origin]}
          {server && ` server ${server}`}
          {readOnly && " · read-only"}
        </span>
        <Badge tone={tone}>{word}</Badge>
      </div>
      <p class="muted truncate" dir="auto">
        {schema.description}
      </p>
      <Aside label="What the model is told">
        <Code label="Schema" text={asText(schema)} />
      </Aside>
    </li>
  );
}

function Inventory({ agent }: { agent: Agent }) {
  const path = `/agents/${encodeURIComponent(agent.name)}/tools`;
  const { data, error, reload } = useLoad(
    () => get<{ tools: Tool[]; servers: Server[] }>(path),
    [path],
    REFRESH_MS,
  );
  return (
    <>
      <div class="stack tight">
        <p class="muted">
          {agent.decides ? "Decision agent" : `Model: ${agent.model}`}
          {agent.description && ` · ${agent.description}`}
        </p>
        {agent.requestSchema !== undefined && (
          <Aside label="Request schema">
            <Code label="JSON Schema" text={asText(agent.requestSchema)} />
          </Aside>
        )}
        {agent.answerSchema !== undefined && (
          <Aside label="Answer schema">
            <Code label="JSON Schema" text={asText(agent.answerSchema)} />
          </Aside>
        )}
      </div>
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {!!data?.servers.length && (
        <>
          <h2>MCP servers</h2>
          <ul class="card items" aria-label="MCP servers">
            {data.servers.map((server) => (
              <ServerItem key={server.name} {...server} />
            ))}
          </ul>
        </>
      )}
      {data?.tools.length === 0 && (
        <div class="card">
          <Empty icon="tool" title="This agent has no tools" />
        </div>
      )}
      {!!data?.tools.length && (
        <>
          <h2>Tools</h2>
          <ul class="card items" aria-label="Tools">
            {data.tools.map((tool) => (
              <ToolItem key={tool.schema.name} {...tool} />
            ))}
          </ul>
          <p class="muted">Each policy is the config's, before any guard has judged a call.</p>
        </>
      )}
    </>
  );
}

export function AgentsPage({ name }: { name?: string }) {
  const { data, error, reload } = useAgents();
  const agent = name ? data?.find((each) => each.name === name) : data?.[0];
  return (
    <Page title="Agents" subtitle="What each can call, and on what terms">
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data && (
        <Field label="Agent">
          <select value={agent?.name ?? ""} onChange={(event) => go(links.agents(event.currentTarget.value))}>
            {data.map((each) => (
              <option key={each.name}>{each.name}</option>
            ))}
          </select>
        </Field>
      )}
      {agent ? <Inventory agent={agent} /> : data && <Remark>The config has no agent {name}.</Remark>}
    </Page>
  );
}
