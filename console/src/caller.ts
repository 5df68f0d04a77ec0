// Who is signed in. The server enforces roles; the console only saves a click that it would refuse.
import { type ComponentChildren, createContext } from "preact";
import { useContext } from "preact/hooks";

const ROLES = ["ROLE_VIEWER", "ROLE_USER", "ROLE_APPROVER", "ROLE_ADMIN"] as const;
export type Role = (typeof ROLES)[number];

export interface Caller {
  name: string;
  tenant: string;
  role: Role;
}

export const SignedIn = createContext<Caller | undefined>(undefined);

/** False until the caller is known. */
export function useLacksRole(needed: Role): boolean {
  const caller = useContext(SignedIn);
  return !!caller && ROLES.indexOf(caller.role) < ROLES.indexOf(needed);
}

/** Shows its children only to a caller who has the role. */
export const ForRole = ({ least, children }: { least: Role; children: ComponentChildren }) =>
  useLacksRole(least) ? null : children;
