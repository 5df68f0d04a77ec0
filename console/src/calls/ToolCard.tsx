import "./calls.css";
import { useState } from "preact/hooks";
import { quantities } from "../budgets/wording";
import { ResultView } from "../content/ResultView";
import { links } from "../router";
import type { ChildReport, Entry, PendingAction } from "../types";
import { Badge, capitalised, classes, enumWord, Icon, type IconName, StatusBadge, type Tone } from "../ui";
import { ActionForm, NEEDS } from "./ActionForm";
import { Arguments, summary } from "./Arguments";
import { Asker } from "./Asker";

type Call = NonNullable<Entry["call"]>;

function describe({ dispatched, result }: Call, action?: PendingAction): [string, Tone, IconName] {
  if (action)
    return [NEEDS[action.kind], "warn", action.kind === "ACTION_KIND_APPROVAL" ? "shield" : "alert"];
  if (!result) return dispatched ? ["Running", "accent", "spinner"] : ["Pending", "neutral", "clock"];
  const status = enumWord(result.status, "RESULT_STATUS");
  if (status === "ok") return ["Done", "good", "check"];
  if (status === "not started" || status === "aborted") return [capitalised(status), "neutral", "ban"];
  return [capitalised(status), "bad", status === "denied" || status === "forbidden" ? "ban" : "alert"];
}

interface Props {
  sessionId: string;
  entry: Call;
  action?: PendingAction;
  /** Set while a child session works on it. */
  child?: ChildReport;
  /** What waits in that child and its descendants. */
  below?: PendingAction[];
}

/** A call. It is open while it waits for a person, and stays so to show what came of the answer. */
export function ToolCard({ sessionId, entry, action, child, below = [] }: Props) {
  const { call, approval, result, childSessionId } = entry;
  const [open, setOpen] = useState(false);
  if (action && !open) setOpen(true);
  const [state, tone, icon] = describe(entry, action);
  const heading = (
    <>
      <Icon name={childSessionId ? "family" : "tool"} />
      <code class="tool-name truncate">{call.name}</code>
      <span class="tool-summary truncate">{!open && summary(call.arguments)}</span>
      {result?.attachments && (
        <span class="tool-attached">
          <Icon name="image" />
          {result.attachments.length}
          <span class="visually-hidden"> attached</span>
        </span>
      )}
      {child?.status ? (
        <StatusBadge status={child.status} />
      ) : (
        <Badge tone={tone} icon={icon}>
          {state}
        </Badge>
      )}
    </>
  );
  return (
    <div
      class={classes("tool card", action && "waits")}
      role="group"
      aria-label={`Call to ${call.name}`}
      tabIndex={-1}
    >
      {action ? (
        <div class="tool-heading">{heading}</div>
      ) : (
        <button type="button" class="tool-heading" aria-expanded={open} onClick={() => setOpen(!open)}>
          {heading}
          <Icon name="right" />
        </button>
      )}
      {open && (
        <div class="tool-body">
          {action?.sessionId && action.sessionId !== sessionId && <Asker sessionId={action.sessionId} />}
          <Arguments value={call.arguments} whole={!!action} />
          {action?.reason && (
            <p class="tool-approval">
              <Icon name="info" />
              Why it asks: {action.reason}
            </p>
          )}
          {approval && (
            <p class="tool-approval">
              <Icon name="shield" />
              {approval.outcome === "APPROVAL_OUTCOME_ALLOWED"
                ? "Approved"
                : `Approval ${enumWord(approval.outcome, "APPROVAL_OUTCOME")}`}
              {approval.decidedBy && ` by ${approval.decidedBy}`}
              {approval.reason && `: ${approval.reason}`}
            </p>
          )}
          {result && <ResultView result={result} />}
          {action && <ActionForm sessionId={sessionId} action={action} />}
        </div>
      )}
      {childSessionId && (
        <div class="tool-body">
          <p class="tool-child">
            <a href={links.chat(childSessionId)}>Child session</a> {quantities(child?.spent)}
          </p>
          {below.map((asked) => (
            <ActionCard key={asked.requestId} sessionId={sessionId} action={asked} />
          ))}
        </div>
      )}
    </div>
  );
}

/** A call that is known only by what it waits for. */
export function ActionCard({ sessionId, action }: { sessionId: string; action: PendingAction }) {
  const call = { callId: action.callId, name: action.tool, arguments: action.arguments };
  return <ToolCard sessionId={sessionId} action={action} entry={{ call }} />;
}
