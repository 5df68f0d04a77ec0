import { useMemo, useState } from "preact/hooks";
import { command, newKey, sessionPath } from "../api";
import { BudgetDialog } from "../budgets/dialogs";
import { ForRole } from "../caller";
import type { Conversation } from "../log/conversation";
import { go, links } from "../router";
import { ExportDialog, ForkDialog } from "../sessions/copies";
import { DeleteSession } from "../sessions/dialogs";
import { lastList } from "../shell/places";
import type { AgentSummary, Goal } from "../types";
import { Button, Dialog, Field, Icon, type IconName, Menu } from "../ui";

type Task = "goal" | "budget" | "compact" | "fork" | "export" | "delete";

export function SessionMenu({
  conversation,
  agent,
  title,
}: {
  conversation: Conversation;
  agent?: AgentSummary;
  title: string;
}) {
  const { session } = conversation;
  const { sessionId } = session;
  const hasModel = !agent?.decides && !agent?.isWorkflow;
  const [task, setTask] = useState<Task>();
  const props = { sessionId, onClose: () => setTask(undefined) };
  const item = (opens: Task, icon: IconName, label: string) => (
    <Button kind="quiet" icon={icon} onClick={() => setTask(opens)}>
      {label}
    </Button>
  );
  const link = (href: string, icon: IconName, label: string) => (
    <a class="button quiet" href={href}>
      <Icon name={icon} />
      {label}
    </a>
  );
  return (
    <>
      <Menu label="Session menu">
        <ForRole least="ROLE_USER">
          {hasModel && !session.parent && item("goal", "flag", "Set a goal…")}
          {hasModel && !session.parent && item("compact", "shrink", "Compact…")}
          {item("fork", "fork", "Fork…")}
        </ForRole>
        {item("budget", "gauge", "Budget…")}
        {item("export", "download", "Export…")}
        {link(links.children(sessionId), "family", "Child sessions")}
        {link(links.agents(session.agent), "tool", "The agent's tools")}
        {link(links.webhooks(sessionId), "bell", "Webhook deliveries")}
        <ForRole least="ROLE_ADMIN">{item("delete", "trash", "Delete session…")}</ForRole>
      </Menu>
      {task === "goal" && <GoalDialog {...props} latest={session.goal} />}
      {task === "compact" && <CompactDialog {...props} />}
      {task === "fork" && <ForkDialog {...props} />}
      {task === "budget" && <BudgetDialog {...props} own={conversation.ownBudget ?? {}} />}
      {task === "export" && <ExportDialog {...props} />}
      {task === "delete" && (
        <DeleteSession {...props} title={title} onDeleted={() => go(lastList.value.href)} />
      )}
    </>
  );
}

interface Props {
  sessionId: string;
  onClose(): void;
}

function GoalDialog({ sessionId, latest, onClose }: Props & { latest?: Goal }) {
  const [objective, setObjective] = useState(latest?.objective ?? "");
  const [rounds, setRounds] = useState(`${latest?.maxRounds ?? 20}`);
  const key = useMemo(newKey, [objective, rounds]);
  const set = () => command(sessionPath(sessionId, "goal"), { objective, maxRounds: Number(rounds) }, key);
  return (
    <Dialog title="Set a goal" confirm="Set goal" onConfirm={set} onClose={onClose}>
      <p class="muted">
        The session starts turns by itself until the agent says that the goal is met or blocked. Your messages
        go first.
        {latest?.status === "GOAL_STATUS_ACTIVE" && " This replaces the present goal."}
      </p>
      <Field label="Objective">
        <textarea
          rows={4}
          dir="auto"
          required
          value={objective}
          onInput={(event) => setObjective(event.currentTarget.value)}
        />
      </Field>
      <Field label="Rounds" hint="The most turns that it may start.">
        <input
          type="number"
          required
          min={1}
          max={10_000}
          value={rounds}
          onInput={(event) => setRounds(event.currentTarget.value)}
        />
      </Field>
    </Dialog>
  );
}

function CompactDialog({ sessionId, onClose }: Props) {
  const [focus, setFocus] = useState("");
  const key = useMemo(newKey, [focus]);
  const compact = () => command(sessionPath(sessionId, "compact"), { focus }, key);
  return (
    <Dialog title="Compact the history" confirm="Compact" onConfirm={compact} onClose={onClose}>
      <p class="muted">
        The model will read a summary in place of the earlier steps. The log keeps all of them.
      </p>
      <Field label="What the summary should keep" hint="Optional">
        <textarea
          rows={3}
          dir="auto"
          value={focus}
          onInput={(event) => setFocus(event.currentTarget.value)}
        />
      </Field>
    </Dialog>
  );
}
