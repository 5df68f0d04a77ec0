import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { get, sessionPath } from "../api";
import { quantities } from "../budgets/format";
import { ResultView } from "../content/ResultView";
import type { TurnStop } from "../log/transcript";
import { links } from "../router";
import type { ApprovalDecided, CallEntry, ChildReport, GetSessionResponse, PendingAction } from "../types";
import {
  Badge,
  capitalised,
  classes,
  enumWord,
  Icon,
  type IconName,
  moment,
  StatusBadge,
  type Tone,
  useLoad,
} from "../ui";
import { ActionForm, isQuestion, needOf } from "./ActionForm";
import { Arguments, Changes, revealed, summary } from "./Arguments";
import { decider, decisionInWords } from "./deciders";

const isStated = ({ reconciliations }: CallEntry) => reconciliations?.some((each) => !each.runAgain);

/** What became of a parked call. One that is approved is carried out by another call, in a later turn. */
export function parkedState(approval?: ApprovalDecided): [string, Tone, IconName] {
  const outcome = enumWord(approval?.outcome, "APPROVAL_OUTCOME");
  if (!outcome) return ["Parked", "neutral", "clock"];
  if (outcome === "allowed") return ["Approved", "good", "shield"];
  return [capitalised(outcome), outcome === "denied" ? "bad" : "neutral", "ban"];
}

function describe(entry: CallEntry, action?: PendingAction): [string, Tone, IconName] {
  const { dispatched, late } = entry;
  const result = late ?? entry.result;
  if (action) return [needOf(action), "warn", action.kind === "ACTION_KIND_APPROVAL" ? "shield" : "alert"];
  if (!result && entry.wait) return ["Waiting", "neutral", "clock"];
  if (result?.source === "STOP_SOURCE_WORKFLOW") return ["Withdrawn", "neutral", "ban"];
  if (!result) return dispatched ? ["Running", "accent", "spinner"] : ["Pending", "neutral", "clock"];
  const status = enumWord(result.status, "RESULT_STATUS");
  if (status === "parked") return parkedState(entry.approval);
  const word = status === "ok" ? "Done" : capitalised(status);
  if (late) return [`${word}, reported late`, "warn", "alert"];
  // The result is a person's word, and not the tool's.
  if (isStated(entry)) return [`${word}, reconciled`, status === "ok" ? "good" : "bad", "shield"];
  if (status === "ok") return [word, "good", "check"];
  if (status === "not started" || status === "aborted") return [word, "neutral", "ban"];
  return [word, "bad", status === "denied" || status === "forbidden" ? "ban" : "alert"];
}

/** Who settled a call that did not simply report, and why. It is never folded away. */
function Provenance({ entry: { reconciliations = [], late, result }, end }: Pick<Props, "entry" | "end">) {
  if (!reconciliations.length && !late) return null;
  const stated = result?.status === "RESULT_STATUS_OK" ? "it worked" : "it failed";
  const canceller = end?.cancelledBy ?? (end?.source === "STOP_SOURCE_PARENT" && "its parent");
  return (
    <div class="tool-body">
      {reconciliations.map(({ requestId, runAgain, reason, ...who }) => (
        <p key={requestId} class="tool-approval">
          <Icon name="shield" />
          <span>
            Its outcome was unknown. <bdi>{decider(who) || "Someone"}</bdi> stated that{" "}
            {runAgain ? "it never ran, and had it run again" : stated}: <bdi>{reason}</bdi>
          </span>
        </p>
      ))}
      {late && (
        <p class="tool-approval">
          <Icon name="alert" />
          <span>
            It reported after the turn was cancelled
            {canceller && (
              <>
                {" "}
                by <bdi>{canceller}</bdi>
              </>
            )}
            {end?.reason && (
              <>
                {" "}
                (<bdi>{end.reason}</bdi>)
              </>
            )}
            . The model was told that its outcome is unknown.
          </span>
        </p>
      )}
    </div>
  );
}

function Note({ icon, children }: { icon: IconName; children: ComponentChildren }) {
  return (
    <p class="tool-approval">
      <Icon name={icon} />
      <span>{children}</span>
    </p>
  );
}

interface Props {
  sessionId: string;
  entry: CallEntry;
  /** How its turn ended, if it has. */
  end?: TurnStop;
  action?: PendingAction;
  /** Set while a child session works on it. */
  child?: ChildReport;
  /** What waits in that child and its descendants. */
  below?: PendingAction[];
  /** A search has found it. */
  sought?: boolean;
}

/** A call. It is open while it waits for a person, and stays so to show what came of the answer. */
export function ToolCard({ sessionId, entry, end, action, child, below = [], sought }: Props) {
  const { call, approval, result, late, childSessionId } = entry;
  const [chosen, setOpen] = useState<boolean>();
  if (action && !chosen) setOpen(true);
  const open = chosen ?? !!sought;
  const changed = approval?.arguments;
  const [state, tone, icon] = describe(entry, action);
  const heading = (
    <>
      <Icon name={childSessionId ? "family" : "tool"} />
      <code class="tool-name truncate">{call.name}</code>
      <span class="tool-summary truncate">{!open && summary(changed ?? call.arguments)}</span>
      {changed !== undefined && <Badge icon="edit">Changed</Badge>}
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
      class={classes("tool card", action && "waits", action?.background && "parked")}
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
      <Provenance entry={entry} end={end} />
      {open && (
        <div class="tool-body">
          {action?.sessionId && action.sessionId !== sessionId && <Asker sessionId={action.sessionId} />}
          {action?.summary && (
            <p class="tool-request" dir="auto">
              {revealed(action.summary)}
            </p>
          )}
          {!isQuestion(action) && (
            <Arguments value={action?.arguments ?? changed ?? call.arguments} whole={!!action || sought} />
          )}
          {!result && !action && entry.wait?.expireTime && (
            <Note icon="clock">It ends at {moment(entry.wait.expireTime)}.</Note>
          )}
          {changed !== undefined && (
            <Changes
              before={call.arguments}
              after={changed}
              label={`Changed from what the ${call.awaitNumber ? "workflow" : "model"} asked`}
            />
          )}
          {call.parkedCallId && (
            <Note icon="shield">It was parked in an earlier turn, and then approved.</Note>
          )}
          {action?.reason && <Note icon="info">Why it asks: {action.reason}</Note>}
          {action?.background && (
            <Note icon="clock">
              It is parked, and the conversation goes on. If approved, it runs in a later turn.
            </Note>
          )}
          {approval && (
            <Note icon="shield">
              {decisionInWords(approval)}
              {approval.reason && `: ${approval.reason}`}
            </Note>
          )}
          {result && result.status !== "RESULT_STATUS_PARKED" && (
            <ResultView result={result} whole={sought} />
          )}
          {late && (
            <>
              <p class="tool-approval">What it reported later, which no model saw:</p>
              <ResultView result={late} />
            </>
          )}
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

/** Names the descendant that made a call, which is shown on another session. */
function Asker({ sessionId }: { sessionId: string }) {
  const session = useLoad(() => get<GetSessionResponse>(sessionPath(sessionId)), [sessionId]).data?.session;
  // One line before and after it loads, so that the buttons stay where they are.
  return (
    <p class="tool-approval">
      <Icon name="family" />
      <span class="truncate">
        Asked by <a href={links.chat(sessionId)}>the child session{session && ` of ${session.agent}`}</a>
        {session?.title && (
          <>
            , for: <bdi>{session.title}</bdi>
          </>
        )}
      </span>
    </p>
  );
}
