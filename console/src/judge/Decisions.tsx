import { useState } from "preact/hooks";
import { get } from "../api";
import { route } from "../router";
import { useStore } from "../store";
import type { Gate, ListDecisionsResponse, ReportResponse, UnlabelledDecision } from "../types";
import {
  Badge,
  ChoiceFilter,
  classes,
  Empty,
  enumWord,
  ErrorNote,
  Loading,
  Pager,
  pageTokenIn,
  TextFilter,
  Time,
  useLoad,
} from "../ui";
import { deciderLabel, Period } from "./choosers";
import { Facts } from "./figures";
import { engineName, gateName, gist, verdict } from "./format";
import { Judged, JudgedText, LabelForm, toItem } from "./LabelForm";
import { judgeLink, type Place, since } from "./place";

const PAGE_SIZE = 25;
const LABEL_FILTERS: [string, string][] = [
  ["unlabelled", "Not labelled"],
  ["labelled", "Labelled"],
  ["corrected", "The judge was wrong"],
];

function load(query: URLSearchParams, place: Place) {
  const { gate, agent, version, verdict, label, text } = Object.fromEntries(query);
  return get<ListDecisionsResponse>("/judge/decisions", {
    ...{ gate, agent, version, verdict, text },
    label: label && `LABEL_FILTER_${label.toUpperCase()}`,
    since: since(place),
    pageSize: PAGE_SIZE,
    pageToken: pageTokenIn(query),
  });
}

export function Decisions({ place }: { place: Place }) {
  const { query } = useStore(route);
  const { data, error, reload } = useLoad(() => load(query, place), [`${query}`]);
  const found = data?.decisions ?? [];
  return (
    <>
      <Filters query={query} place={place} />
      <ErrorNote error={error} onRetry={reload} />
      {!data && !error && <Loading />}
      {found.length > 0 && (
        <ul class="card decision-list" aria-label="Decisions">
          {found.map((stored) => (
            <Row key={stored.decision.decisionId} listed={stored} alone={found.length === 1} />
          ))}
        </ul>
      )}
      {data && !found.length && <Nothing filtered={query.size > 0} more={!!data.nextPageToken} />}
      <Pager query={query} nextToken={data?.nextPageToken} />
    </>
  );
}

function Filters({ query, place }: { query: URLSearchParams; place: Place }) {
  const all = useLoad(() => get<ReportResponse>("/judge/report"), []).data?.gates ?? [];
  const chosen = all.filter(
    ({ gate, agent }) => gate === (place.gate ?? gate) && agent === (place.agent ?? agent),
  );
  const options = (names: (string | undefined)[]) =>
    names.flatMap((name): [string, string][] => (name ? [[name, name]] : []));
  const gates = [...all.map(({ gate }) => gate), ...(place.gate ? [place.gate as Gate] : [])];
  const verdicts = chosen.flatMap((report) => report.verdicts ?? []).map((row) => row.verdict);
  const versions = chosen.flatMap((report) => report.versions ?? []);
  return (
    <div class="decision-filters" role="search" aria-label="Decisions">
      <TextFilter query={query} name="text" label="Search" placeholder="Words, or an id" live />
      <ChoiceFilter
        query={query}
        name="gate"
        label="Gate"
        options={gates.map((gate) => [gate, gateName(gate)])}
      />
      <ChoiceFilter
        query={query}
        name="agent"
        label="Agent"
        options={options(all.map(({ agent }) => agent))}
      />
      <ChoiceFilter query={query} name="version" label="Version" options={options(versions)} />
      <ChoiceFilter query={query} name="verdict" label="Verdict" options={options(verdicts)} />
      <ChoiceFilter query={query} name="label" label="Label" options={LABEL_FILTERS} />
      <Period place={place} />
    </div>
  );
}

function Nothing({ filtered, more }: { filtered: boolean; more: boolean }) {
  return (
    <div class="card">
      {more ? (
        <Empty icon="search" title="No match among these decisions">
          <p>A search looks through 20,000 at a time. Choose Older to go on.</p>
        </Empty>
      ) : filtered ? (
        <Empty icon="search" title="No decision matches">
          <a class="button" href={judgeLink("decisions")}>
            Clear the filters
          </a>
        </Empty>
      ) : (
        <Empty icon="scales" title="No decisions yet">
          <p>Each decision of a gate or a decision agent appears here, for you to label or correct.</p>
        </Empty>
      )}
    </div>
  );
}

// How much of a command before its worst part fits in a row.
const LEAD_IN = 60;

/** A label keeps its row in place, even if the filters no longer match it, so that a slip can be corrected. */
function Row({ listed, alone }: { listed: UnlabelledDecision; alone: boolean }) {
  const [toggled, setOpen] = useState<boolean>();
  const open = toggled ?? alone;
  const [saved, setSaved] = useState<string>();
  const stored = { ...listed, feedback: saved ?? listed.feedback };
  const { decision, feedback, pick, version } = stored;
  const { command } = decision;
  const approval = enumWord(stored.approval, "APPROVAL_OUTCOME");
  const lead = command?.worst && command.before ? command.before : "";
  const item = toItem(stored);
  return (
    <li>
      <button type="button" class="decision-row" aria-expanded={open} onClick={() => setOpen(!open)}>
        <span class="decision-gist">
          <span class={classes("truncate", command && "exact")} dir={command ? "ltr" : "auto"}>
            <JudgedText
              text={gist(decision).slice(0, 300).trim() || "Not kept"}
              command={lead.length > LEAD_IN ? { ...command, before: `…${lead.slice(-LEAD_IN)}` } : command}
            />
          </span>
          <span class="muted truncate">
            {[deciderLabel(decision.gate, decision.agent ?? ""), version].filter(Boolean).join(" · ")} ·{" "}
            <Time time={stored.time} />
          </span>
        </span>
        <span class="decision-badges">
          <Badge tone={decision.failed ? "bad" : "neutral"}>
            <span class="truncate">{decision.failed ? "failed" : verdict(decision)}</span>
          </Badge>
          {feedback && (
            <Badge tone={pick && pick !== feedback ? "warn" : "good"} icon="check">
              <span class="truncate">
                {pick && pick !== feedback ? "Corrected to" : "Labelled"} {feedback}
              </span>
            </Badge>
          )}
        </span>
      </button>
      {open && (
        <div class="decision-body stack">
          <Judged item={item} />
          <LabelForm stored={stored} onSaved={setSaved} />
          <Facts
            facts={{
              Reason: decision.reason,
              Approval: approval,
              Engine: engineName(decision),
              Decision: <code>{decision.decisionId}</code>,
              Context: <a href={item.link}>See its trace</a>,
            }}
          />
        </div>
      )}
    </li>
  );
}
