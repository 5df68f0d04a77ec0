import { changeQuery } from "../router";
import { Button } from "./controls";

/** The address has the token of each page after the first, up to the one shown. */
export const pageTokenIn = (query: URLSearchParams) => query.getAll("page").at(-1);

interface Props {
  query: URLSearchParams;
  nextToken?: string;
  labels?: [previous: string, next: string];
}

export function Pager({ query, nextToken, labels = ["Newer", "Older"] }: Props) {
  const trail = query.getAll("page");
  if (!nextToken && !trail.length) return null;
  return (
    <nav class="row end" aria-label="Pages">
      <span class="muted" role="status">
        Page {trail.length + 1}
      </span>
      <Button small disabled={!trail.length} onClick={() => changeQuery({ page: trail.slice(0, -1) })}>
        {labels[0]}
      </Button>
      <Button small disabled={!nextToken} onClick={() => changeQuery({ page: [...trail, nextToken!] })}>
        {labels[1]}
      </Button>
    </nav>
  );
}
