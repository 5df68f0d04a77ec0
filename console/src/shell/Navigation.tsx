import { apiKey, signInProblem } from "../api";
import type { Caller } from "../caller";
import { forgetEverything } from "../personal";
import { links, type Route } from "../router";
import { remembered, useStore } from "../store";
import { Button, enumWord, Icon, type IconName } from "../ui";

const theme = remembered("pilothouse.theme");
const applyTheme = () => (document.documentElement.dataset.theme = theme.value);
theme.subscribe(applyTheme);
applyTheme();

function ThemeButton() {
  const chosen = useStore(theme);
  const [icon, next]: [IconName, string] =
    chosen === "light" ? ["sun", "dark"] : chosen === "dark" ? ["moon", ""] : ["contrast", "light"];
  return (
    <Button kind="quiet" icon={icon} label={`Theme: ${chosen || "system"}`} onClick={() => theme.set(next)} />
  );
}

function signOut() {
  forgetEverything();
  signInProblem.set("");
  apiKey.set("");
}

export function Navigation({
  page,
  caller,
  waiting,
  onSkip,
}: {
  page: Route["page"];
  caller?: Caller;
  waiting: string;
  onSkip(): void;
}) {
  const item = (href: string, icon: IconName, label: string, current: boolean, badge = "") => (
    <a
      href={href}
      aria-current={current ? "page" : undefined}
      aria-label={badge ? `${label}, ${badge} waiting` : undefined}
    >
      <Icon name={icon} />
      <span>{label}</span> {badge && <span class="nav-count">{badge}</span>}
    </a>
  );
  return (
    <header class="sidebar">
      <button type="button" class="button skip" onClick={onSkip}>
        Skip to content
      </button>
      <div class="brand">
        <span class="logo">
          <Icon name="helm" />
        </span>
        <span>Pilothouse</span>
      </div>
      <nav aria-label="Main">
        {item(links.sessions, "chat", "Sessions", ["sessions", "children", "chat", "trace"].includes(page))}
        {item(links.inbox, "inbox", "Inbox", page === "inbox", waiting)}
        {item(links.agents(), "tool", "Agents", page === "agents")}
        {item(links.webhooks(), "bell", "Webhooks", page === "webhooks")}
        {item(links.judge, "scales", "Judge", page === "judge")}
      </nav>
      <span class="visually-hidden" role="status">
        {waiting && `${waiting} waiting in the inbox`}
      </span>
      <div class="caller" role="group" aria-label="Signed in as">
        <strong class="truncate" title={caller?.name}>
          {caller?.name}
        </strong>{" "}
        <span class="muted truncate">{caller && `${enumWord(caller.role, "ROLE")} in ${caller.tenant}`}</span>
      </div>
      <div class="sidebar-tools">
        <ThemeButton />
        <Button kind="quiet" icon="exit" label="Sign out" onClick={signOut} />
      </div>
    </header>
  );
}
