import { get } from "../api";
import { Tile, Tiles } from "../judge/figures";
import { amount } from "../judge/format";
import { sumOf } from "../trace/spans";
import type { GetUsageResponse, UsageRow } from "../types";
import { money, roughly } from "../ui";

export type UsageQuery = Partial<Record<"groupBy" | "since" | "until" | "user" | "agent", string>>;

const LARGEST_PAGE = 200;

export const tokensOf = ({ usage }: UsageRow) =>
  Number(usage?.inputTokens ?? 0) + Number(usage?.outputTokens ?? 0);

/** Every page. That suits days and models, which are few, and not users. */
export async function readAllRows(query: UsageQuery): Promise<UsageRow[]> {
  const rows: UsageRow[] = [];
  let pageToken: string | undefined;
  do {
    const page: GetUsageResponse = await get("/usage", { ...query, pageSize: LARGEST_PAGE, pageToken });
    rows.push(...page.rows);
    pageToken = page.nextPageToken;
  } while (pageToken);
  return rows;
}

export const totalOf = (rows: UsageRow[]): UsageRow => ({
  usage: sumOf(...rows.map((row) => row.usage)),
  requests: `${rows.reduce((sum, row) => sum + Number(row.requests ?? 0), 0)}`,
});

export const readTotal = async (query: UsageQuery) =>
  totalOf(await readAllRows({ ...query, groupBy: "model" }));

export function UsageTotals({ total }: { total: UsageRow }) {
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
