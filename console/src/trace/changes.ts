import { ownLimits } from "../budgets/wording";
import { goalState } from "../chat/marks";
import type { ChangeSpan, TraceEvent } from "./spans";

type Change = Pick<ChangeSpan, "icon" | "name" | "tone" | "text">;

/** What an event changed about the session itself, if anything. */
export function changeIn({ goalSet, goalEnd, budgetSet, sessionCopied }: TraceEvent): Change | undefined {
  if (goalSet) return { icon: "flag", name: "Goal set", tone: "accent", text: goalSet.objective };
  if (goalEnd) {
    const [name, tone] = goalState(goalEnd);
    return { icon: "flag", name, tone, text: goalEnd.reason };
  }
  if (budgetSet) return { icon: "gauge", name: "Budget set", tone: "neutral", text: ownLimits(budgetSet) };
  if (!sessionCopied) return undefined;
  const name = sessionCopied.imported ? "Imported" : "Forked";
  return { icon: "fork", name, tone: "neutral", text: `From ${sessionCopied.sourceSessionId ?? "a file"}` };
}
