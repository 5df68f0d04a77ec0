import { get } from "../api";
import { ForRole } from "../caller";
import type { Gate, GateReport, ReportResponse, Tally } from "../types";
import { Badge, classes, Code, duration, Empty, enumWord, ErrorNote, Loading, Time, useLoad } from "../ui";
import { Period } from "./choosers";
import { Meter, Remark, Table, Tile, Tiles } from "./figures";
import { amount, gateName, gist, verdict } from "./format";
import { JudgedText } from "./LabelForm";
import { judgeLink, type Place, since } from "./place";

type Columns = [keyof Tally, string][];

const FOLLOWED: Partial<Record<Gate, Columns>> = {
  GATE_GUARD: [
    ["approved", "People approved"],
    ["denied", "People denied"],
  ],
  GATE_TOOL_SELECTION: [
    ["calls", "Tool calls"],
    ["callsNotSelected", "Not selected"],
  ],
};
const LABELS: Columns = [
  ["confirmed", "Labels agree"],
  ["corrected", "Disagree"],
];
const ACTS: Record<string, string> = {
  allow_above: "Would allow",
  deny_below: "Would deny",
  GATE_ROUTER: "Would route",
  GATE_TOOL_SELECTION: "Would narrow",
};
const REFRESH_MS = 30_000;

export function Gates({ place }: { place: Place }) {
  const report = useLoad(
    () => get<ReportResponse>("/judge/report", { since: since(place) }),
    [place.days],
    REFRESH_MS,
  );
  const gates = report.data?.gates.filter(({ gate }) => gate !== "GATE_ACTION");
  return (
    <>
      <div class="judge-bar">
        <p class="muted">What each gate decided, what followed, and what another threshold would change.</p>
        <Period place={place} />
      </div>
      <ErrorNote error={report.error} onRetry={report.reload} />
      {!gates && !report.error && <Loading />}
      {report.data?.truncated && <Remark>Older decisions are left out. Choose a shorter period.</Remark>}
      {gates?.map((gate) => (
        <GateCard key={`${gate.gate} ${gate.mode} ${gate.agent}`} report={gate} />
      ))}
      {gates?.length === 0 && (
        <div class="card">
          <Empty icon="shield" title={place.days ? "No decisions in this period" : "No gate has decided yet"}>
            <p>
              In shadow mode a gate logs what it would do, and changes nothing. Turn one on, and run some
              turns. The guard judges only shell commands, unless its <code>tools</code> setting names others.
            </p>
            <Code label="pilothouse.toml" text={'[agents.assistant.guard]\nmode = "shadow"'} />
          </Empty>
        </div>
      )}
    </>
  );
}

function GateCard({ report }: { report: GateReport }) {
  const { gate, agent, verdicts = [], failures = [], thresholds = [] } = report;
  const title = `${gateName(gate)} of ${agent}`;
  const shadow = report.mode === "GATE_MODE_SHADOW";
  const failed = failures.reduce((sum, row) => sum + row.decisions, 0);
  const tallies = [...verdicts.map((row) => row.tally), ...thresholds.map((row) => row.acted)];
  const labelled = tallies.some((tally) => tally?.confirmed || tally?.corrected);
  const columns = [...(FOLLOWED[gate] ?? []), ...(labelled ? LABELS : [])];
  const headings = columns.map(([, heading]) => heading);
  const counts = (tally: Tally = {}) => (
    <>
      <td>
        <Meter share={(tally.decisions ?? 0) / (report.decisions - failed)} />
        <span>{amount(tally.decisions)}</span>
      </td>
      {columns.map(([field]) => (
        <td key={field} class={classes(!tally[field] && "zero")}>
          {amount(tally[field])}
        </td>
      ))}
    </>
  );
  const settings = verdicts.length ? [...Map.groupBy(thresholds, (row) => row.setting)] : [];
  return (
    <section class="card padded stack" aria-label={`${title}, ${shadow ? "in shadow" : "enforcing"}`}>
      <div class="judge-bar">
        <div class="row">
          <h2>{title}</h2>
          <Badge tone={shadow ? "neutral" : "accent"}>{shadow ? "Shadow" : "Enforcing"}</Badge>
        </div>
        <DeciderLinks place={{ gate, agent }} />
      </div>
      <Tiles>
        <Tile label="Decisions" value={amount(report.decisions)} />
        <Tile label="Applied" value={amount(report.applied)} detail={shadow && "shadow changes nothing"} />
        <Tile label="Failed" value={amount(failed)} />
        <Tile label="Median time" value={duration(report.medianLatencyMs ?? 0)} />
      </Tiles>
      {failures.map((row) => (
        <Remark key={row.reason} tone="warn">
          {amount(row.decisions)} failed: {row.reason}
        </Remark>
      ))}
      {verdicts.length > 0 && (
        <Table label="Verdicts" columns={[shadow ? "Would have been" : "Verdict", "Decisions", ...headings]}>
          {verdicts.map((row) => (
            <tr key={row.verdict}>
              <th scope="row">{row.verdict}</th>
              {counts(row.tally)}
            </tr>
          ))}
        </Table>
      )}
      {settings.length > 0 && (
        <div>
          <h3>Threshold replay{report.topK && `, with the top ${report.topK}`}</h3>
          <p class="muted">
            The same decisions with one setting changed. The later columns count only those that the gate
            would have acted on.
          </p>
        </div>
      )}
      {settings.map(([setting, rows]) => (
        <Table
          key={setting}
          label={`Replay of ${setting}`}
          columns={[setting, "Changes", ACTS[setting] ?? ACTS[gate]!, ...headings]}
        >
          {rows.map((row) => (
            <tr key={row.value} class={classes(row.current && "current")}>
              <th scope="row">
                {row.value ?? 0} {row.current && <span class="muted">(now)</span>}
              </th>
              <td class={classes(!row.changed && "zero")}>{amount(row.changed)}</td>
              {counts(row.acted)}
            </tr>
          ))}
        </Table>
      ))}
      <h3>Latest decisions</h3>
      <Table label="Latest decisions" wordy columns={["Judged", "Verdict", "Then", "When"]}>
        {report.recent?.map(({ decision, time, approval, feedback }) => (
          <tr key={decision.decisionId}>
            <td class="truncate">
              <a href={judgeLink("decisions", { text: decision.decisionId })}>
                <JudgedText
                  text={gist(decision).slice(0, 200).trim() || "Not kept"}
                  command={decision.command}
                />
              </a>
            </td>
            <td class="truncate">{decision.failed ? "failed" : verdict(decision)}</td>
            <td>{feedback ? `labelled ${feedback}` : enumWord(approval, "APPROVAL_OUTCOME")}</td>
            <td class="muted">
              <Time time={time} />
            </td>
          </tr>
        ))}
      </Table>
    </section>
  );
}

export function DeciderLinks({ place }: { place: Place }) {
  return (
    <div class="row">
      <a class="button small" href={judgeLink("decisions", place)}>
        See decisions
      </a>
      <a class="button small" href={judgeLink("reliability", place)}>
        See reliability
      </a>
      <ForRole least="ROLE_APPROVER">
        <a class="button small" href={judgeLink("label", place)}>
          Label a sample
        </a>
      </ForRole>
    </div>
  );
}
