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

export const useCaller = () => useContext(SignedIn);

export const lacksRole = (caller: Caller | undefined, needed: Role) =>
  !caller || ROLES.indexOf(caller.role) < ROLES.indexOf(needed);

export const useLacksRole = (needed: Role) => lacksRole(useCaller(), needed);

/** Shows its children only to a caller who has the role. */
export const ForRole = ({ least, children }: { least: Role; children: ComponentChildren }) =>
  useLacksRole(least) ? null : children;
