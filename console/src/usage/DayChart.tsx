import { amount } from "../judge/format";
import type { UsageRow } from "../types";
import { count, dayOf } from "../ui";
import { tokensOf } from "./totals";

const DAY_MS = 86_400_000;
// More would be thinner than a pixel on a phone.
const MOST_BARS = 120;

export const dayInWords = (day: string) =>
  new Date(day).toLocaleDateString(undefined, { dateStyle: "medium", timeZone: "UTC" });

/** Tokens over the period, with the days that had none. Over a long period, a bar is several days. */
export function DayChart({ rows, since, until }: { rows: UsageRow[]; since?: string; until?: string }) {
  const numberOf = (time: number) => Math.floor(time / DAY_MS);
  const used = rows.map((row) => numberOf(Date.parse(row.key!)));
  const first = Math.min(...used, since ? numberOf(Date.parse(since)) : Infinity);
  const last = Math.max(...used, numberOf(Math.min(until ? Date.parse(until) - 1 : Infinity, Date.now())));
  const width = Math.ceil((last - first + 1) / MOST_BARS);
  const bars = Array<number>(Math.floor((last - first) / width) + 1).fill(0);
  rows.forEach((row, place) => (bars[Math.floor((used[place]! - first) / width)]! += tokensOf(row)));
  const most = Math.max(...bars);
  const name = (day: number) => dayInWords(dayOf(day * DAY_MS, true));
  const title = `Tokens ${width === 1 ? "a day" : `every ${width} days`}`;
  if (bars.length < 2) return null;
  return (
    <figure class="card padded day-chart">
      <figcaption>
        <strong>{title}</strong> <span class="muted">At most {amount(most)}</span>
      </figcaption>
      <div class="bars" role="img" aria-label={`${title}. The table below has the figures.`}>
        {bars.map((tokens, place) => (
          <span key={place} title={`${name(first + place * width)}: ${count(tokens, "token")}`}>
            {tokens > 0 && <i style={{ height: `${(100 * tokens) / most}%` }} />}
          </span>
        ))}
      </div>
      <p class="muted">
        <span>{name(first)}</span> <span>{name(last)}</span>
      </p>
    </figure>
  );
}
