import { get } from "../api";
import { Tile, Tiles } from "../judge/figures";
import { amount } from "../judge/format";
import type { GetUsageResponse, UsageRow } from "../types";
import { money, roughly } from "../ui";

export type UsageQuery = Partial<Record<"groupBy" | "since" | "until" | "user" | "agent", string>>;

export const tokensOf = ({ usage }: UsageRow) =>
  Number(usage?.inputTokens ?? 0) + Number(usage?.outputTokens ?? 0);

export const readUsage = (query: UsageQuery, pageSize: number, pageToken?: string) =>
  get<GetUsageResponse>("/usage", { ...query, pageSize, pageToken });

export function UsageTotals({ total = {} }: { total?: UsageRow }) {
  const { inputTokens, outputTokens, cachedTokens, cost = 0, estimated } = total.usage ?? {};
  const cached = cachedTokens ? ` (${amount(cachedTokens)} cached)` : "";
  return (
    <Tiles>
      <Tile
        label="Tokens"
        value={roughly(amount(tokensOf(total)), estimated)}
        detail={`${amount(inputTokens)} in${cached}, ${amount(outputTokens)} out`}
      />
      <Tile
        label="Cost"
        value={roughly(money(cost), estimated && cost > 0)}
        detail={
          cost || !tokensOf(total) ? "By the config's prices" : "The config has no price for these models"
        }
      />
      <Tile label="Model requests" value={amount(total.requests)} />
    </Tiles>
  );
}
