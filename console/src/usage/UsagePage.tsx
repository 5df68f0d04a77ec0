import { useAgentOptions, useAgents } from "../agents/useAgents";
import { Meter, Table } from "../judge/figures";
import { amount } from "../judge/format";
import { changeQuery, links } from "../router";
import type { AgentSummary, GetUsageResponse, UsageRow } from "../types";
import {
  capitalised,
  ChoiceFilter,
  DayFilter,
  dayOf,
  Empty,
  ErrorNote,
  Loading,
  money,
  Page,
  Pager,
  pageTokenIn,
  roughly,
  Segments,
  startOfDay,
  TextFilter,
  useLoad,
} from "../ui";
import { DayChart, dayInWords } from "./DayChart";
import { readUsage, tokensOf, type UsageQuery, UsageTotals } from "./totals";

const PAGE_SIZE = 50;
const LARGEST_PAGE = 4000;
const GROUPS = ["day", "user", "agent", "model"];
const PERIODS = [
  { value: "1", label: "Today" },
  { value: "7", label: "7 days" },
  { value: "30", label: "30 days" },
  { value: "all", label: "All" },
  { value: "dates", label: "Dates" },
];

function periodIn(query: URLSearchParams): string {
  if (query.get("since") || query.get("until")) return "dates";
  return PERIODS.find(({ value }) => value === query.get("days"))?.value ?? "30";
}

function usageQuery(query: URLSearchParams): UsageQuery {
  const given = (name: string) => query.get(name) ?? undefined;
  const days = Number(periodIn(query));
  return {
    groupBy: given("by") ?? "day",
    since: days ? startOfDay(dayOf(Date.now(), true), true, 1 - days) : given("since"),
    until: given("until"),
    user: given("user"),
    agent: given("agent"),
  };
}

/** The chart needs every day, so days are not paged. The latest comes first. */
async function read(asked: UsageQuery, pageToken?: string): Promise<GetUsageResponse> {
  if (asked.groupBy !== "day") return readUsage(asked, PAGE_SIZE, pageToken);
  const all = await readUsage(asked, LARGEST_PAGE);
  while (all.nextPageToken) {
    const page = await readUsage(asked, LARGEST_PAGE, all.nextPageToken);
    all.rows.push(...page.rows);
    all.nextPageToken = page.nextPageToken;
  }
  all.rows.reverse();
  return all;
}

/** A row's name, as a link to its sessions. Sessions are listed by their latest activity, and not by model. */
function Group({ name, asked, agents }: { name?: string; asked: UsageQuery; agents: AgentSummary[] }) {
  // A session that was used in the period may have been used after it too.
  const { groupBy, since, user, agent } = asked;
  if (!name) return <span class="muted">{groupBy === "user" ? "No user, or a deleted one" : "Unknown"}</span>;
  if (groupBy === "day") {
    const day = { since: startOfDay(name, true), until: startOfDay(name, true, 1) };
    return <a href={links.sessions({ user, agent, ...day })}>{dayInWords(name)}</a>;
  }
  if (groupBy === "user")
    return (
      <a href={links.user(name, { agent, since })} title={name}>
        <bdi>{name}</bdi>
      </a>
    );
  if (groupBy === "agent") return <a href={links.sessions({ user, agent: name, since })}>{name}</a>;
  const askers = agents.filter((each) => each.model === name && (!agent || each.name === agent));
  return (
    <>
      {name}
      {askers.map((each, place) => (
        <span key={each.name} class="muted">
          {place ? ", " : ", of "}
          <a href={links.sessions({ user, agent: each.name, since })}>{each.name}</a>
        </span>
      ))}
    </>
  );
}

function Rows({ rows, asked }: { rows: UsageRow[]; asked: UsageQuery }) {
  const agents = useAgents().data ?? [];
  const most = Math.max(1, ...rows.map(tokensOf));
  return (
    <Table
      label={`Usage by ${asked.groupBy}`}
      columns={[capitalised(asked.groupBy!), "Tokens", "Cost", "Requests", "In", "Out"]}
    >
      {rows.map((row) => (
        <tr key={row.key}>
          <th scope="row" class="truncate">
            <Group name={row.key} asked={asked} agents={agents} />
          </th>
          <td>
            <Meter share={tokensOf(row) / most} />
            <span>{roughly(amount(tokensOf(row)), row.usage?.estimated)}</span>
          </td>
          <td>{money(row.usage?.cost ?? 0)}</td>
          <td>{amount(row.requests)}</td>
          <td>{amount(row.usage?.inputTokens)}</td>
          <td>{amount(row.usage?.outputTokens)}</td>
        </tr>
      ))}
    </Table>
  );
}

export function UsagePage({ query }: { query: URLSearchParams }) {
  const [asked, period] = [usageQuery(query), periodIn(query)];
  const agents = useAgentOptions();
  const { data, error, reload } = useLoad(() => read(asked, pageTokenIn(query)), [`${query}`]);
  const choosePeriod = (days: string) =>
    changeQuery({ days, since: days === "dates" ? (asked.since ?? "") : "", until: "" });
  return (
    <Page title="Usage" subtitle="Tokens and cost of model requests. Days are in UTC.">
      <div class="row usage-choices">
        <Segments
          label="Group by"
          value={asked.groupBy}
          options={GROUPS.map((value) => ({ value, label: `By ${value}` }))}
          onChange={(by) => changeQuery({ by })}
        />
        <Segments label="Period" value={period} options={PERIODS} onChange={choosePeriod} />
      </div>
      <div class="filters">
        <TextFilter query={query} name="user" label="User" placeholder="Any" />
        <ChoiceFilter query={query} name="agent" label="Agent" options={agents} />
        {period === "dates" && (
          <>
            <DayFilter query={query} name="since" label="From" utc />
            <DayFilter query={query} name="until" label="To" utc />
          </>
        )}
      </div>
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data?.rows.length === 0 && (
        <div class="card">
          <Empty icon="chart" title="No usage">
            <p>No model request matches this period and these filters.</p>
          </Empty>
        </div>
      )}
      {!!data?.rows.length && (
        <div class="stack usage">
          <UsageTotals total={data.total} />
          {asked.groupBy === "day" && <DayChart rows={data.rows} since={asked.since} until={asked.until} />}
          <Rows rows={data.rows} asked={asked} />
        </div>
      )}
      <Pager query={query} nextToken={data?.nextPageToken} labels={["Previous", "Next"]} />
    </Page>
  );
}
