import { figure } from "../budgets/format";
import { Tile } from "../judge/figures";
import type { ChangeKind, ReplayVerdict, Spending } from "../types";
import { Badge, capitalised, enumWord } from "../ui";
import { VERDICTS } from "./reports";

export function VerdictBadge({ verdict, count }: { verdict: ReplayVerdict; count?: number }) {
  const [word, tone] = VERDICTS[verdict];
  return <Badge tone={tone}>{count ? `${count.toLocaleString("en")} ${word.toLowerCase()}` : word}</Badge>;
}

export const changeWords = (changes: ChangeKind[] = []) =>
  capitalised(changes.map((kind) => enumWord(kind, "CHANGE_KIND")).join(", "));

/** A tile for each measure that either side spent. */
export function SpentTiles({ oldSpent = {}, newSpent = {} }: { oldSpent?: Spending; newSpent?: Spending }) {
  return (["steps", "tokens", "cost"] as const).map((measure) => {
    const [before, after] = [Number(oldSpent[measure] ?? 0), Number(newSpent[measure] ?? 0)];
    if (measure !== "steps" && !before && !after) return null;
    const change = before ? Math.round((after / before - 1) * 100) : 0;
    return (
      <Tile
        key={measure}
        label={capitalised(measure)}
        value={figure(measure, after)}
        detail={`${figure(measure, before)} recorded${change ? ` (${change > 0 ? "+" : ""}${change}%)` : ""}`}
      />
    );
  });
}
