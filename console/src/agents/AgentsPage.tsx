import { get } from "../api";
import { Aside } from "../chat/marks";
import { Remark } from "../judge/figures";
import { percent } from "../judge/format";
import { go, links } from "../router";
import type {
  AgentSummary,
  FollowUpLimits,
  GuardSummary,
  ListAgentsResponse,
  ListAgentToolsResponse,
  McpServer,
  MemoryLimits,
  ToolSummary,
  ToolWorker,
} from "../types";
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
  period,
  sentence,
  Time,
  type Tone,
  useLoad,
} from "../ui";
import { Calling } from "./Calling";
import { readTools } from "./useAgents";

const REFRESH_MS = 10_000;

const ORIGINS = {
  TOOL_ORIGIN_BUILT_IN: "Built in",
  TOOL_ORIGIN_PYTHON: "Python",
  TOOL_ORIGIN_EXTERNAL: "External",
  TOOL_ORIGIN_MCP: "MCP",
  TOOL_ORIGIN_AGENT: "Another agent",
  TOOL_ORIGIN_REMOTE: "Remote",
  TOOL_ORIGIN_HOSTED: "Its framework",
};
const POLICIES = {
  TOOL_POLICY_ALLOW: ["Allowed", "good"],
  TOOL_POLICY_ASK: ["Asks first", "warn"],
  TOOL_POLICY_DENY: ["Denied", "bad"],
} satisfies Record<string, [string, Tone]>;

const HOOKS: Record<string, string> = {
  check: "may refuse a call before anyone is asked",
  ask_if: "decides for each call whether to ask",
  summary: "words the request for the approver",
};

/** It is `stale` when the latest try to read it failed. */
function ServerItem({ stale, ...server }: McpServer & { stale: boolean }) {
  const { name, connected, unresponsive, error, tools = 0, trusted, problems = [] } = server;
  return (
    <li>
      <div class="row">
        <strong>{name}</strong>
        {stale ? (
          <Badge>Unknown</Badge>
        ) : (
          <Badge tone={connected ? "good" : "bad"} icon={connected ? "check" : "alert"}>
            {connected ? "Connected" : unresponsive ? "Not answering" : "Not connected"}
          </Badge>
        )}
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

/** An enforcing guard overrides all but a deny, except that it cannot lift an ask that a list gives. */
function terms(
  { policy, policyIsExplicit, guarded, hooks }: ToolSummary,
  guard?: GuardSummary,
): [string, Tone] {
  if (policy === "TOOL_POLICY_DENY") return POLICIES[policy];
  const enforced = guarded && guard?.mode === "GATE_MODE_ENFORCE";
  if (policy === "TOOL_POLICY_ASK" && policyIsExplicit)
    return enforced ? ["Asks first, unless the guard denies", "warn"] : POLICIES[policy];
  if (hooks?.includes("ask_if"))
    return [`Asks for some calls${enforced ? ", and is guarded" : ""}`, "accent"];
  return enforced ? ["The guard decides", "accent"] : POLICIES[policy];
}

function GuardView({ guard: { mode, tools = [], allowAbove, denyBelow } }: { guard: GuardSummary }) {
  const enforces = mode === "GATE_MODE_ENFORCE";
  return (
    <section class="card padded stack tight" aria-label="Guard">
      <div class="row">
        <h2>Guard</h2>
        <Badge tone={enforces ? "accent" : "neutral"}>{enforces ? "Enforcing" : "Shadow"}</Badge>
      </div>
      <p>
        It judges calls to <code>{tools.join(", ") || "no tool"}</code>.{" "}
        {enforces ? "It allows" : "It would allow"} one that is at least {percent(allowAbove)} likely to be
        safe, {enforces ? "denies" : "deny"} one below {percent(denyBelow)}, and {enforces ? "asks" : "ask"}{" "}
        about the rest.{" "}
        {enforces ? "That holds for its subagents' calls too." : "Its verdicts are only logged."}
      </p>
    </section>
  );
}

function Memory({ openingTokens, recallLimit = 0 }: MemoryLimits) {
  return (
    <section class="card padded stack tight" aria-label="Memory">
      <h2>Memory</h2>
      <p>
        It keeps notes about each user, which you can read and correct on that user's page. A session starts
        with {openingTokens ? `at most ${count(openingTokens, "token")}` : "none"} of them, and{" "}
        <code>recall</code> gives at most {count(recallLimit, "note")}. A session with no user has none.
      </p>
    </section>
  );
}

function FollowUps({ minDelay = 0, maxDelay = 0, maxWaiting = 0, maxInARow = 0 }: FollowUpLimits) {
  return (
    <section class="card padded stack tight" aria-label="Follow-ups">
      <h2>Follow-ups</h2>
      <p>
        It can set <a href={links.timers()}>timers</a> for itself, from {period(minDelay)} to{" "}
        {period(maxDelay)} ahead. At most {maxWaiting} can wait in a session, and it can wake itself{" "}
        {count(maxInARow, "time")} in a row.
      </p>
    </section>
  );
}

function Lending({ lends, lentTools }: ListAgentToolsResponse) {
  return (
    <section class="card padded stack tight" aria-label="Lent tools">
      <h2>Lent tools</h2>
      <p>
        It lends <code>{lends.join(", ")}</code>.{" "}
        {lentTools.length ? (
          <>
            So the agents that it gives work to can call <code>{lentTools.join(", ")}</code>, which it cannot
            call itself.
          </>
        ) : (
          "That adds nothing to its own tools at present."
        )}
      </p>
    </section>
  );
}

function WorkerItem({ name, tools = [], maxCalls = 0, connectTime }: ToolWorker) {
  return (
    <li>
      <div class="row">
        <strong>
          <bdi>{name}</bdi>
        </strong>
        <span class="muted">
          Connected <Time time={connectTime!} />
        </span>
      </div>
      <p class="muted">
        Serves <code>{tools.join(", ")}</code> · at most {count(maxCalls, "call")} at once
      </p>
    </li>
  );
}

function ToolItem({
  tool,
  inventory: { guard, workers },
}: {
  tool: ToolSummary;
  inventory: ListAgentToolsResponse;
}) {
  const { schema, origin, server, readOnly, guarded, hooks, aliases, notForUsers, undeclared } = tool;
  const remote = origin === "TOOL_ORIGIN_REMOTE";
  const serving = workers.filter(({ tools }) => tools?.includes(schema.name)).length;
  const [word, tone] = terms(tool, guard);
  return (
    <li>
      <div class="row">
        <strong>
          <code>{schema.name}</code>
        </strong>
        <span class="muted">
          {ORIGINS[origin]}
          {server && ` server ${server}`}
          {remote && serving > 0 && `, on ${count(serving, "worker")}`}
          {readOnly && " · read-only"}
          {guarded && guard?.mode === "GATE_MODE_SHADOW" && " · judged in shadow"}
        </span>
        <Badge tone={tone}>{word}</Badge>
      </div>
      <p class="muted truncate" dir="auto">
        {schema.description}
      </p>
      {hooks?.map((hook) => (
        <p key={hook} class="muted">
          Its <code>{hook}</code> {HOOKS[hook]}.
        </p>
      ))}
      {aliases && (
        <p class="muted">
          It also takes calls that were made to <code>{aliases.join(", ")}</code>.
        </p>
      )}
      {remote && !serving && (
        <Remark tone="warn">
          {undeclared
            ? "No worker has connected yet, so this agent's turns wait"
            : "No worker is connected, so its calls wait"}
          . Start the application that calls <code>serve_tools</code>.
        </Remark>
      )}
      {notForUsers && (
        <Remark tone="warn">Sessions that have a user are not offered it. {sentence(notForUsers)}</Remark>
      )}
      {!undeclared && (
        <Aside label="What the model is told">
          <Code label="Schema" text={asText(schema)} />
        </Aside>
      )}
    </li>
  );
}

function Inventory({ agent }: { agent: AgentSummary }) {
  const { data, error, reload } = useLoad(() => readTools(agent.name), [agent.name], REFRESH_MS);
  return (
    <>
      <div class="stack tight">
        <p class="muted">
          {agent.decides ? "Decision agent" : agent.isWorkflow ? "Workflow" : `Model: ${agent.model}`}
          {agent.declaredInPython && " · Declared in Python"}
          {agent.description && ` · ${agent.description}`}
        </p>
        {agent.hooks?.includes("instructions") && (
          <p class="muted">Its instructions are a function. A turn's trace shows what it returned.</p>
        )}
        {agent.hooks?.includes("validate") && (
          <p class="muted">
            Its <code>validate</code> may send an answer back to the model.
          </p>
        )}
        {agent.backgroundApprovals && (
          <p class="muted">Approvals wait in the background, while the conversation goes on.</p>
        )}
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
        <Calling agent={agent.name} />
      </div>
      {agent.memory && <Memory {...agent.memory} />}
      {agent.followUps && <FollowUps {...agent.followUps} />}
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data?.guard && <GuardView guard={data.guard} />}
      {!!data?.lends.length && <Lending {...data} />}
      {!!data?.servers.length && (
        <>
          <h2>MCP servers</h2>
          <ul class="card items" aria-label="MCP servers">
            {data.servers.map((server) => (
              <ServerItem key={server.name} {...server} stale={!!error} />
            ))}
          </ul>
        </>
      )}
      {!!data?.workers.length && !error && (
        <>
          <h2>Tool workers</h2>
          <ul class="card items" aria-label="Tool workers">
            {data.workers.map((worker, place) => (
              <WorkerItem key={place} {...worker} />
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
              <ToolItem key={tool.schema.name} tool={tool} inventory={data} />
            ))}
          </ul>
        </>
      )}
    </>
  );
}

export function AgentsPage({ name }: { name?: string }) {
  const { data: listed, error, reload } = useLoad(() => get<ListAgentsResponse>("/agents"), [], REFRESH_MS);
  const { agents: data, changedFiles = [] } = listed ?? {};
  const agent = name ? data?.find((each) => each.name === name) : data?.[0];
  return (
    <Page title="Agents" subtitle="What each can call, and on what terms">
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {changedFiles.length > 0 && (
        <Remark tone="warn">
          <strong>
            {changedFiles.join(", ")} {changedFiles.length === 1 ? "has" : "have"} changed, but this server
            still runs the earlier version.
          </strong>{" "}
          Restart it, or run <code>pilothouse up --reload</code>.
        </Remark>
      )}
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
