import { asApiError, get } from "../api";
import { changeQuery, go } from "../router";
import type { AgentVersion, Gate, GateReport, ListVersionsResponse, ReportResponse } from "../types";
import { Field, Segments, useLoad } from "../ui";
import { gateName } from "./format";
import { judgeLink, type Place, type Tab } from "./place";

export function Period({ place }: { place: Place }) {
  return (
    <Segments
      label="Period"
      value={place.days ?? ""}
      options={[
        { value: "1", label: "24 hours" },
        { value: "7", label: "7 days" },
        { value: "30", label: "30 days" },
        { value: "", label: "All" },
      ]}
      onChange={(days) => changeQuery({ days })}
    />
  );
}

/** Something to look at, and the place that shows it. */
export interface Subject {
  label: string;
  place: Place;
  /** Of a gate or a decision agent: those that have made decisions lately. */
  versions?: string[];
}

export function SubjectSelect(props: { label: string; tab: Tab; subjects: Subject[]; chosen: Subject }) {
  const { label, tab, subjects, chosen } = props;
  return (
    <Field label={label}>
      <select value={judgeLink(tab, chosen.place)} onChange={(event) => go(event.currentTarget.value)}>
        {subjects.map((subject) => (
          <option key={judgeLink(tab, subject.place)} value={judgeLink(tab, subject.place)}>
            {subject.label}
          </option>
        ))}
      </select>
    </Field>
  );
}

export const subjectAt = <S extends Subject>(subjects: S[], { gate, agent, question }: Place) =>
  subjects.find(({ place }) => place.gate === gate && place.agent === agent && place.question === question) ??
  subjects[0];

export const deciderLabel = (gate: Gate, agent: string) =>
  gate === "GATE_ACTION" ? `Actions of ${agent}` : `${gateName(gate)} of ${agent}`;

/** The gates and decision agents that have made decisions lately, and the one that the address names. */
export async function loadDeciders(named: Place): Promise<Subject[]> {
  const { gates } = await get<ReportResponse>("/judge/report");
  const all: Pick<GateReport, "gate" | "agent" | "versions">[] =
    named.gate && named.agent ? [...gates, { gate: named.gate as Gate, agent: named.agent }] : gates;
  return [...Map.groupBy(all, ({ gate, agent }) => deciderLabel(gate, agent))].map(([label, reports]) => ({
    label,
    place: { gate: reports[0]!.gate, agent: reports[0]!.agent },
    versions: reports.flatMap((report) => report.versions ?? []),
  }));
}

export async function loadAgentVersions(agent: string): Promise<AgentVersion[]> {
  try {
    return (await get<ListVersionsResponse>(`/agents/${encodeURIComponent(agent)}/versions`)).versions
      .versions;
  } catch (error) {
    // The judge first hears of an agent when it is used.
    if (asApiError(error).reason === "UNKNOWN_AGENT") return [];
    throw error;
  }
}

/** A decision agent's versions include those that have not decided yet. */
export function VersionSelect({ tab, decider, version }: { tab: Tab; decider: Subject; version?: string }) {
  const { place, versions = [] } = decider;
  const declared = useLoad(
    async () => (place.gate === "GATE_ACTION" ? loadAgentVersions(place.agent!) : []),
    [place.gate, place.agent],
  );
  const names = new Set([
    undefined,
    ...(declared.data ?? []).map((each) => each.version),
    ...versions,
    version,
  ]);
  const of = (name?: string) => ({ label: name ?? "All", place: { ...place, version: name } });
  return <SubjectSelect label="Version" tab={tab} subjects={[...names].map(of)} chosen={of(version)} />;
}
