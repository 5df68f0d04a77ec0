import { links } from "../router";
import { Icon } from "../ui";

export function UserLink({ user }: { user: string }) {
  return (
    <a class="user-link" href={links.user(user)} title={user}>
      <Icon name="user" />
      <span class="visually-hidden">User </span>
      <bdi class="truncate">{user}</bdi>
    </a>
  );
}
