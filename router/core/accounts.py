"""The tenants of a cluster file: whose call each one is, what it costs, and who may see what."""

from collections.abc import Iterable

from msgspec import structs

from tokenloom.models.tokenizer import short_hash
from tokenloom.protocol.errors import Unauthorized
from tokenloom.protocol.rules import CREDENTIAL_PREFIX, Rules, TenantRule, unnamed_tenant
from tokenloom.protocol.status import ClusterStatus
from tokenloom.router.records.accounts import Account
from tokenloom.router.records.calls import Call, Sender
from tokenloom.router.records.requests import Request
from tokenloom.runtime.tenants import Tenant, weighted_group

# Of each answer, taken in advance. A client's `max_tokens` is mostly far more than it gets.
_RESERVED_TOKENS = 256


class Accounts:
    """An account for each tenant, and one for all the calls that are no tenant's."""

    def __init__(self) -> None:
        self.anonymous = Account()
        self.by_name: dict[str, Account] = {}
        self.public_keys: set[str] = set()  # of the clients that may connect
        self._by_credential: dict[str, Account] = {}
        self._by_client_key: dict[str, Account] = {}
        self._client_keys: set[str] | None = None
        self._has_tenants = False  # beside those of the API keys

    def follow(self, rules: Rules) -> None:
        """Takes new rules. A tenant that stays keeps its counts, and open calls run on."""
        known, self.by_name = self.by_name, {}
        self._has_tenants = bool(rules.tenants)
        operators = {
            unnamed_tenant(key): TenantRule((key,), operator=True, share_cache=True)
            for key in rules.api_keys
        }
        for name, rule in (operators | rules.tenants).items():
            self.by_name[name] = known.get(name) or Account(name, rule)
            self.by_name[name].rule = rule
        accounts = self.by_name.values()
        bound = {key: each for each in accounts for key in each.rule.client_keys}
        self.public_keys = {*(rules.clients or ()), *bound}
        self._by_credential = {key: each for each in accounts for key in each.rule.keys}
        self._by_client_key = {short_hash(key.encode()): each for key, each in bound.items()}
        names = {short_hash(key.encode()) for key in self.public_keys}
        self._client_keys = None if rules.clients is None else names

    def identify(self, sender: Sender, label: str) -> tuple[Account, Tenant]:
        """Returns whose account a call is on, and whose share it takes. Raises `Unauthorized`.

        `label` is the call's own word for its tenant: a name, or an API key's credential.
        """
        key, is_credential = sender.client_key, label.startswith(CREDENTIAL_PREFIX)
        if key and self._client_keys is not None and key not in self._client_keys:
            raise Unauthorized("this client's key has been revoked; ask for another")
        if not self.by_name:
            return self.anonymous, sender.tenant("" if is_credential else label)
        account, within = self._by_client_key.get(key), ""
        if label == CREDENTIAL_PREFIX and not account:
            raise Unauthorized("this cluster has tenants; start the frontend with --tenant-keys")
        if is_credential and label != CREDENTIAL_PREFIX:
            if not (account := self._by_credential.get(label)):
                raise Unauthorized.of_api_key()
        elif account:
            within = "" if is_credential else label
        elif key and self._has_tenants:
            raise Unauthorized("this client's key is no tenant's; add it to one's client_keys")
        elif key or not (account := self.by_name.get(label)):
            return self.anonymous, sender.tenant(label)
        return account, Tenant(weighted_group(account.name, account.rule.weight), within)

    def view(
        self, status: ClusterStatus, sender: Sender, label: str, now: float, is_brief: bool
    ) -> ClusterStatus:
        """Returns a status with the tenants, as one caller may see it. Raises `Unauthorized`."""
        status.has_api_keys = bool(self.by_name)
        key = sender.client_key
        if self._has_tenants and key and not label and key not in self._by_client_key:
            # A frontend that has only a client's key must still be able to say whether it is ready.
            return _narrowed(status, ())
        account, _ = self.identify(sender, label)
        status.viewer = "" if account.is_anonymous else account.name
        if not account.rule.operator:
            status.tenants = [account.status(now)]
            return _narrowed(status, account.rule.models)
        if is_brief:
            return status
        others = [self.anonymous] if self.anonymous.usage or self.anonymous.refusals else []
        status.tenants = [each.status(now) for each in (*self.by_name.values(), *others)]
        return status


def reserve(call: Call, prompt_tokens: int, most_new: int | None, now: float) -> None:
    """Charges a tokenized call for its prompt and its answers' start. Raises `Overloaded`."""
    receipt = call.receipt
    receipt.prompt_tokens = prompt_tokens
    if not receipt.charged:  # or else it is only starting afresh, on another revision
        each = _RESERVED_TOKENS if most_new is None else min(most_new, _RESERVED_TOKENS)
        call.account.check_tokens(prompt_tokens, each * call.answer_count, call.is_resumed, now)
        charge(call, prompt_tokens + each * call.answer_count, now)


def charge_so_far(call: Call, running: Iterable[Request], now: float) -> None:
    """Charges a call for what its answers have come to, once that is more than was reserved."""
    receipt, tokens = call.receipt, sum(len(e.output) - e.resumed_tokens for e in running)
    used = receipt.prompt_tokens + receipt.generated_tokens + tokens
    if tokens and used > receipt.charged:
        charge(call, used, now)


def charge(call: Call, tokens: int, now: float) -> None:
    """Makes `tokens` the whole of what a call has cost so far."""
    call.account.spend(tokens - call.receipt.charged, now)
    call.receipt.charged = tokens


def _narrowed(status: ClusterStatus, models: tuple[str, ...] | None) -> ClusterStatus:
    """Returns a status without what only an operator is told, and with only these models."""
    return structs.replace(
        status,
        is_operator=False,
        reload_problem="",
        models=[each for each in status.models if models is None or each.name in models],
        workers=[each for each in status.workers if models is None or each.model in models],
    )
