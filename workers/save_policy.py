"""Whether a job's slot, with its whole prompt and reply, is worth saving for later requests."""

from collections.abc import Sequence

from msgspec import Struct

from llm_server.cache.snapshot_store import PrefixMatch
from llm_server.generation import Usage
from workers.run import Run
from workers.shared_prefix import is_conversation

FEW_TOKENS = 32  # so few are not worth a save or a restore
UNPROVEN_SAVES = 16  # so many in a row with no prompt coming back, and there are no more until one does
# The share of the time that reading the new tokens took which their save may take, by how likely a use is.
LIKELY_SHARE, UNLIKELY_SHARE = 1 / 4, 1 / 10


class Gain(Struct, frozen=True):
    tokens: int  # how many more a later request could reuse
    proven: bool  # its start has come back before, or its client has asked for the save
    share: float = LIKELY_SHARE


def gain_of_saving(run: Run, matches: Sequence[PrefixMatch], saved_tokens: int, usage: Usage) -> Gain | None:
    """None if a save would add little. `matches` are longest first; this job has saved `saved_tokens`."""
    payload, min_tokens = run.payload, run.monitor.config.prompt_cache.min_tokens
    if len(payload.work.calls) > 1:
        return None
    best = next((each for each in matches if each.snapshot), None)
    saved_tokens = max(saved_tokens, best.prefix.tokens if best else 0)
    # Requests that branch off from the middle of one snapshot must not each save another.
    enough = min_tokens if best and not snapshot_ends_at_prefix(best) else FEW_TOKENS
    least = max(min_tokens, saved_tokens + enough)
    whole, seen = run.prefixes[-1].tokens, _longest_seen(run, matches)
    if payload.save_prompt or is_conversation(payload.work.calls[0]):
        return Gain(whole - saved_tokens, payload.save_prompt or bool(seen)) if whole >= least else None
    if seen and seen.prefix.tokens >= least:
        return Gain(seen.prefix.tokens - saved_tokens, proven=True)
    # Seen for the first time. What was cached, such as the operator's system prompt, needs no snapshot.
    new = min(whole - saved_tokens, usage.prompt_tokens - usage.cached_tokens)
    if new >= min_tokens and not payload.batch:
        return Gain(new, proven=False, share=UNLIKELY_SHARE)
    return None


def has_come_back(run: Run, matches: Sequence[PrefixMatch]) -> bool:
    """Whether the job goes on from an earlier prompt's snapshot, or would have gained from one."""
    seen = _longest_seen(run, matches)
    if not seen or seen.prefix.tokens < run.monitor.config.prompt_cache.min_tokens:
        return False
    return not seen.snapshot or (not seen.snapshot.exact and snapshot_ends_at_prefix(seen))


def snapshot_ends_at_prefix(match: PrefixMatch) -> bool:
    return match.snapshot is not None and match.snapshot.digests[-1] == match.digest


def _longest_seen(run: Run, matches: Sequence[PrefixMatch]) -> PrefixMatch | None:
    # A job that has been paused has seen its own prompt before.
    return None if run.resumed else next((each for each in matches if each.seen), None)
