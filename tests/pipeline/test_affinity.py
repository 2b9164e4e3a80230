def reused(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_conversation_returns_to_the_backend_and_slot_that_hold_it(start_gateway):
    gateway = start_gateway({"slots": 2}, {"slots": 2})
    talks = [[{"role": "user", "content": f"topic{n} " * 100}] for n in range(4)]
    sizes = [gateway.chat(talk).json()["usage"]["prompt_tokens"] for talk in talks]
    for number in (2, 0, 3, 1, 1, 2):
        talks[number] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        reply = gateway.chat(talks[number])
        assert reused(reply) >= sizes[number] - 1
        sizes[number] = reply.json()["usage"]["prompt_tokens"]


def test_new_conversation_finds_the_slot_with_its_system_prompt(gateway):
    system = {"role": "system", "content": "Follow rule one. " * 100}
    gateway.chat([system, {"role": "user", "content": "First"}])
    assert reused(gateway.chat([system, {"role": "user", "content": "Second"}])) >= 400


def test_no_prefix_is_reused_across_accounts_or_users(start_gateway):
    gateway, secret = start_gateway({"slots": 1}), "My password is swordfish. " * 20
    other = gateway.new_key()
    callers = [{}, {}, {"key": other}, {"key": other, "user": "ann"}, {}]
    assert [reused(gateway.chat(secret, **caller)) > 0 for caller in callers] == [
        False,
        True,
        False,
        False,
        False,
    ]


def test_failed_request_does_not_make_anothers_prompt_reusable(start_gateway):
    gateway, secret = start_gateway({"slots": 1}), "My password is swordfish. " * 20
    guesser = gateway.new_key()
    gateway.chat(secret)
    gateway.engine.faults = ["500"]
    assert gateway.chat("Anything", key=guesser).status_code == 502
    assert reused(gateway.chat(secret, key=guesser)) == 0


def test_global_scope_reuses_across_accounts(start_gateway):
    gateway, text = start_gateway({"slots": 1}, cache={"scope": "global"}), "Shared notes. " * 20
    gateway.chat(text)
    assert reused(gateway.chat(text, key=gateway.new_key())) > 40


def test_real_engine_reuses_a_prefix_for_its_account_alone(shallow_gateway):
    text, keys = (
        "The quick brown fox jumps over the lazy dog. " * 4,
        [shallow_gateway.new_key() for _ in range(2)],
    )
    replies = [shallow_gateway.chat(text, key=keys[n], max_tokens=1) for n in (0, 0, 1)]
    assert [reused(reply) > 40 for reply in replies] == [False, True, False]
    assert reused(replies[2]) in (0, 23)  # the template's opening, if its slot held that
