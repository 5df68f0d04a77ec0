import { Button } from "./controls";

interface Props {
  /** The token of each page after the first, up to the one shown. */
  trail: string[];
  older?: string;
  onChange(trail: string[]): void;
}

export function Pager({ trail, older, onChange }: Props) {
  if (!older && !trail.length) return null;
  return (
    <nav class="row end" aria-label="Pages">
      <span class="muted" role="status">
        Page {trail.length + 1}
      </span>
      <Button small disabled={!trail.length} onClick={() => onChange(trail.slice(0, -1))}>
        Newer
      </Button>
      <Button small disabled={!older} onClick={() => onChange([...trail, older!])}>
        Older
      </Button>
    </nav>
  );
}
