import { get } from "../api";
import { links } from "../router";
import type {
  ActionFigures,
  AgentVersion,
  ListAgentsResponse,
  ReportAgentResponse,
  VersionReport,
} from "../types";
import { Badge, classes, count, Empty, ErrorNote, Loading, useLoad } from "../ui";
import { loadAgentVersions, Period, SubjectSelect } from "./choosers";
import { Facts, Meter, Remark, Table, Tile, Tiles } from "./figures";
import { amount, percent } from "./format";
import { DeciderLinks } from "./Gates";
import { type Place, since } from "./place";

const REFRESH_MS = 30_000;
const COUNTS = [
  ["acted", "Acted"],
  ["asked", "Asked"],
  ["declined", "Declined"],
  ["fallbacks", "Fallbacks"],
  ["retries", "Retries"],
  ["validationFailures", "Invalid"],
] as const;
// By a warning's figure: its column, and what to do about it.
const WARNINGS: Record<string, [keyof ActionFigures, string]> = {
  fallbacks: ["fallbacks", "Look at the reasons. For low confidence, label a sample or add examples."],
  retries: [
    "retries",
    "Users are asked again, or requests are sent again. Check the questions and the engine.",
  ],
  validation_failures: ["validationFailures", "Check that the parameters accept what users really type."],
};

export function AgentFigures({ place }: { place: Place }) {
  const agents = useLoad(() => get<ListAgentsResponse>("/agents"), []);
  if (!agents.data)
    return agents.error ? <ErrorNote error={agents.error} onRetry={agents.reload} /> : <Loading />;
  const subjects = agents.data.agents
    .filter((agent) => agent.decides)
    .map(({ name }) => ({ label: name, place: { agent: name, days: place.days } }));
  const chosen = subjects.find(({ label }) => label === place.agent) ?? subjects[0];
  if (!chosen)
    return (
      <div class="card">
        <Empty icon="steer" title="No decision agents">
          <p>
            A decision agent picks among declared actions. Give an agent a <code>decision</code> table in
            pilothouse.toml to make one.
          </p>
        </Empty>
      </div>
    );
  return (
    <>
      <div class="judge-bar filters">
        <SubjectSelect label="Decision agent" tab="agents" subjects={subjects} chosen={chosen} />
        <Period place={chosen.place} />
      </div>
      <Versions agent={chosen.label} place={place} />
    </>
  );
}

/** Those with decisions, those that serve and any later ones, so that a new version shows before it decides. */
async function loadVersions(agent: string, place: Place) {
  const declared = await loadAgentVersions(agent);
  if (!declared.length) return { declared, reports: [] };
  const { versions, truncated } = await get<ReportAgentResponse>(
    `/agents/${encodeURIComponent(agent)}/report`,
    { "period.since": since(place) },
  );
  const reportOf = (version: string) => versions.find((report) => report.version === version);
  const lastUsed = declared.findLastIndex(({ version, share }) => share || reportOf(version));
  const reports = declared.flatMap(
    ({ version, share }, place): VersionReport | [] =>
      reportOf(version) ?? (share || place > lastUsed ? { version, total: {} } : []),
  );
  return { declared, reports: [...versions.filter(({ version }) => !version), ...reports], truncated };
}

function Versions({ agent, place }: { agent: string; place: Place }) {
  const { data, error, reload } = useLoad(() => loadVersions(agent, place), [agent, place.days], REFRESH_MS);
  return (
    <>
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {data?.truncated && <Remark>Older decisions are left out. Choose a shorter period.</Remark>}
      {data?.reports.toReversed().map((report) => (
        <VersionCard
          key={report.version}
          agent={agent}
          report={report}
          days={place.days}
          declared={data.declared.find(({ version }) => version === report.version)}
        />
      ))}
      {data?.reports.length === 0 && (
        <div class="card">
          <Empty
            icon="steer"
            title={place.days ? "No decisions in this period" : `${agent} has not decided yet`}
          >
            <p>Talk to it, and its actions, fallbacks and retries are counted here by version.</p>
            <a class="button" href={links.sessions()}>
              Go to sessions
            </a>
          </Empty>
        </div>
      )}
    </>
  );
}

function VersionCard({
  agent,
  report,
  declared,
  days,
}: {
  agent: string;
  report: VersionReport;
  declared?: AgentVersion;
  days?: string;
}) {
  const { version, total } = report;
  const title = version ? `Version ${version}` : "Before the judge named a version";
  const reasons = Object.entries(total.fallbackReasons ?? {}).map(
    ([reason, times]) => `${reason.replaceAll("_", " ")} (${amount(times)})`,
  );
  return (
    <section class="card padded stack" aria-label={title}>
      <div class="judge-bar">
        <div class="row">
          <h2>{title}</h2>
          {declared?.share ? (
            <Badge tone="accent">{percent(declared.share)} of new sessions</Badge>
          ) : (
            <Badge>Gets no new sessions</Badge>
          )}
        </div>
        {version && total.decisions && <DeciderLinks place={{ gate: "GATE_ACTION", agent, version }} />}
      </div>
      {total.decisions ? (
        <Figures report={report} />
      ) : (
        <p class="muted">{days ? "It made no decision in this period." : "It has not decided yet."}</p>
      )}
      <Facts
        facts={{
          "Reasons for fallbacks": reasons.join(", "),
          Engine: declared?.engine,
          "Taught from":
            declared && `${count(declared.examples ?? 0, "example")}, ${count(declared.marks ?? 0, "label")}`,
        }}
      />
    </section>
  );
}

function Figures({ report: { total, actions = [], warnings = [] } }: { report: VersionReport }) {
  const rate = (part = 0) => percent(part / (total.decisions || 1));
  const warned = (row: ActionFigures, field: string) =>
    warnings.some(({ action, figure }) => action === row.action && WARNINGS[figure]?.[0] === field);
  return (
    <>
      <Tiles>
        <Tile label="Decisions" value={amount(total.decisions)} />
        <Tile label="Acted" value={rate(total.acted)} detail={count(total.acted ?? 0, "decision")} />
        <Tile
          label="Fell back"
          value={rate(total.fallbacks)}
          detail={count(total.fallbacks ?? 0, "decision")}
        />
        <Tile label="Mean confidence" value={total.confidence ? percent(total.confidence) : "–"} />
        <Tile
          label="Right, by labels"
          value={total.marked ? percent((total.right ?? 0) / total.marked) : "–"}
          detail={total.marked ? `${amount(total.right)} of ${amount(total.marked)}` : "none labelled"}
        />
      </Tiles>
      {[...Map.groupBy(warnings, (warning) => warning.figure)].map(([figure, rows]) => (
        <Remark key={figure} tone="warn">
          <strong>
            Many {figure.replaceAll("_", " ")}:{" "}
            {rows
              .map(
                (row) =>
                  `${row.count} in ${count(row.decisions, "decision")} ${row.action ? `for ${row.action}` : "overall"}`,
              )
              .join(", ")}
            .
          </strong>{" "}
          {WARNINGS[figure]?.[1]}
        </Remark>
      ))}
      <Table
        label="By action"
        columns={[
          "Judge's pick",
          "Decisions",
          ...COUNTS.map(([, heading]) => heading),
          "Confidence",
          "Right",
        ]}
      >
        {actions.map((row) => (
          <tr key={row.action}>
            <th scope="row">{row.action}</th>
            <td>
              <Meter share={(row.decisions ?? 0) / (total.decisions || 1)} />
              <span>{amount(row.decisions)}</span>
            </td>
            {COUNTS.map(([field]) => (
              <td key={field} class={classes(!row[field] && "zero", warned(row, field) && "worrying")}>
                {amount(row[field])}
              </td>
            ))}
            <td>{row.confidence ? percent(row.confidence) : "–"}</td>
            <td>{row.marked ? `${amount(row.right)} of ${amount(row.marked)}` : "–"}</td>
          </tr>
        ))}
      </Table>
    </>
  );
}
