import type { ApprovalDecided } from "../types";
import { enumWord } from "../ui";

/** Who answered, and for whom. Empty if nobody did, as for an expiry. */
export const decider = ({ decidedBy = "", onBehalfOf }: { decidedBy?: string; onBehalfOf?: string }) =>
  onBehalfOf ? `${decidedBy || "someone"} on behalf of ${onBehalfOf}` : decidedBy;

/** Such as `Approved with changes by shop on behalf of Ada`. */
export function decisionInWords(decided: ApprovalDecided, allowed = "Approved"): string {
  if (decided.outcome === "APPROVAL_OUTCOME_WITHDRAWN") return "Withdrawn by the agent";
  const outcome =
    decided.outcome === "APPROVAL_OUTCOME_ALLOWED"
      ? `${allowed}${decided.arguments === undefined ? "" : " with changes"}`
      : `Approval ${enumWord(decided.outcome, "APPROVAL_OUTCOME")}`;
  return decider(decided) ? `${outcome} by ${decider(decided)}` : outcome;
}
