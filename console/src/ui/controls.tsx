import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import { type Aim, useAim } from "./aim";
import { Icon, type IconName } from "./Icon";

interface ButtonProps {
  kind?: "primary" | "danger" | "quiet";
  icon?: IconName;
  /** Names a button that shows only its icon, or whose text is not enough out of context. */
  label?: string;
  small?: boolean;
  submit?: boolean;
  /** Ignores the second half of a double click, as a submit button does: by then it may mean something else. */
  once?: boolean;
  /** For one that acts at once. It then refuses a click that may have been meant for something else. */
  aim?: Aim;
  busy?: boolean;
  disabled?: boolean;
  onClick?(): void;
  children?: ComponentChildren;
}

export function Button({
  kind,
  icon,
  label,
  small,
  submit,
  once,
  aim,
  busy,
  disabled,
  onClick,
  children,
}: ButtonProps) {
  // The `disabled` attribute would throw the keyboard's focus away.
  const inert = busy || disabled;
  const { ref, settling, doubt } = useAim(aim);
  const [missed, setMissed] = useState<string>();

  function click(event: MouseEvent) {
    if (inert || ((once || submit || aim) && event.detail > 1)) return event.preventDefault();
    const stray = doubt(event);
    setMissed(stray);
    if (stray) event.preventDefault();
    else onClick?.();
  }

  return (
    <>
      <button
        ref={ref}
        type={submit ? "submit" : "button"}
        class={classes("button", kind, small && "small", !children && "square")}
        aria-label={label}
        title={children ? undefined : label}
        aria-disabled={inert || settling || undefined}
        onClick={click}
      >
        {busy ? <Icon name="spinner" /> : icon && <Icon name={icon} />}
        {children}
      </button>
      {aim && missed && (
        <span class="missed" role="alert">
          {missed} Nothing was done. Check it, then try again.
        </span>
      )}
    </>
  );
}

export function CopyButton({ text, label }: { text: string; label: string }) {
  const [copied, setCopied] = useState(false);
  useEffect(() => {
    const timer = setTimeout(() => setCopied(false), 1500);
    return () => clearTimeout(timer);
  }, [copied]);
  // Browsers keep the clipboard from pages on plain HTTP, except on loopback.
  if (!isSecureContext) return null;
  const copy = () => navigator.clipboard.writeText(text).then(() => setCopied(true));
  return (
    <Button
      kind="quiet"
      small
      icon={copied ? "check" : "copy"}
      label={copied ? "Copied" : label}
      onClick={copy}
    />
  );
}

export function Field({
  label,
  hint,
  children,
}: {
  label: string;
  hint?: string;
  children: ComponentChildren;
}) {
  return (
    <label class="field">
      <span class="field-label">
        {label} {hint && <span class="field-hint">{hint}</span>}
      </span>
      {children}
    </label>
  );
}

interface SegmentsProps<T> {
  label: string;
  /** Without it, none is chosen. */
  value?: T;
  options: { value: T; label: string; icon?: IconName }[];
  onChange(value: NoInfer<T>): void;
}

/** Radio buttons in a row. */
export function Segments<T extends string>({ label, value, options, onChange }: SegmentsProps<T>) {
  const [name] = useState(() => `segments-${segmentGroups++}`);
  return (
    <div class="segments" role="radiogroup" aria-label={label}>
      {options.map((option) => (
        <label key={option.value}>
          <input
            type="radio"
            name={name}
            checked={option.value === value}
            onChange={() => onChange(option.value)}
          />
          {option.icon && <Icon name={option.icon} />}
          {option.label}
        </label>
      ))}
    </div>
  );
}

let segmentGroups = 0;

export const classes = (...names: unknown[]) => names.filter(Boolean).join(" ");
