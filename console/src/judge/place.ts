// Where on the judge's pages the reader is. It is all in the address, so that a view can be linked to.
import { withQuery } from "../api";
import { links, route } from "../router";
import { useStore } from "../store";

export type Tab = "try" | "gates" | "agents" | "decisions" | "reliability" | "label";
export type Place = Partial<
  Record<"gate" | "agent" | "question" | "version" | "days" | "label" | "text", string>
>;

export const judgeLink = (tab: Tab, place: Place = {}) => withQuery(`${links.judge}/${tab}`, place);

export function usePlace(): [tab: string, place: Place] {
  useStore(route);
  const { pathname, searchParams } = new URL(location.hash.slice(1), location.origin);
  return [pathname.split("/")[2] ?? "", Object.fromEntries(searchParams)];
}

/** The start of the chosen period. */
export const since = ({ days }: Place) =>
  Number(days) ? new Date(Date.now() - Number(days) * 86_400_000).toISOString() : undefined;
