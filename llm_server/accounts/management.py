"""What an operator does to accounts, keys, teams and invitations.

The command line and the admin API both come here. Each action is checked first, and logged afterwards.
"""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec import Struct, structs

from llm_server.accounts.account import Account, AccountState
from llm_server.accounts.choices import check_email, check_team, check_tier, model_names
from llm_server.accounts.identities import Identities, Identity, link_path
from llm_server.accounts.invitations import Invitation, Invitations, invitation_path
from llm_server.accounts.keys import Accounts, KeyRecord, KeyRole
from llm_server.accounts.own_keys import end_own_keys_by
from llm_server.accounts.teams import Period, Team, Teams
from llm_server.config import Config
from llm_server.errors import GatewayError, invalid, not_found
from llm_server.store.connection import Store
from llm_server.usage.aggregation import aggregate

Log = Callable[[str, str, str], None]  # action, target, detail


class AccountChange(Struct, frozen=True):
    """None keeps what the account has. No models means all of them, and an empty team or address, none."""

    tier: str | None = None
    models: Sequence[str] | None = None
    team: str | None = None
    email: str | None = None


class Management:
    def __init__(self, store: Store, config: Config, log: Log) -> None:
        self.store, self.config, self.log = store, config, log
        self.accounts, self.teams = Accounts(store), Teams(store)
        self.invitations = Invitations(store, config)

    def create_key(
        self,
        name: str,
        change: AccountChange,
        *,
        role: KeyRole = "user",
        expires: int = 0,
        frontend: bool = False,
    ) -> tuple[str, KeyRecord]:
        change, before = self._checked(name, change), self.accounts.account(name) or Account(name)
        secret, key = self.accounts.create(
            name,
            tier=change.tier,
            models=change.models,
            team=change.team,
            role=role,
            expires=expires,
            frontend=frontend,
        )
        after = self.accounts.update(name, email=change.email)
        expiry = [f"expires {_moment(expires)}"] if expires else []
        self.log("create_key", name, ", ".join([_described(key), *expiry, *_differences(before, after)]))
        return secret, key

    def extend_key(self, key: KeyRecord, expires: int) -> KeyRecord:
        """`expires` is the new expiry, or 0 for never."""
        changed = self.accounts.change_key(key.id, expires=expires)
        detail = f"{_described(key)}, expires {_moment(expires)} (was {_moment(key.expires)})"
        self.log("extend_key", key.account, detail)
        return changed

    def rotate_key(self, old: KeyRecord) -> str:
        secret, key = self.accounts.rotate(old.id)
        self.log("rotate_key", key.account, f"{_described(key)} (was {old.id})")
        return secret

    def revoke_keys(self, target: str) -> list[KeyRecord]:
        keys = self.accounts.revoke(target)
        for key in keys:
            self.log("revoke_key", key.account, _described(key))
        return keys

    def change_account(self, name: str, change: AccountChange, *, with_people: bool = False) -> Account:
        """`with_people` gives the same tier, models and team to the accounts that it made as a frontend."""
        before, change = self._account(name), self._checked(name, change)
        after = self.accounts.update(name, **structs.asdict(change))
        details = _differences(before, after)
        if with_people:
            people = self.accounts.people_of(name)
            for person in self.accounts.accounts(people):
                self.accounts.update(person.name, tier=change.tier, models=change.models, team=change.team)
            details.append(f"also for the people of this frontend: {len(people)}")
        self.log("change_account", name, ", ".join(details))
        return after

    def set_state(self, name: str, state: AccountState) -> Account:
        """Suspend an account; or make it active, which approves a pending one and resumes a suspended one."""
        before = self._account(name)
        if state == "suspended":
            action, after = "suspend_account", self.accounts.suspend(name)
        else:
            action = "approve_account" if before.state == "pending" else "resume_account"
            after = self.accounts.update(name, state=state)
        if before.state != state:
            self.log(action, name, "")
        return after

    def approve(self, names: Sequence[str]) -> list[Account]:
        """All of them or none. A list that was made earlier must not undo a suspension since."""
        for name in names:
            if self._account(name).state == "suspended":
                raise invalid(f"The account {name!r} is suspended. Resume it instead.", "name")
        return [self.set_state(name, "active") for name in names]

    def create_team(self, team: Team) -> None:
        if not self.teams.add(team):
            raise GatewayError(409, "team_exists", f"The team {team.name!r} exists already.", param="name")
        self.log("create_team", team.name, terms_of(team))

    def change_team(self, name: str, weight: float | None, budget: int | None, period: Period | None) -> Team:
        before = self.teams.require(name)
        after = self.teams.update(name, weight=weight, budget=budget, period=period)
        self.log("change_team", name, f"{terms_of(after)} (was {terms_of(before)})")
        return after

    def delete_team(self, name: str) -> int:
        """Returns how many accounts are left with no team."""
        aggregate(self.store)
        members = self.teams.delete(name)
        self.log("delete_team", name, f"accounts in it: {members}")
        return members

    def invite(
        self, *, uses: int, expires: int, tier: str, team: str, access_until: int, note: str
    ) -> tuple[str, Invitation]:
        """Also returns its link, relative to the server's address."""
        secret, made = self.invitations.create(
            uses=uses, expires=expires, tier=tier, team=team, access_until=access_until, note=note.strip()
        )
        terms = [f"uses {uses}", f"tier {tier}", team and f"team {team}", f"expires {_moment(made.expires)}"]
        self.log(
            "create_invitation", made.id, ", ".join(filter(None, [*terms, _access(access_until), made.note]))
        )
        return invitation_path(secret), made

    def revoke_invitation(self, id: str) -> None:
        self.log("revoke_invitation", id, self.invitations.revoke(id).note)

    def replace_link(self, name: str, access_until: int | None) -> tuple[str, Identity]:
        """A new sign-in link, relative to the server's address. None keeps the account's `access_until`."""
        secret, link = Identities(self.store).new_link(name, access_until)
        if access_until:
            end_own_keys_by(self.store, name, access_until)
        self.log("create_sign_in_link", name, _access(link.access_until))
        return link_path(secret), link

    def _account(self, name: str) -> Account:
        if (account := self.accounts.account(name)) is None:
            raise not_found(f"The account {name[:200]!r}", "name")
        return account

    def _checked(self, name: str, change: AccountChange) -> AccountChange:
        if change.tier is not None:
            check_tier(change.tier, self.config)
        if change.team:
            check_team(change.team, [team.name for team in self.teams.list()])
        if change.team is not None:
            aggregate(self.store)  # so that what has been used so far counts for the earlier team
        if change.email:
            check_email(change.email)
            self.check_email_is_free(change.email, name)
        return structs.replace(change, models=change.models and model_names(change.models, self.config))

    def check_email_is_free(self, address: str, name: str) -> None:
        """Accounts may have the same address, except where an address is what finds the account."""
        holder = self.accounts.by_email(address) if self.config.auth.matches_email(address) else None
        if holder and holder.name != name:
            raise invalid(f"The address {address!r} belongs to the account {holder.name!r}.", "email")


def terms_of(team: Team) -> str:
    budget = f"{team.budget} tokens a {team.period}" if team.budget else "no budget"
    return f"weight {team.weight:g}, {budget}"


def _described(key: KeyRecord) -> str:
    return f"{'frontend' if key.frontend else key.role} key {key.id}"


def _moment(expires: int) -> str:
    return f"{datetime.fromtimestamp(expires, UTC):%Y-%m-%dT%H:%MZ}" if expires else "never"


def _access(until: int) -> str:
    return f"access until {_moment(until)}" if until else ""


def _differences(before: Account, after: Account) -> list[str]:
    def shown(account: Account) -> dict[str, str]:
        return {
            "tier": account.tier,
            "models": " ".join(account.models) or "all",
            "team": account.team or "none",
            "email": account.email or "none",
        }

    was = shown(before)
    return [f"{field} {now} (was {was[field]})" for field, now in shown(after).items() if now != was[field]]
