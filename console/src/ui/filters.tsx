// Fields whose values are in the page's address.
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { changeQuery, route } from "../router";
import { Field } from "./controls";

const TYPING_MS = 250;

interface Props {
  query: URLSearchParams;
  /** Its name in the query. */
  name: string;
  label: string;
}

/** It applies on Enter, when it is left and, if it is `live`, at each pause in the typing. */
export function TextFilter({
  query,
  name,
  label,
  ...rest
}: Props & { placeholder?: string; live?: boolean }) {
  const applied = query.get(name) ?? "";
  const [typed, setTyped] = useState(applied);
  const timer = useRef<number | undefined>(undefined);
  useLayoutEffect(() => setTyped((text) => (text.trim() === applied ? text : applied)), [applied]);
  // A pause that ends on another page must not change that page's address.
  useEffect(() => {
    const cancel = () => clearTimeout(timer.current);
    addEventListener("popstate", cancel);
    return () => {
      cancel();
      removeEventListener("popstate", cancel);
    };
  }, []);

  function apply(text: string) {
    clearTimeout(timer.current);
    if (route.value.query === query && text.trim() !== applied) changeQuery({ [name]: text.trim() }, true);
  }
  const latest = useRef(apply);
  latest.current = apply;

  function type({ currentTarget: { value } }: { currentTarget: HTMLInputElement }) {
    setTyped(value);
    clearTimeout(timer.current);
    if (rest.live || !value) timer.current = setTimeout(() => latest.current(value), TYPING_MS);
  }

  return (
    <Field label={label}>
      <input
        type="search"
        name={name}
        dir="auto"
        autocomplete="off"
        autocapitalize="off"
        placeholder={rest.placeholder}
        value={typed}
        onInput={type}
        onChange={(event) => apply(event.currentTarget.value)}
      />
    </Field>
  );
}

export function ChoiceFilter({ query, name, label, options }: Props & { options: [string, string][] }) {
  const value = query.get(name) ?? "";
  // A link may name an agent that has left the config.
  const all = new Map([["", "Any"], ...options]);
  if (!all.has(value)) all.set(value, value);
  return (
    <Field label={label}>
      <select
        name={name}
        value={value}
        onChange={(event) => changeQuery({ [name]: event.currentTarget.value })}
      >
        {[...all].map(([option, text]) => (
          <option key={option} value={option}>
            {text}
          </option>
        ))}
      </select>
    </Field>
  );
}

/** The start of a day such as `2027-01-31`, or of one some days later. */
export function startOfDay(day: string, utc: boolean, later = 0): string {
  const time = new Date(`${day}T00:00${utc ? "Z" : ""}`);
  if (utc) time.setUTCDate(time.getUTCDate() + later);
  else time.setDate(time.getDate() + later);
  return time.toISOString().replace(".000", "");
}

/** Such as `2027-01-31T09:30`, which a `datetime-local` field takes. */
export function minuteOf(time: number, utc = false): string {
  if (Number.isNaN(time)) return "";
  return new Date(time - (utc ? 0 : new Date(time).getTimezoneOffset() * 60_000)).toISOString().slice(0, 16);
}

export const dayOf = (time: number, utc: boolean) => minuteOf(time, utc).slice(0, 10);

/** `since` or `until`. The address has an instant, so that a link means the same in every time zone. */
export function DayFilter({ query, name, label, utc = false }: Props & { utc?: boolean }) {
  // A period ends where the day after its last begins.
  const past = name === "until" ? 1 : 0;
  const applied = dayOf(Date.parse(query.get(name) ?? "") - past, utc);
  const input = useRef<HTMLInputElement>(null);
  // Setting the value at each render would wipe a date that is half typed.
  useLayoutEffect(() => {
    if (input.current!.value !== applied) input.current!.value = applied;
  }, [applied]);

  function change({ currentTarget: { value, validity } }: { currentTarget: HTMLInputElement }) {
    if (validity.valid) changeQuery({ [name]: value && startOfDay(value, utc, past) }, true);
  }

  return (
    <Field label={label}>
      <input ref={input} type="date" name={name} min="1970-01-02" max="9998-12-31" onChange={change} />
    </Field>
  );
}
