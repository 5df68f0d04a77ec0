// A replay's report comes from the server, or from a file that `pilothouse replay --json` wrote.
import { ApiError, get, parseJson } from "../api";
import { personal } from "../personal";
import type {
  GetComparisonResponse,
  ListComparisonsResponse,
  Replay,
  ReplayVerdict,
  SessionComparison,
} from "../types";
import type { Tone } from "../ui";

/** Stands for a replay's id in the address of the report that was opened from a file. */
export const FROM_FILE = "file";
const MAX_FILE_BYTES = 256 * 1024 * 1024;
const PAGE_SIZE = 50;

export const VERDICTS = {
  REPLAY_VERDICT_CHANGED: ["Changed", "bad", "changed"],
  REPLAY_VERDICT_ERROR: ["Not compared", "warn", "errors"],
  REPLAY_VERDICT_SIMILAR: ["Similar", "accent", "similar"],
  REPLAY_VERDICT_SAME: ["Same", "good", "same"],
  REPLAY_VERDICT_SKIPPED: ["Skipped", "neutral", "skipped"],
} as const satisfies Record<ReplayVerdict, [string, Tone, keyof Replay]>;

interface FileReport {
  replay: Replay;
  comparisons: SessionComparison[];
  failures?: string[];
  notices?: string[];
}

/** It stays in this tab, and is sent nowhere. */
export const opened = personal<FileReport | undefined>(undefined);

export async function openFile(file: File): Promise<void> {
  const wrong = (why: string) =>
    new ApiError("INVALID", `${file.name} ${why}.`, "Give the output of pilothouse replay --json.");
  if (file.size > MAX_FILE_BYTES) throw wrong("is over 256 MiB");
  const bytes = new Uint8Array(await file.arrayBuffer());
  // PowerShell writes redirected output as UTF-16.
  const text = new TextDecoder(bytes[0] === 0xff ? "utf-16le" : "utf-8").decode(bytes);
  let report: Partial<FileReport> | null;
  try {
    report = parseJson(text);
  } catch {
    throw wrong("is not JSON");
  }
  const { replay, comparisons } = report ?? {};
  const isKnown = (each?: SessionComparison) => Object.hasOwn(VERDICTS, each?.verdict ?? "");
  if (!replay || !Array.isArray(comparisons) || !comparisons.every(isKnown))
    throw wrong("is not the report of a replay");
  opened.set({ ...report, replay, comparisons });
}

const path = (...parts: string[]) => ["/replays", ...parts.map(encodeURIComponent)].join("/");

export const replayPath = (replayId: string) => path(replayId);

export async function readComparisons(
  replayId: string,
  verdict: string,
  pageToken?: string,
): Promise<ListComparisonsResponse> {
  if (replayId !== FROM_FILE)
    return get(path(replayId, "comparisons"), { verdict, pageToken, pageSize: PAGE_SIZE });
  const order = Object.keys(VERDICTS);
  const matching = (opened.value?.comparisons ?? [])
    .filter((each) => !verdict || each.verdict === verdict)
    .sort((a, b) => order.indexOf(a.verdict) - order.indexOf(b.verdict));
  const start = Number(pageToken) || 0;
  const end = start + PAGE_SIZE;
  return {
    replay: opened.value?.replay,
    comparisons: matching.slice(start, end),
    nextPageToken: end < matching.length ? `${end}` : undefined,
  };
}

export async function readComparison(replayId: string, sessionId: string): Promise<SessionComparison> {
  if (replayId !== FROM_FILE)
    return (await get<GetComparisonResponse>(path(replayId, "comparisons", sessionId))).comparison;
  const found = opened.value?.comparisons.find((each) => each.sessionId === sessionId);
  if (found) return found;
  throw new ApiError("UNKNOWN_SESSION", "That report is not open in this tab.", "Open its file again.");
}
