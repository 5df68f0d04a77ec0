import type { Input, TimerEnd, Trigger } from "../types";
import { asText, count, dateAndTime, type IconName } from "../ui";

export const timerName = ({ byAgent }: { byAgent?: boolean }) => (byAgent ? "Follow-up" : "Timer");

/** What sent a request that nobody typed at the time. */
export const triggerName = (trigger: Trigger): [string, IconName] =>
  trigger.schedule ? ["Schedule", "calendar"] : [timerName(trigger), "clock"];

/** A `timer/set`, as the chat and the trace say it. */
export function timerSetInWords({ trigger = {}, text, request, images }: Partial<Input> = {}) {
  const sends = text || asText(request) || count(images?.length ?? 0, "image");
  return { name: `${timerName(trigger)} set`, text: `For ${dateAndTime(trigger.dueTime!)}: ${sends}` };
}

export const cancellationInWords = ({ dueTime, cancelledBy, reason }: TimerEnd) => ({
  name: "Timer cancelled",
  text: `It was for ${dateAndTime(dueTime!)}. Cancelled${cancelledBy ? ` by ${cancelledBy}` : ""}${reason ? `: ${reason}` : ""}`,
});
