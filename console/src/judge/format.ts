import { asText, capitalised, enumWord } from "../ui";
import type { Gate, JudgeDecision } from "../types";

export const gateName = (gate: Gate) => capitalised(enumWord(gate, "GATE"));

export const amount = (value: number | string = 0) => Number(value).toLocaleString("en");

/** Never rounds to a certainty that the number does not have. */
export function percent(share = 0): string {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${Number((share * 100).toFixed(1))}%`;
}

export const likeliestFirst = (probabilities: Record<string, number> = {}) =>
  Object.entries(probabilities).sort(([, first], [, second]) => second - first);

/** The part of the judged state that a person would know it by. */
export function gist({ state, choice, command }: JudgeDecision): string {
  if (command) return [command.before, command.worst, command.after].join("");
  return choice?.text ?? asText((state as { command?: unknown } | null)?.command ?? state ?? "");
}

/** Who answered. With no head, that says whether the question was read. */
export function engineName({ engine, headVersion }: { engine?: string; headVersion?: string }) {
  if (engine === "label") return "a person's label";
  return engine === "local" && headVersion === "untaught" ? "encoder, question not read" : engine;
}

export function verdict(decision: JudgeDecision): string {
  if (decision.selected?.length) return decision.selected.join(", ");
  if (decision.gate === "GATE_TOOL_SELECTION") return "all tools";
  return decision.verdict ?? "no verdict";
}
