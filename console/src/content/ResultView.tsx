import type { ToolResult } from "../types";
import { asText, Code } from "../ui";
import { Attachments } from "./Attachments";
import { jsonIn } from "./json";

export function ResultView({
  result: { text, structured, attachments },
  whole,
}: {
  result: ToolResult;
  whole?: boolean;
}) {
  const typed = structured === undefined ? undefined : asText(structured);
  // A typed result usually has the same JSON as its text.
  const said = text && !(typed && (text === typed || asText(jsonIn(text)) === typed));
  return (
    <>
      {said && <Code label="Result" text={text} whole={whole} />}
      {typed && <Code label="Result as JSON" text={typed} whole={whole} />}
      <Attachments parts={attachments} />
      {!text && !typed && !attachments && <p class="muted">No output</p>}
    </>
  );
}
