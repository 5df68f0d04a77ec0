import type { FunctionComponent } from "preact";
import { lacksRole, useCaller } from "../caller";
import type { Role } from "../types";
import { Page, Tabs } from "../ui";
import { AgentFigures } from "./AgentFigures";
import { Decisions } from "./Decisions";
import { Gates } from "./Gates";
import { Labelling } from "./Labelling";
import { judgeLink, type Place, type Tab, usePlace } from "./place";
import { ReliabilityTab } from "./ReliabilityTab";
import { TryQuestion } from "./TryQuestion";

const TABS: { tab: Tab; label: string; least?: Role; View: FunctionComponent<{ place: Place }> }[] = [
  { tab: "try", label: "Try", least: "ROLE_USER", View: TryQuestion },
  { tab: "gates", label: "Gates", View: Gates },
  { tab: "agents", label: "Agents", View: AgentFigures },
  { tab: "decisions", label: "Decisions", View: Decisions },
  { tab: "reliability", label: "Reliability", View: ReliabilityTab },
  { tab: "label", label: "Label", least: "ROLE_APPROVER", View: Labelling },
];

export function JudgePage() {
  const [name, place] = usePlace();
  const caller = useCaller();
  const tabs = TABS.filter(({ least }) => !least || !lacksRole(caller, least));
  const current = tabs.find(({ tab }) => tab === name) ?? tabs[0]!;
  return (
    <Page title="Judge" subtitle="Ask it, measure it and correct it.">
      <Tabs
        label="Judge"
        tabs={tabs.map(({ tab, label }) => ({ label, href: judgeLink(tab), current: tab === current.tab }))}
      />
      <current.View place={place} />
    </Page>
  );
}
